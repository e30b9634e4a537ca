import copy
import gc
import io
import pickle

import pytest
from samples import ROUNDING_SCHEMES, SCHEMES, assert_linear

torch = pytest.importorskip("torch")

from torch.multiprocessing.reductions import StorageWeakRef  # noqa: E402

import garfish.torch  # noqa: E402

UNITS = {torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}


def random(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def make_layer(device="cpu", scheme=SCHEMES[1], dtype=torch.bfloat16, seed=0, outputs=48):
    torch.manual_seed(seed)
    dense = torch.nn.Linear(256, outputs).to(device, dtype)
    if scheme == garfish.Scheme("nvfp4"):
        weights = garfish.quantize(dense.weight.detach(), scheme, input_scale=0.25 + seed)
        return garfish.torch.Linear(weights, dtype)
    return garfish.torch.Linear.from_linear(dense, scheme)


def assert_right(y, x, layer):
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert_linear(y.detach().double().cpu(), x.detach().double().cpu(), layer.weights(), UNITS[x.dtype])


@pytest.mark.parametrize("dtype", UNITS)
def test_takes_what_a_dense_layer_takes(device, dtype):
    layer = make_layer(device, dtype=dtype)
    whole = random(3, 70, 512, device=device, dtype=dtype)
    for x in (whole[0, 0, :256], whole[..., :256].contiguous(), whole[..., ::2].transpose(0, 1)):
        assert_right(layer(x), x, layer)
    assert layer(whole[:, :0, :256]).shape == (3, 0, 48)
    with torch.inference_mode():
        assert_right(make_layer(device, dtype=dtype)(x), x, layer)


def test_a_dense_scheme_changes_no_weight(device):
    dense, x = torch.nn.Linear(256, 48, device=device), random(5, 256, device=device, dtype=torch.float32)
    torch.testing.assert_close(garfish.torch.Linear.from_linear(dense, "f32")(x), dense(x).detach())


def test_autocast_rounds_the_input():
    layer, x = make_layer(), random(2, 256)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x.float()), layer(x))


def test_errors():
    layer = make_layer()
    with pytest.raises(ValueError, match=r"x is torch\.float32 but must be torch\.bfloat16"):
        layer(torch.ones(2, 256))
    with pytest.raises(ValueError, match=r"x is \[2, 128\] but must be \[2, 256\]"):
        layer(random(2, 128))
    with pytest.raises(ValueError, match=r"quantized layers take torch\.bfloat16"):
        garfish.torch.Linear.from_linear(torch.nn.Linear(256, 48))
    with pytest.raises(ValueError, match="need calibration"):
        garfish.torch.Linear.from_linear(torch.nn.Linear(256, 48).bfloat16(), "nvfp4")
    with pytest.raises(ValueError, match="f32"):
        layer.float()
    with pytest.raises(ValueError, match="not packed by Garfish"):
        torch.ops.garfish.linear(random(2, 256), layer.packed, "99." + layer._operator.description)
    with pytest.raises(ValueError, match="packed buffer has 16 bytes"):
        torch.ops.garfish.linear(random(2, 256), layer.packed[:16].clone(), layer._operator.description)
    assert_right(layer(random(2, 256)), random(2, 256), layer)


def test_asking_for_gradients_is_an_error():
    layer, x = make_layer(), random(2, 256).requires_grad_()
    y = layer(x)
    assert_right(y, x, layer)
    attempts = (
        y.sum().backward,
        lambda: torch.ops.garfish.linear(x, layer.packed, layer._operator.description),
        lambda: torch.func.grad(lambda x: layer(x).sum())(x.detach()),
        lambda: torch.func.jvp(layer, (x.detach(),), (x.detach(),)),
        lambda: torch.compile(layer, backend="aot_eager")(x).sum().backward(),
    )
    for attempt in attempts:
        with pytest.raises(RuntimeError, match="have no gradients"):
            attempt()


def test_opcheck(device):
    layer = make_layer(device)
    for x in (random(2, 3, 256, device=device), random(256, 5, device=device).T):
        torch.library.opcheck(
            torch.ops.garfish.linear.default, (x, layer.packed, layer._operator.description)
        )


@pytest.mark.parametrize(
    ("device", "backend"), [("Cpu", "inductor"), ("Gpu", "aot_eager")], indirect=["device"]
)
def test_compiles_once_for_any_number_of_rows(device, backend):
    layer = make_layer(device)
    model = torch.nn.Sequential(make_layer(device, outputs=256), layer)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    compiled(random(3, 256, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (2, 17, 300):
            x = random(rows, 256, device=device)
            assert torch.equal(compiled(x), model(x))


@pytest.mark.parametrize("scheme", SCHEMES + ROUNDING_SCHEMES, ids=repr)
def test_saves_the_public_form(device, scheme):
    layer, x = make_layer(device, scheme), random(4, 256, device=device)
    state, file = layer.state_dict(), io.BytesIO()
    assert torch.equal(state["codes"], torch.from_dlpack(layer.weights().codes))
    assert "packed" not in state
    torch.save(state, file)
    file.seek(0)
    other = make_layer(device, scheme, seed=1)
    address = other.packed.data_ptr()
    other.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    assert other.packed.data_ptr() == address
    for same in (other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert same.packed.data_ptr() != layer.packed.data_ptr()
        assert torch.equal(same(x), layer(x))


def test_keeps_an_input_order(device):
    weights = make_layer(device).weights().slice("inputs", 5, 200)
    layer, x = copy.deepcopy(garfish.torch.Linear(weights, torch.bfloat16)), random(4, 195, device=device)
    assert torch.equal(layer.state_dict()["input_order"], torch.from_dlpack(weights.input_order))
    assert_right(layer(x), x, layer)


def test_a_call_holds_on_to_no_tensor():
    """PyTorch's CUDA graphs fail if an operator keeps memory of their pool."""
    layer, x = make_layer(), random(4, 256)
    y = layer(x)
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in (x, y)]
    del x, y
    assert all(storage.expired() for storage in storages)


def test_a_pickle_holds_no_packed_bytes():
    layer = make_layer()
    assert bytes(layer.packed[:256].tolist()) not in pickle.dumps(layer)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: make_layer(scheme="w8a16").state_dict() | {"zeros": random(1)}, "saved scheme is .*w8a16"),
        (lambda: make_layer(outputs=40, seed=1).state_dict(), "40 rows but must have 48"),
        (lambda: torch.nn.Linear(256, 48).state_dict(), '(?s)Missing .*"codes".*Unexpected .*"weight"'),
        (lambda: make_layer(seed=1).state_dict() | {"scales": random(48, 3)}, "scales"),
        (lambda: make_layer(dtype=torch.float16, seed=1).state_dict(), "assign=True"),
    ],
)
def test_a_wrong_state_is_refused_and_changes_nothing(state, message):
    layer, x = make_layer(), random(4, 256)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state())
    assert torch.equal(layer(x), make_layer()(x))


