"""PyTorch's operators for experts, and their module."""

import copy
import pickle

import pytest
from sample_experts import EXPERTS, HIDDEN, TOP_K, assert_mixed, random_call, random_experts
from samples import ROUNDING_SCHEMES, SCHEMES

torch = pytest.importorskip("torch")

import garfish.torch  # noqa: E402

UNITS = {torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}


def make_layer(device="cpu", dtype=torch.bfloat16, **settings):
    return garfish.torch.Experts(random_experts(**settings), dtype, device)


def make_call(*rows, device="cpu", dtype=torch.bfloat16, seed=0):
    x, ids, weights = (torch.from_numpy(each).to(device) for each in random_call(*rows, seed=seed))
    return x.to(dtype), ids, weights


def assert_right(y, layer, x, ids, weights):
    assert (y.dtype, y.device) == (x.dtype, x.device)
    y, rows, weights = (each.detach().double().cpu() for each in (y, x, weights))
    assert_mixed(y, layer.weights(), rows, ids.cpu(), weights, UNITS[x.dtype])


class Block(torch.nn.Module):
    """A router, and experts that end in a residual."""

    def __init__(self, device):
        super().__init__()
        self.experts = make_layer(device)

    def forward(self, x):
        ids, weights = garfish.torch.choose_experts(x[..., :EXPERTS], TOP_K, renormalize=True)
        return self.experts(x, ids, weights, residual=x)


@pytest.mark.parametrize("dtype", UNITS)
def test_takes_any_shapes_and_strides(device, dtype):
    layer, whole = make_layer(device, dtype), make_call(3, 20, device=device, dtype=dtype)
    for view in (lambda each: each, lambda each: each[0, 1], lambda each: each.transpose(0, 1)):
        call = [view(each) for each in whole]
        assert_right(layer(*call), layer, *call)
    assert layer(*(each[:, :0] for each in whole)).shape == (3, 0, HIDDEN)
    assert layer(*whole, out_dtype=torch.float32).dtype == torch.float32


def test_any_type_of_routing_is_read_in_place(device):
    layer, (x, ids, weights) = make_layer(device), make_call(9, device=device)
    routings = [(ids, weights), (ids.int(), weights.bfloat16()), (ids.T.contiguous().T, weights.half())]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        first, *others = [layer(x, *routing) for routing in routings]
    assert not any(event.name == "aten::copy_" for event in profile.events())
    assert all(torch.equal(first, other) for other in others)


def test_errors():
    layer, (x, ids, weights) = make_layer(), make_call(2, 3)
    with pytest.raises(ValueError, match=r"x is torch\.float32 but must be torch\.bfloat16"):
        layer(x.float(), ids, weights)
    with pytest.raises(ValueError, match=r"x is \[2, 3, 128\], ids \[3, 2, 2\]"):
        layer(x, ids.transpose(0, 1), weights)
    with pytest.raises(ValueError, match="top_k is -1"):
        garfish.torch.choose_experts(x, -1)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x.float(), ids, weights), layer(x, ids, weights))


@pytest.mark.parametrize("name", ["x", "weights", "residual"])
def test_asking_for_gradients_is_an_error(name):
    layer, (x, ids, weights) = make_layer(), make_call(4)
    arguments = {"x": x, "ids": ids, "weights": weights, "residual": x.clone()}
    expected = layer(**arguments)
    arguments[name].requires_grad_()
    y = layer(**arguments)
    assert torch.equal(y, expected)
    for attempt in (y.sum().backward, lambda: layer._operator(**arguments, packed=layer.packed)):
        with pytest.raises(RuntimeError, match="have no gradients"):
            attempt()


def test_opcheck(device):
    layer, call = make_layer(device), make_call(2, 3, device=device)
    torch.library.opcheck(
        torch.ops.garfish.experts.default, (*call, layer.packed, layer._operator.description)
    )
    torch.library.opcheck(
        torch.ops.garfish.choose_experts.default, (call[0], 3, "sigmoid", True, 2.0, call[0][0, 0])
    )


def test_chooses_as_pytorch_does(device):
    logits = torch.randn(4, 5, 60, generator=torch.Generator().manual_seed(0)).to(device)[:, 1:]
    ids, weights = garfish.torch.choose_experts(logits, 4, renormalize=True, scale=2)
    expected = logits.topk(4)
    assert torch.equal(ids.long(), expected.indices)
    torch.testing.assert_close(weights, 2 * expected.values.softmax(-1))


