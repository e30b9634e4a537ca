"""Layers of experts and their routers, as vLLM builds, shards and reloads them."""

import functools

import pytest
import torch
import transformers
from checkpoint_formats import FORMATS
from cpu_stand_ins import route_as_on_a_gpu
from engines import assert_matches_transformers, in_own_process, run_once
from expert_models import BLOCK, CONFIG, HIDDEN, GptOss, Mlp, Qwen, gpt_oss_gate, mixed, random_mlp, swiglu
from loaded_models import DEVICE, UNITS, Rank, random_input, relative_error
from safetensors.torch import load_file
from torch.nn.functional import gelu, relu
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, GateLinear, RoutedExperts
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

from garfish.vllm._experts import method_for

MLP, INT4 = f"{BLOCK}.mlp", FORMATS["ct-w4a16"]
TAKEN = [
    *("ct-w4a16", "ct-w4a16-g32-zeros", "ct-w8a16-zeros", "gptq", "awq", "ct-mxfp4a16"),
    *("ct-fp8-tensor", "ct-fp8-output", "ct-fp8-block", "fp8-static", "fp8-block", "fp8-block-ue8m0"),
]


@pytest.fixture(autouse=True)
def ranks_keep_their_parts(monkeypatch):
    monkeypatch.setattr(moe_runner, "tensor_model_parallel_all_reduce", lambda y: y)
    if DEVICE.type == "cpu":
        route_as_on_a_gpu(monkeypatch.setattr)


def random_routing(tokens, experts, top_k=2):
    """-1 marks the routes of padding."""
    generator = torch.Generator().manual_seed(tokens)
    weights, ids = torch.rand(tokens, experts, generator=generator).topk(top_k)
    ids[3::4, 0] = -1
    return ids.to(DEVICE, torch.int32), weights.to(DEVICE)


def routed(rank, x, ids, weights):
    return rank.model.get_submodule(MLP).experts.routed_experts.forward_modular(x, weights, ids)


def assert_right(rank, experts, checkpoint_format):
    for tokens in (1, 19):
        x, routing = random_input(tokens, HIDDEN, checkpoint_format.dtype), random_routing(tokens, 5)
        exact = mixed(experts, x, *routing, swiglu, checkpoint_format.round_input)
        assert (routed(rank, x, *routing).cpu() - exact).norm() <= 3 * UNITS[x.dtype] * exact.norm()


def in_context(rank, function, *arguments):
    with rank.current(), set_forward_context(None, rank.config), torch.no_grad():
        return function(*arguments)


def softmax_routing(logits, top_k):
    """Of equal logits the first wins."""
    chosen, ids = (each[:, :top_k] for each in logits.double().sort(descending=True, stable=True))
    return ids, chosen.softmax(1)


@pytest.mark.parametrize("name", TAKEN)
def test_a_rank_has_its_part_of_the_experts(tmp_path, name):
    experts = Qwen(tmp_path / "model", FORMATS[name]).experts
    halves = {index: expert.shard(1, 2) for index, expert in experts.items()}
    assert_right(Rank(tmp_path / "model", 1, 2), halves, FORMATS[name])


def test_ranks_may_hold_whole_experts(tmp_path):
    experts = Qwen(tmp_path / "model", INT4).experts
    for place, own in enumerate(((0, 1, 2), (3, 4))):
        rank = Rank(tmp_path / "model", place, 2, enable_expert_parallel=True)
        assert_right(rank, {index: experts[index] for index in own}, INT4)


@pytest.mark.parametrize("by_expert", [False, True])
def test_the_ranks_of_a_block_count_a_shared_expert_once(tmp_path, by_expert):
    model, x = Qwen(tmp_path / "model", INT4, has_shared=True), random_input(19, HIDDEN, INT4.dtype)
    ranks = [Rank(tmp_path / "model", place, 2, enable_expert_parallel=by_expert) for place in (0, 1)]
    y = sum(in_context(rank, rank.model.get_submodule(MLP), x).double() for rank in ranks)
    logits, _ = ranks[0].model.get_submodule(MLP).gate(x)
    assert relative_error(logits, x.cpu().double() @ model.router.double().T) <= UNITS[x.dtype]
    exact = mixed(model.experts, x, *softmax_routing(logits, 2)) + model.shared(x.cpu()) / 2
    assert relative_error(y, exact) <= 3 * UNITS[x.dtype]


