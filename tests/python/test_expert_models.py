"""Mixtures of experts in models of transformers: `quantize_` and `from_pretrained`."""

import copy
import pickle

import pytest
from outside_data import outside_models

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file  # noqa: E402
from small_models import (  # noqa: E402
    edit_config,
    edit_tensors,
    largest_tensor,
    logits_of,
    quantized_folder,
    random_model,
)

import garfish.torch  # noqa: E402

# With H = 2I, or in gpt-oss H = I, the stacks' shapes do not tell their orientation.
COMMON = {"num_hidden_layers": 1, "intermediate_size": 64, "num_experts_per_tok": 2, "initializer_range": 0.1}
NARROW = {"moe_intermediate_size": 64}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": NARROW | {"num_experts": 4, "shared_expert_intermediate_size": 128},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 128, "swiglu_limit": 1.5},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 128},
    "nemotron_h": NARROW
    | {
        "n_routed_experts": 4,
        "moe_latent_size": 64,
        "moe_shared_expert_intermediate_size": 128,
        "layers_block_type": ["attention", "moe"],
        "num_hidden_layers": 2,
    },
    "deepseek_v4": NARROW
    | {
        "n_routed_experts": 4,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "q_lora_rank": 64,
        "o_lora_rank": 64,
        "o_groups": 2,
        "index_n_heads": 2,
        "swiglu_limit": 1.5,
    },
    "gemma4_text": NARROW
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "hidden_size_per_layer_input": 0},
}
SCHEME = garfish.Scheme("w8a16", group_size=64)
EXPERTS = "model.layers.0.mlp.experts"


