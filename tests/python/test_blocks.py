"""Gates, norms and residuals inside the layers' calls, in models of transformers."""

import copy
import gc
import pickle
import weakref
from collections import Counter

import pytest
import torch
import transformers
from small_models import TOKENS, logits_of, quantized_folder, random_model

import garfish.torch
from garfish import Gate
from garfish.torch import find_gate

ALL_FUSED = {"garfish::linear": 6, "garfish::add_norm_linear": 2, "aten::rsqrt": 1}


def with_random_norms(model):
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def fused_and_not(model_type="llama", device="cpu", change=lambda model: None, scheme="w4a16", **settings):
    models = []
    for fuse in (True, False):
        model = with_random_norms(random_model(model_type, **{"initializer_range": 0.1} | settings)).to(
            device
        )
        change(model)
        garfish.torch.quantize_(model, scheme, fuse=fuse)
        models.append(model)
    return models


def steps_of(run):
    """How often it calls Garfish, and PyTorch's own norm and activations."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    names = ("garfish::", "aten::rsqrt", "aten::silu", "aten::gelu", "aten::relu")
    return Counter(event.name for event in profile.events() if event.name.startswith(names))


def assert_alike(fused, unfused):
    """Both are as near to the unfused model in f16, which has three more bits, as each other."""
    exact = logits_of(copy.deepcopy(unfused).half())
    assert (logits_of(fused) - exact).norm() <= 1.5 * (logits_of(unfused) - exact).norm()


@pytest.mark.parametrize(
    ("model_type", "other_norms"),
    [
        ("llama", 0),
        ("qwen2", 0),
        ("qwen3", 4),
        ("gemma", 0),
        ("gemma2", 4),
        ("gemma3_text", 8),
        ("phi3", 0),
        ("arcee", 0),
    ],
)
def test_fused_and_unfused_models_give_matching_logits(device, model_type, other_norms):
    fused, unfused = fused_and_not(model_type, device)
    assert steps_of(lambda: logits_of(fused)) == ALL_FUSED | {"aten::rsqrt": 1 + other_norms}
    assert_alike(fused, unfused)


def test_a_loaded_model_generates_with_fused_blocks(command, device, tmp_path):
    model = garfish.torch.from_pretrained(quantized_folder(command, random_model(), tmp_path), device=device)
    steps = steps_of(lambda: model.generate(TOKENS.to(device), max_new_tokens=2, min_new_tokens=2))
    assert steps == {name: 2 * count for name, count in ALL_FUSED.items()}


def test_fp8_activations_are_rounded_with_their_norm():
    fused, _ = fused_and_not(scheme="w4a8")
    assert steps_of(lambda: logits_of(fused)) == ALL_FUSED


@pytest.mark.parametrize(
    ("model_type", "settings"), [("granite", {"residual_multiplier": 0.5}), ("olmo2", {}), ("stablelm", {})]
)
def test_blocks_of_other_forms_fuse_only_their_gates(model_type, settings):
    fused, unfused = fused_and_not(model_type, **settings)
    steps = steps_of(lambda: logits_of(fused))
    assert (steps["garfish::linear"], steps["aten::silu"]) == (8, 0)
    assert_alike(fused, unfused)


class CappedSilu(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.silu(x).clamp(max=1)


def test_an_unknown_activation_is_left_as_it_is():
    def change(model):
        model.model.layers[0].mlp.act_fn = CappedSilu()

    fused, unfused = fused_and_not(change=change)
    assert steps_of(lambda: logits_of(fused))["garfish::add_norm_linear"] == 1
    assert_alike(fused, unfused)


class Adapted(torch.nn.Module):
    """As LoRA wraps a layer."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        generator = torch.Generator().manual_seed(0)
        self.register_buffer(
            "change", torch.randn(base.in_features, base.out_features, generator=generator).bfloat16() / 8
        )

    def forward(self, x):
        return self.base(x) + x @ self.change


@pytest.mark.parametrize("name", ["self_attn.q_proj", "mlp.up_proj", "mlp.down_proj"])
def test_an_adapter_that_comes_later_takes_effect(name):
    models = fused_and_not()
    for model in models:
        block = model.model.layers[1]
        block.set_submodule(name, Adapted(block.get_submodule(name)).eval())
    assert steps_of(lambda: logits_of(models[0]))["garfish::add_norm_linear"] == 1
    assert_alike(*models)


@pytest.mark.parametrize(
    "name",
    ["input_layernorm", "post_attention_layernorm", "mlp", "mlp.act_fn", "mlp.gate_proj", "self_attn.v_proj"],
)
def test_a_hook_that_comes_later_takes_effect_until_it_is_removed(name):
    models = fused_and_not()
    before = logits_of(models[0])
    hooks = [
        model.model.layers[0].get_submodule(name).register_forward_hook(lambda _, __, y: -y)
        for model in models
    ]
    assert_alike(*models)
    hooks[0].remove()
    assert torch.equal(logits_of(models[0]), before)