@pytest.mark.parametrize(
    ("device", "backend"), [("Cpu", "inductor"), ("Gpu", "aot_eager")], indirect=["device"]
)
def test_compiles_once_for_any_number_of_rows(device, backend):
    block = Block(device)
    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
    compiled(make_call(3, device=device)[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (2, 17, 300):
            x = make_call(rows, device=device)[0]
            assert torch.equal(compiled(x), block(x))


@pytest.mark.parametrize("rows", [1, 200])
def test_one_graph_serves_any_routing_and_loaded_weights_Gpu(gpu, rows):
    block, call, graph = Block(gpu), make_call(rows, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, routed = block.experts(*call), block(call[0])
    for seed in (1, 2, 3):
        block.experts.load_state_dict(make_layer(seed=seed).state_dict())
        for captured, values in zip(call, make_call(rows, seed=seed), strict=True):
            captured.copy_(values)
        graph.replay()
        assert_right(y, block.experts, *call)
        assert torch.equal(routed, block(call[0]))


def test_an_engine_packs_its_ranks_experts_into_its_own_tensor(device):
    experts, call = random_experts(), make_call(9, device=device)
    total = torch.zeros(9, HIDDEN, device=device)
    for rank in range(2):
        shard = experts.shard("experts", rank, 2)
        operator = garfish.torch.ExpertsOperator(garfish.ExpertsSpec.of(shard, "bf16"))
        packed = torch.empty(operator.spec.packed_size // 4, dtype=torch.int32, device=device)
        held = [shard.expert(index) for index in range(shard.mixture.experts)]
        held = [garfish.Expert(expert.up.to(device), expert.down.to(device)) for expert in held]
        for index, expert in enumerate(held):
            operator.pack(expert, index, packed)
        total += torch.compile(operator, fullgraph=True, backend="aot_eager")(*call, packed.clone())
        total.cpu()  # The stream needs the experts' memory until here.
    assert_right(total.bfloat16(), make_layer(), *call)


@pytest.mark.parametrize("scheme", SCHEMES + ROUNDING_SCHEMES, ids=repr)
def test_saves_the_public_form(device, scheme):
    layer, other = (make_layer(device, scheme=scheme, seed=seed) for seed in (0, 1))
    state, address, call = layer.state_dict(), other.packed.data_ptr(), make_call(9, device=device)
    assert torch.equal(state["down.codes"][3], torch.from_dlpack(layer.weights().expert(3).down.codes))
    assert "packed" not in state
    other.load_state_dict({name: tensor.cpu() for name, tensor in state.items()})
    assert other.packed.data_ptr() == address
    for same in (other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert same.packed.data_ptr() != layer.packed.data_ptr()
        assert torch.equal(same(*call), layer(*call))


def with_a_bad_last_expert():
    state = make_layer(seed=1).state_dict()
    state["down.scheme"][-1, 0] = 0
    return state


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: make_layer(scheme="w8a16").state_dict(), "saved scheme is .*w8a16"),
        (lambda: make_layer(experts=4, seed=1).state_dict(), "must hold 5 experts"),
        (lambda: make_layer(gate=None, activation="relu2").state_dict(), "256 rows but must have 512"),
        (lambda: {"gate_up_proj": torch.ones(1)}, '(?s)Missing .*"up.codes".*Unexpected .*"gate_up_proj"'),
        (with_a_bad_last_expert, "saved scheme"),
    ],
)
def test_a_wrong_state_is_refused_and_changes_nothing(state, message):
    layer, call = make_layer(), make_call(9)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state())
    assert torch.equal(layer(*call), make_layer()(*call))


def test_moves_and_changes_its_type_without_loss(device):
    layer, call = make_layer(dtype=torch.float16), make_call(9, device=device)
    before = layer.state_dict()
    assert_right(layer.to(device, torch.bfloat16)(*call), layer, *call)
    assert layer.to("meta")(*(each.to("meta") for each in call)).shape == (9, HIDDEN)
    layer.to_empty(device=device).load_state_dict(before)
    torch.testing.assert_close(layer.half().cpu().state_dict(), before, rtol=0, atol=0)


def test_tuning_times_each_kind_of_layer_once():
    model = torch.nn.ModuleList([make_layer(), make_layer(seed=1)])
    (report,) = garfish.torch.tune_(model, max_tokens=1, budget_seconds=60)
    assert model[0]._operator.layer(model[0].packed).tactic(1) == report.ranges[0].tactic