def mixture_model(family="mixtral", **settings):
    model = random_model(family, **COMMON | FAMILIES[family] | settings)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):
            torch.nn.init.normal_(parameter, std=0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("tid2eid"):
            buffer.random_(4)
    return model


def experts_in(model):
    return {
        name: module for name, module in model.named_modules() if isinstance(module, garfish.torch.Experts)
    }


def dense_layers(model):
    return [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]


def relative_error(found, expected):
    return ((found.float().cpu() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("dtype", "unit"), [(torch.bfloat16, 2.0**-8), (torch.float16, 2.0**-11)], ids=["bf16", "f16"]
)
@pytest.mark.parametrize("folder", outside_models("experts"))
def test_every_producer(device, folder, dtype, unit):
    """Dense in these types, the logits are within 2 units of float32's."""
    expected = load_file(folder / "expected.safetensors")
    model = garfish.torch.from_pretrained(folder, device=device, dtype=dtype, weight_only=True)
    assert relative_error(logits_of(model, expected["input_ids"]), expected["logits"]) <= 4 * unit
    layer, experts = garfish.Checkpoint(folder).expert_layers[-1], list(experts_in(model).values())[-1]
    x, ids, weights = (
        expected[f"{layer}.{name}"].to(device) for name in ("x", "expert_ids", "expert_weights")
    )
    assert relative_error(experts(x.to(dtype), ids, weights), expected[f"{layer}.y"]) <= 3 * unit


@pytest.mark.parametrize("folder", outside_models("experts"))
def test_a_captured_block_follows_its_routing_Gpu(gpu, folder):
    model = garfish.torch.from_pretrained(folder, device=gpu)
    block = model.get_submodule(next(iter(experts_in(model))).rpartition(".")[0])

    def run(x):
        y = block(x)
        return y[0] if isinstance(y, tuple) else y

    inputs = torch.randn(4, 1, 5, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    x, graph = inputs[0].to(gpu, model.dtype), torch.cuda.CUDAGraph()
    with torch.no_grad():
        run(x)  # The router's cuBLAS cannot start within a capture.
        with torch.cuda.graph(graph):
            y = run(x)
        for values in inputs[1:]:
            x.copy_(values)
            graph.replay()
            assert torch.equal(y, run(x))


@pytest.mark.parametrize("family", FAMILIES)
def test_quantize(device, family):
    """Only the experts change, and no router follows them, so no near tie can flip."""
    dense, model = mixture_model(family), mixture_model(family).to(device)
    dense.config._experts_implementation = "eager"
    names = garfish.torch.quantize_(model, SCHEME, skip=dense_layers(model))
    assert names == list(experts_in(model))
    assert len(names) == 1
    assert not any(module.training for module in model.modules())
    assert relative_error(logits_of(model), logits_of(dense.to(device))) < 0.02
    dense.get_submodule(names[0]).down_proj.data.neg_()
    assert relative_error(logits_of(model), logits_of(dense)) > 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_loading_gives_what_quantizing_in_place_gives(command, family, tmp_path):
    model = mixture_model(family)
    folder = quantized_folder(command, model, tmp_path, "--scheme", "w8a16", "--group-size", 64)
    loaded = garfish.torch.from_pretrained(folder, device="cpu")
    converted = type(model).from_pretrained(tmp_path / "dense", dtype=torch.bfloat16)
    garfish.torch.quantize_(converted, SCHEME, skip=dense_layers(loaded))
    assert list(experts_in(loaded)) == list(experts_in(converted)) != []
    assert torch.equal(logits_of(loaded), logits_of(converted))


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss"])
def test_experts_that_are_stored_dense_get_the_models_type(command, family, tmp_path):
    dense = mixture_model(family)
    options = ["--scheme", "w8a16", "--include", "o_proj", "--skip", "experts"]
    model = garfish.torch.from_pretrained(
        quantized_folder(command, dense, tmp_path, *options), device="cpu", dtype=torch.float16
    )
    ((name, experts),) = experts_in(model).items()
    assert experts.up_scheme == garfish.Scheme("f16")
    x = torch.randn(3, 128, generator=torch.Generator().manual_seed(0)).half()
    routing = torch.tensor([[0, 3], [2, 1], [3, 2]]), torch.full((3, 2), 0.75)
    with torch.no_grad():
        assert (
            relative_error(experts(x, *routing), dense.float().get_submodule(name)(x.float(), *routing))
            <= 3 * 2**-11
        )


@pytest.mark.parametrize(
    ("family", "router"), [("qwen2_moe", "mlp.shared_expert_gate"), ("gemma4_text", "router.proj")]
)
def test_routers_stay_dense(family, router):
    model = mixture_model(family)
    garfish.torch.quantize_(model)
    assert dense_layers(model) == [f"model.layers.0.{router}", "lm_head"]


def test_many_experts_with_one_route_are_proved():
    """As in Llama 4 Maverick. Among so many test rows, some have every gate shut."""
    model = mixture_model("llama4_text", num_local_experts=128, num_experts_per_tok=1, intermediate_size=16)
    garfish.torch.quantize_(model, "bf16")
    assert [each.mixture.experts for each in experts_in(model).values()] == [128]


def with_forward(change):
    def apply(experts):
        class Changed(type(experts)):
            def forward(self, x, ids, weights):
                return change(super().forward, x, ids, weights)

        experts.__class__ = Changed

    return apply


@pytest.mark.parametrize(
    "change",
    [
        with_forward(lambda run, x, ids, weights: run(x, ids, weights).clamp(max=6e4)),
        with_forward(lambda run, x, ids, weights: run(x, ids, weights / weights.sum(-1, keepdim=True))),
        with_forward(lambda run, x, ids, weights: run(x, ids, weights * (ids != 3))),
        lambda experts: setattr(experts, "act_fn", torch.nn.Mish()),
        lambda experts: setattr(experts, "is_transposed", True),
        lambda experts: setattr(experts, "is_concatenated", False),
        lambda experts: experts.register_buffer("scale", torch.ones(4)),
        lambda experts: experts.act_fn.register_forward_hook(lambda *_: None),
    ],
    ids=["clamp", "weights", "one expert", "activation", "transposed", "alternating", "buffer", "hook"],
)
def test_experts_of_another_formula_stay_dense(change):
    model = mixture_model()
    change(model.get_submodule(EXPERTS))
    with pytest.warns(UserWarning, match=f"cannot be proved stay dense: 1, such as '{EXPERTS}'"):
        assert len(garfish.torch.quantize_(model)) == 4
    assert not experts_in(model)


def test_skipped_experts_stay_dense_and_a_failure_changes_nothing():
    model = mixture_model(num_hidden_layers=2)
    model.get_submodule(EXPERTS).down_proj.data[3, 4, 5] = torch.nan
    before = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=f"{EXPERTS}: .* not finite"):
        garfish.torch.quantize_(model)
    assert [type(module) for module in model.modules()] == before
    garfish.torch.quantize_(model, skip=["0.mlp.experts"])
    assert list(experts_in(model)) == ["model.layers.1.mlp.experts"]


@pytest.fixture
def folder(command, tmp_path):
    return quantized_folder(command, mixture_model("qwen2_moe"), tmp_path)


def add_biases(value):
    def change(tensors):
        for name in [
            name for name in tensors if name.startswith(EXPERTS) and name.endswith("down_proj.weight_scale")
        ]:
            tensors[name.replace("weight_scale", "bias")] = torch.full((128,), value * (".3." in name))

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: [tensors.pop(name) for name in list(tensors) if EXPERTS in name], "lacks .*experts"),
        (lambda tensors: [tensors.pop(name) for name in list(tensors) if "experts.2" in name], "experts"),
        (lambda tensors: tensors.update({f"{EXPERTS}.extra": torch.ones(1)}), "extra"),
        (add_biases(1.0), f"{EXPERTS}: the checkpoint has biases"),
    ],
)
def test_missing_and_unused_tensors_are_errors(folder, change, message):
    edit_tensors(folder, change)
    with pytest.raises((ValueError, NotImplementedError), match=message):
        garfish.torch.from_pretrained(folder, device="cpu")