@pytest.mark.parametrize("by_expert", [False, True])
def test_gpt_oss_loads_and_reloads(tmp_path, by_expert):
    models = {name: GptOss(tmp_path / name, seed) for seed, name in enumerate("ab")}
    group = [Rank(tmp_path / "a", place, 2, enable_expert_parallel=by_expert) for place in (0, 1)]
    x = random_input(19, HIDDEN, torch.bfloat16)
    for name, model in models.items():
        for rank in group if name == "b" else ():
            rank.reload(tmp_path / name)
        y = sum(in_context(rank, rank.model.get_submodule(MLP), x).double() for rank in group)
        routing = softmax_routing(group[0].model.get_submodule(MLP).router(x), 2)
        assert relative_error(y, mixed(model.experts, x, *routing, gpt_oss_gate)) <= 3 * UNITS[x.dtype]


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("name", ["ct-w4a16", "awq", "fp8-static"])
def test_other_experts_and_routers_reload_at_the_same_addresses(tmp_path, monkeypatch, name, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    _, other = (Qwen(tmp_path / model, FORMATS[name], seed) for seed, model in enumerate("ab"))
    rank = Rank(tmp_path / "a")
    gate, x = rank.model.get_submodule(MLP).gate, random_input(3, HIDDEN, FORMATS[name].dtype)
    addresses = [each.data_ptr() for each in (gate._packed, *rank.model.parameters())]
    for tensor in (gate._packed, *rank.model.parameters()):
        tensor.data.untyped_storage().fill_(0x3C)  # Sleep at level 2 loses all of it.
    rank.reload(tmp_path / "b")
    assert [each.data_ptr() for each in (gate._packed, *rank.model.parameters())] == addresses
    assert_right(rank, other.experts, FORMATS[name])
    assert relative_error(gate(x)[0], x.cpu().double() @ other.router.double().T) <= UNITS[x.dtype]


@pytest.fixture(scope="module")
def load_once(tmp_path_factory):
    """Loading waits for a test, whose fixtures choose the kernels."""
    folder = tmp_path_factory.mktemp("experts") / "model"
    Qwen(folder, INT4)
    return functools.cache(lambda: Rank(folder))


@pytest.fixture
def rank(load_once):
    return load_once()


def new_block(rank, **options):
    """As the code of another model would make it, with weights that are yet to be loaded."""
    options = {"num_experts": 5, "top_k": 2, "hidden_size": HIDDEN, "intermediate_size": 128} | options
    name = f"layers.{len(rank.config.compilation_config.static_all_moe_layers)}.experts"
    with rank.current(), set_default_torch_dtype(INT4.dtype), DEVICE:
        return FusedMoEFactory(**options, quant_config=rank.config.quant_config, prefix=name)


def load(rank, block, inner=("gate", "up")):
    tensors = {}
    experts = {index: random_mlp(INT4, str(index), 128, tensors, inner) for index in range(5)}
    with rank.current():
        list(block.load_weights(tensors.items()))
        process_weights_after_loading(block, rank.config.model_config, DEVICE)
    return experts


def test_experts_are_packed_into_the_memory_that_they_were_loaded_into(rank):
    block = new_block(rank)
    storages = {each.untyped_storage() for each in block.parameters() if each.ndim == 3}
    load(rank, block)
    (storage,) = storages
    assert block.routed_experts.w13_weight_packed.data_ptr() == storage.data_ptr()
    assert storage.nbytes() == block.routed_experts.quant_method._operator.spec.packed_size


def clamped(slope, offset):
    return lambda g, u: g.clamp(max=1) * torch.sigmoid(slope * g.clamp(max=1)) * (u.clamp(-1, 1) + offset)


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({"activation": "gelu"}, lambda gate, up: gelu(gate) * up),
        ({"activation": "gelu_tanh"}, lambda gate, up: gelu(gate, approximate="tanh") * up),
        ({"swiglu_limit": 1.0}, clamped(1, 0)),
        (
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 1, "swiglu_alpha": 3, "swiglu_beta": 1},
            clamped(3, 1),
        ),
        (
            {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)},
            lambda up: relu(up) ** 2,
        ),
    ],
)
def test_activations(rank, options, formula):
    block = new_block(rank, **options)
    experts = load(rank, block, ("up",) if "ckpt_names" in options else ("gate", "up"))
    x, (ids, weights) = random_input(19, HIDDEN, INT4.dtype), random_routing(19, 5)
    y = block.routed_experts.forward_modular(x, weights, ids)
    assert relative_error(y, mixed(experts, x, ids, weights, formula)) <= 3 * UNITS[x.dtype]