def test_assigning_takes_scales_of_another_type():
    layer, other, x = make_layer(), make_layer(dtype=torch.float16, seed=1), random(4, 256)
    layer.load_state_dict(other.state_dict(), assign=True)
    assert torch.equal(layer(x), other.bfloat16()(x))


def test_changes_its_type_without_loss():
    layer, x = make_layer(dtype=torch.float16), random(4, 256)
    before = layer.state_dict()
    assert_right(layer.to(torch.bfloat16)(x), x, layer)
    torch.testing.assert_close(layer.half().state_dict(), before, rtol=0, atol=0)


def test_goes_through_the_meta_device():
    state, x = make_layer().state_dict(), random(4, 256)
    layer = make_layer(seed=1).to("meta")
    assert layer(x.to("meta")).shape == (4, 48)
    layer.to_empty(device="cpu").load_state_dict(state)
    assert torch.equal(layer(x), make_layer()(x))


def test_uses_the_buffer_that_it_is_given():
    layer, other, x = make_layer(), make_layer(seed=1), random(4, 256)
    assert torch.equal(torch.func.functional_call(layer, {"packed": other.packed.clone()}, x), other(x))


def test_tuning_times_each_kind_of_layer_once(cache):
    model = torch.nn.Sequential(make_layer(outputs=256), make_layer(outputs=256, seed=1), make_layer())
    reports = garfish.torch.tune_(model, max_tokens=1, budget_seconds=60)
    assert len(reports) == 2
    assert model[2]._operator.layer(model[2].packed).tactic(1) == reports[1].ranges[0].tactic


@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
def test_moves_between_devices_Gpu(gpu, scheme):
    layer, x = make_layer("cpu", scheme), random(4, 256)
    on_cpu = layer(x)
    assert_right(layer.to(gpu)(x.to(gpu)), x.to(gpu), layer)
    with pytest.raises(ValueError, match="x is on cpu but must be on cuda:0"):
        layer(x)
    assert torch.equal(layer.cpu()(x), on_cpu)


def test_memory_is_pytorchs_Gpu(gpu):
    gc.collect()
    before = torch.cuda.memory_allocated()
    layer = make_layer().to(gpu)
    assert torch.cuda.memory_allocated() - before >= layer.packed.nbytes
    del layer
    assert torch.cuda.memory_allocated() == before


def test_runs_on_the_current_stream_Gpu(gpu):
    layer, values = make_layer(gpu), random(4, 256, device=gpu)
    x = torch.zeros_like(values)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        y = layer(x.copy_(values))
    torch.cuda.synchronize()
    assert_right(y, values, layer)


@pytest.mark.parametrize("rows", [1, 200])
def test_the_first_call_can_be_captured_Gpu(gpu, rows):
    model = torch.nn.Sequential(make_layer(gpu, outputs=256), make_layer(gpu))
    x, graph = torch.zeros(rows, 256, device=gpu, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(x)
    for seed in (1, 2):
        model[1].load_state_dict(make_layer(seed=seed).state_dict())
        x.copy_(seed * random(rows, 256))
        graph.replay()
        assert torch.equal(y, model(x))


def test_the_operator_runs_any_packed_tensor(device):
    layer, bias = make_layer(device, outputs=48), random(48, device=device)
    weights = layer.weights()
    operator = garfish.torch.Operator(garfish.LayerSpec.of(weights, "bf16"), settled=True)
    packed = torch.empty(operator.spec.packed_size, dtype=torch.uint8, device=device)
    operator.pack(weights, packed)
    x = random(5, 512, device=device)[:, 256:]
    assert torch.equal(operator(x, packed), layer(x))
    compiled = torch.compile(operator, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, packed.clone().view(torch.int32), bias), layer(x) + bias)
    with pytest.raises(ValueError, match=r"the weights are .*64x256"):
        operator.pack(make_layer(device, outputs=64).weights(), packed)


def test_evenly_spaced_rows_are_read_in_place():
    layer, whole = make_layer(), random(3, 5, 512)
    for x, copies in ((whole[..., 256:], False), (whole[:, :2, 256:], True)):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y = layer(x)
        assert any(event.name == "aten::copy_" for event in profile.events()) == copies
        assert_right(y, x, layer)