def test_biases_of_zeros_are_let_pass(folder):
    expected = logits_of(garfish.torch.from_pretrained(folder, device="cpu"))
    edit_tensors(folder, add_biases(0.0))
    assert torch.equal(logits_of(garfish.torch.from_pretrained(folder, device="cpu")), expected)


def test_only_a_class_that_ignores_further_blocks_loads_without_them(command, tmp_path):
    class WithDrafts(transformers.MixtralForCausalLM):
        _keys_to_ignore_on_load_unexpected = (r"layers\.[01]",)  # As in GLM, it also matches a block in use.

    folder = quantized_folder(command, mixture_model(num_hidden_layers=2), tmp_path)
    whole = garfish.torch.from_pretrained(folder, device="cpu")
    del whole.model.layers[1]
    edit_config(folder, num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"does not use: 'model\.layers\.1\."):
        garfish.torch.from_pretrained(folder, device="cpu")
    model = garfish.torch.from_pretrained(folder, device="cpu", model_class=WithDrafts)
    assert torch.equal(logits_of(model), logits_of(whole))


def test_the_models_code_must_have_the_checkpoints_formula_and_sizes(folder):
    def load_with(activation):
        class Changed(transformers.Qwen2MoeForCausalLM):
            def __init__(self, config):
                super().__init__(config)
                self.get_submodule(EXPERTS).act_fn = activation

        garfish.torch.from_pretrained(folder, device="cpu", model_class=Changed)

    with pytest.raises(ValueError, match=f"{EXPERTS}: the model's code has .*relu.* checkpoint has .*silu"):
        load_with(torch.nn.ReLU())
    with pytest.raises(NotImplementedError, match=f"{EXPERTS}: the model's code does not compute"):
        load_with(torch.nn.Mish())
    edit_config(folder, moe_intermediate_size=32)
    with pytest.raises(ValueError, match=r"other shapes .*experts\.down_proj"):
        garfish.torch.from_pretrained(folder, device="cpu")


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_loading_holds_no_dense_stack(command, family, tmp_path):
    folder = quantized_folder(command, mixture_model(family, intermediate_size=512), tmp_path)
    smaller_stack = 4 * 512 * 128 * torch.bfloat16.itemsize
    assert 0 < largest_tensor(lambda: garfish.torch.from_pretrained(folder, device="cpu")) < smaller_stack


@pytest.mark.parametrize("family", ["qwen2_moe", "llama4_text", "gemma4_text"])
def test_a_model_is_copied(family):
    model, other, unfused = (
        mixture_model(family),
        mixture_model(family, initializer_range=0.2),
        mixture_model(family),
    )
    garfish.torch.quantize_(model, SCHEME)
    garfish.torch.quantize_(other, SCHEME)
    other.load_state_dict(model.state_dict())
    copies, expected = (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))), logits_of(model)
    next(iter(experts_in(model).values())).packed.zero_()
    for same in copies:
        assert torch.equal(logits_of(same), expected)
    garfish.torch.quantize_(unfused, SCHEME, fuse=False)
    assert relative_error(logits_of(unfused), expected) <= 4 * 2**-8


@pytest.mark.parametrize("family", ["qwen2_moe", "llama4_text"])
def test_a_model_compiles_as_one_graph(device, family):
    model, graphs = mixture_model(family).to(device), []
    garfish.torch.quantize_(model, SCHEME)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    expected = logits_of(model)
    model.compile(backend=backend, fullgraph=True)
    assert torch.equal(logits_of(model), expected)
    (graph,) = graphs
    assert [str(node.target) for node in graph.graph.nodes].count("garfish.experts.default") == 1
