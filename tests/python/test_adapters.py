"""PEFT's adapters on a quantized model give what they give on the dequantized one."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from small_models import TOKENS, garfish_layers, logits_of, quantized_folder, random_model, weights_in  # noqa: E402
from test_expert_models import mixture_model  # noqa: E402

import garfish.torch  # noqa: E402


class Adapted:
    """A quantized checkpoint, an adapter for it, and the logits of both together in float32."""

    def __init__(self, command, work, dense, **settings):
        self.folder, self.adapter = quantized_folder(command, dense, work), work / "adapter"
        dense = copy.deepcopy(dense).float()
        for name, weights in weights_in(self.folder).items():
            layer, values = dense.get_submodule(name), torch.from_dlpack(weights.dequantize())
            layer.weight.data = values if isinstance(layer, torch.nn.Linear) else values.T.contiguous()
        self.base_logits = logits_of(dense)
        dense.name_or_path = str(self.folder)
        model = peft.get_peft_model(dense, peft.LoraConfig(r=4, init_lora_weights=False, **settings)).eval()
        model.save_pretrained(self.adapter)
        self.logits = logits_of(model)
        assert not is_near(self.base_logits, self.logits, 0.2)

    def base(self, device="cpu"):
        return garfish.torch.from_pretrained(self.folder, device=device)


def is_near(found, expected, limit=0.02):
    return (found - expected).norm() < limit * expected.norm()


@pytest.fixture(scope="module")
def adapted(command, tmp_path_factory):
    """Some projections of each fused layer have no adapter."""
    targets = ["q_proj", "v_proj", "up_proj", "down_proj"]
    return Adapted(command, tmp_path_factory.mktemp("lora"), random_model("qwen2"), target_modules=targets)


def by_peft(case, device):
    return peft.PeftModel.from_pretrained(case.base(device), case.adapter)


def by_load_adapter(case, device):
    model = case.base(device)
    model.load_adapter(str(case.adapter))
    return model


def by_its_name(case, device):
    return garfish.torch.from_pretrained(case.adapter, device=device)


def by_an_auto_class(case, device):
    return garfish.torch.from_pretrained(
        case.adapter, device=device, model_class=transformers.AutoModelForCausalLM
    )


@pytest.mark.parametrize("load", [by_peft, by_load_adapter, by_its_name, by_an_auto_class])
def test_an_adapter_adds_to_the_base(adapted, device, load):
    model = load(adapted, device)
    assert len(garfish_layers(model)) == 8
    assert is_near(logits_of(model), adapted.logits)


def test_a_fused_layer_still_runs_once(adapted):
    model, calls = by_peft(adapted, "cpu"), []
    for layer in garfish_layers(model):
        layer.register_forward_hook(lambda *_: calls.append(None))
    with torch.inference_mode():
        model(TOKENS)
    assert len(calls) == 8


def test_an_adapter_is_disabled_merged_and_saved(adapted, device, tmp_path):
    model = by_peft(adapted, device)
    with model.disable_adapter():
        assert is_near(logits_of(model), adapted.base_logits)
    merged = model.merge_and_unload()
    assert is_near(logits_of(merged), adapted.logits)
    attention = merged.model.layers[0].self_attn
    assert (type(attention.q_proj), type(attention.o_proj)) == (torch.nn.Linear, garfish.torch.Linear)
    merged.save_pretrained(tmp_path)
    assert is_near(logits_of(garfish.torch.from_pretrained(tmp_path, device=device)), adapted.logits)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["k_proj", "down_proj"], "use_dora": True}),
        ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),  # Its layer applies the gate.
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out is set to True")
def test_other_adapters(command, tmp_path, model_type, settings):
    case = Adapted(command, tmp_path, random_model(model_type), **settings)
    model = by_peft(case, "cpu")
    assert is_near(logits_of(model), case.logits)
    assert is_near(logits_of(model.merge_and_unload()), case.logits)


@pytest.mark.parametrize("load", [by_peft, by_load_adapter])
def test_an_adapter_that_replaces_biases_is_refused(command, tmp_path, load):
    case = Adapted(command, tmp_path, random_model("qwen2"), target_modules=["v_proj"], bias="lora_only")
    with pytest.raises((RuntimeError, ValueError), match=r"cannot .*v_proj\.base_layer\.bias"):
        load(case, "cpu")


@pytest.mark.parametrize("load", [by_peft, by_load_adapter])
def test_an_adapter_of_experts_is_refused(command, tmp_path, load):
    targets = {"target_modules": ["v_proj"], "target_parameters": ["experts.down_proj"]}
    case = Adapted(command, tmp_path, mixture_model("qwen2_moe"), **targets)
    with pytest.raises((RuntimeError, ValueError), match=r"cannot .*experts\.lora"):
        load(case, "cpu")