def test_a_patched_class_takes_effect(monkeypatch):
    models = fused_and_not()
    monkeypatch.setattr(
        transformers.models.llama.modeling_llama.LlamaRMSNorm, "forward", lambda _, x: x.tanh()
    )
    assert_alike(*models)


def test_a_setting_that_changes_later_takes_effect():
    models = fused_and_not()
    for model in models:
        model.model.layers[0].input_layernorm.variance_epsilon = 0.1
    assert_alike(*models)


def test_a_config_that_changes_later_takes_effect(monkeypatch):
    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    plain = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: plain(self, x) * self.config.mlp_factor)
    models = fused_and_not(mlp_factor=1)
    for model in models:
        model.config.mlp_factor = -1
    assert_alike(*models)


def test_an_adapter_that_was_inactive_takes_effect():
    peft = pytest.importorskip("peft")

    def add_adapters(model):
        for name, target in (("inactive", "q_proj"), ("active", "o_proj")):
            model.add_adapter(peft.LoraConfig(target_modules=[target], init_lora_weights=False), name)
        model.eval()

    models = fused_and_not(change=add_adapters)
    for model in models:
        model.set_adapter("inactive")
    assert_alike(*models)


def test_a_block_that_replaces_an_absent_argument_is_left_as_it_is(monkeypatch):
    def forward(self, h, attention_mask=None, past_key_values=None, position_embeddings=None, **options):
        options |= {"past_key_values": past_key_values, "position_embeddings": position_embeddings}
        mask = h.new_zeros(1, 1, 1, h.shape[1]) if attention_mask is None else attention_mask
        h = h + self.self_attn(hidden_states=self.input_layernorm(h), attention_mask=mask, **options)[0]
        return h + self.mlp(self.post_attention_layernorm(h))

    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaDecoderLayer, "forward", forward)
    assert_alike(*fused_and_not())


def test_deleting_a_model_frees_its_weights_at_once():
    model, _ = fused_and_not()
    gc.collect()
    gc.disable()
    try:
        packed = weakref.ref(model.model.layers[0].mlp.down_proj.packed)
        del model
        assert packed() is None
    finally:
        gc.enable()


def test_hidden_states_and_calls_with_gradients_on_still_work():
    fused, unfused = fused_and_not()
    for model in (fused, unfused):
        assert len(model(TOKENS, output_hidden_states=True).hidden_states) == 3
    assert torch.equal(fused(TOKENS).logits, unfused(TOKENS).logits)
    assert steps_of(lambda: logits_of(fused)) == ALL_FUSED  # The hooks that recorded them are still there.


def test_copies_stay_fused_and_apart():
    model, _ = fused_and_not("phi3")
    expected, copies = logits_of(model), (copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    model.model.layers[0].input_layernorm.weight.data.zero_()
    for same in copies:
        assert steps_of(lambda same=same: logits_of(same)) == ALL_FUSED
        assert torch.equal(logits_of(same), expected)


def test_inductor_compiles_fused_blocks(device):
    model, unfused = fused_and_not(device=device)
    model.model.layers[0].compile(fullgraph=True)
    assert_alike(model, unfused)


def clamped(gate, up):
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda gate, up: up * torch.nn.functional.silu(gate), Gate()),
        (lambda gate, up: torch.nn.functional.gelu(gate) * up, Gate("gelu")),
        (lambda gate, up: transformers.activations.NewGELUActivation()(gate) * up, Gate("gelu_tanh")),
        (lambda gate, up: gate.relu().square() * up, Gate("relu2")),
        (clamped, Gate(limit=7, slope=1.702, up_offset=1)),
        (lambda gate, up: torch.nn.functional.silu(gate.float()) * up.float(), Gate()),
        (lambda gate, up: gate * torch.nn.functional.silu(up), None),
        (lambda gate, up: torch.nn.functional.silu(gate).clamp(max=7) * up.clamp(-7, 7), None),
        (lambda gate, up: (torch.nn.functional.silu(gate) * up).clamp(-65504, 65504), None),
        (lambda gate, up: 1.01 * torch.nn.functional.silu(gate) * up, None),
        (lambda gate, up: torch.nn.functional.silu(gate) * up.flip(-1), None),
        (lambda gate, up: torch.nn.functional.mish(gate) * up, None),
    ],
)
def test_find_gate_knows_a_formula_from_its_neighbours(function, expected):
    assert find_gate(lambda halves: function(*halves.chunk(2, -1)), 24) == expected