def test_weights_on_the_input(rank):
    block = new_block(rank, top_k=1, apply_router_weight_on_input=True)
    experts, x, (ids, _) = load(rank, block), random_input(19, HIDDEN, INT4.dtype), random_routing(19, 5, 1)
    ones = torch.ones(19, 1, device=DEVICE)
    y = block.routed_experts.forward_modular(x, ones / 2, ids)
    assert relative_error(y, mixed(experts, x / 2, ids, ones)) <= 3 * UNITS[x.dtype]


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("kind", ["plain", "biased", "one group"])
def test_routers(rank, scoring, renormalize, kind):
    logits = random_input(19, 5, torch.float32)
    bias, scale = (0, 1) if kind == "plain" else (torch.linspace(-0.2, 0.2, 5, device=DEVICE), 2.5)
    options = {} if kind == "plain" else {"e_score_correction_bias": bias, "routed_scaling_factor": scale}
    options |= {"use_grouped_topk": kind == "one group", "num_expert_group": 1, "topk_group": 1}
    router = new_block(rank, scoring_func=scoring, renormalize=renormalize, **options).router
    weights, ids = router.select_experts(logits, logits)
    scores = logits.double().softmax(1) if scoring == "softmax" else logits.double().sigmoid()
    assert torch.equal(ids.long(), (scores + bias).topk(2).indices)
    chosen = scores.gather(1, ids.long())
    assert relative_error(weights, scale * chosen / (chosen.sum(1, True) if renormalize else 1)) < 2**-20
    if DEVICE.type != "cpu":
        stock, stock_ids = type(router)._compute_routing(router, logits, logits, None)
        assert torch.equal(stock_ids.sort().values, ids.sort().values)
        assert relative_error(weights.sort().values, stock.sort().values) < 2**-16


def test_a_router_with_groups_stays_with_vllm(rank, log):
    with rank.current(), set_default_torch_dtype(INT4.dtype):
        gate = GateLinear(HIDDEN, 8)
    block = new_block(rank, num_experts=8, use_grouped_topk=True, num_expert_group=4, topk_group=2, gate=gate)
    assert type(gate) is GateLinear
    assert "_compute_routing" not in vars(block.router)
    assert any("leaves the routing" in line for line in log)


def test_a_block_is_three_calls_with_nothing_between(rank):
    block, x = rank.model.get_submodule(MLP), random_input(3, HIDDEN, INT4.dtype)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        in_context(rank, block, x)
    names = [event.name for event in profile.events() if event.name.startswith(("aten::", "garfish::"))]
    launches = [name for name in names if "empty" not in name and name not in ("aten::view", "aten::alias")]
    assert launches == ["garfish::linear", "garfish::choose_experts", "garfish::experts"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"moe_backend": "marlin"}, "--moe-backend is marlin"),
        ({"is_lora_enabled": True}, "LoRA"),
        ({"enable_eplb": True}, "load balancer"),
        ({"dp_size": 2}, "exchange their tokens"),
        ({"sp_size": 2}, "exchange their tokens"),
        ({"ep_size": 2, "expert_placement_strategy": "round_robin"}, "not consecutive"),
        ({"activation": "situ"}, "lacks the activation situ"),
        ({"activation": "swiglustep"}, "lacks the activation swiglustep"),
        ({"activation": "swigluoai"}, "order of the rows"),
        ({"swiglu_alpha": 2.0}, "alpha 2.0"),
        ({"experts_per_token": 17}, "17"),
        ({"in_dtype": torch.float32}, "no activations of torch.float32"),
        ({"__class__": type("OtherExperts", (RoutedExperts,), {})}, "code of its own"),
    ],
)
def test_experts_that_garfish_would_get_wrong_are_left(rank, log, changes, reason):
    layer = new_block(rank).routed_experts
    moe = layer.moe_config
    with rank.current():
        assert method_for(layer) is not None
        for name, value in changes.items():
            owners = (each for each in (moe.moe_parallel_config, moe) if name in each.__dataclass_fields__)
            setattr(next(owners, layer), name, type(moe.activation)(value) if name == "activation" else value)
        assert method_for(layer) is None
    assert any("leaves experts to vLLM" in line and reason in line for line in log)


def test_by_default_only_measured_experts_are_taken(rank, monkeypatch, log):
    layer = new_block(rank).routed_experts
    monkeypatch.delenv("GARFISH_VLLM")
    layer.moe_config.in_dtype = torch.float16
    with rank.current():
        assert method_for(layer) is None
    assert any("leaves experts to vLLM: it is not known to be faster" in line for line in log)


@pytest.mark.skipif(DEVICE.type == "cpu", reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("name", ["ct-w4a16", "ct-mxfp4a16", "fp8-block"])
def test_a_captured_block_serves_any_routing(tmp_path, name):
    Qwen(tmp_path / "model", FORMATS[name], has_shared=True)
    rank = Rank(tmp_path / "model")
    block = rank.model.get_submodule(MLP)
    for tokens in (1, 16, 300):
        x, graph = random_input(tokens, HIDDEN, torch.bfloat16), torch.cuda.CUDAGraph()
        in_context(rank, block, x)
        with torch.cuda.graph(graph):
            y = in_context(rank, block, x)
        x.neg_()
        graph.replay()
        assert torch.equal(y, in_context(rank, block, x))


def test_a_compiled_engine_matches_transformers(tmp_path, monkeypatch, capfd):
    """Every token takes all experts, since rounding may turn a near tie."""
    monkeypatch.setenv("CPU_STAND_INS_COMPILE", "1")
    model = Qwen(tmp_path / "model", INT4, top_k=5)
    compiled = {"enforce_eager": False, "compilation_config": {"mode": 3, "cudagraph_capture_sizes": [1]}}
    result = in_own_process(run_once, tmp_path / "model", compiled)
    assert "runs model.layers.*.mlp.experts: 5 of 512x256 and back, top 5" in "".join(capfd.readouterr())
    assert_matches_transformers(result, tmp_path / "model", model.dense)


def test_experts_on_the_code_of_transformers(garfish, tmp_path):
    """vLLM has no code of its own for Qwen2-MoE, and builds that of transformers with no memory at first."""
    sizes = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    config = transformers.AutoConfig.for_model(
        "qwen2_moe", **CONFIG | sizes, shared_expert_intermediate_size=128
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=INT4.dtype).save_pretrained(
        tmp_path / "dense"
    )
    garfish("quantize", tmp_path / "dense", "-o", tmp_path / "model", "--method", "minmax")
    garfish("dequantize", tmp_path / "model", "-o", tmp_path / "values")
    values = load_file(tmp_path / "values")
    gates, ups, downs = (
        [values[f"{MLP}.experts.{index}.{name}_proj.weight"].double() for index in range(5)]
        for name in ("gate", "up", "down")
    )
    experts = {index: Mlp([gates[index], ups[index]], downs[index]) for index in range(5)}
    assert_right(Rank(tmp_path / "model"), experts, INT4)
