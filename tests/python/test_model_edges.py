"""Models that people have changed, or that are not plain blocks of linear layers, stay the same models."""

import copy
import json
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from small_models import (  # noqa: E402
    assert_matches_dequantized,
    edit_config,
    edit_tensors,
    garfish_layers,
    logits_of,
    quantized_folder,
    random_model,
    weights_in,
)

import garfish.torch  # noqa: E402

MODES = [torch.no_grad, torch.inference_mode]


def assert_near(y, expected):
    assert (y.float() - expected.float()).norm() < 0.02 * expected.float().norm()


def change_the_input(attention, x):
    v = attention.v_proj(x)
    x += 1
    return torch.cat([attention.q_proj(x), attention.k_proj(x), v])


def change_the_input_by_a_view(attention, x):
    q = attention.q_proj(x)
    x[0].mul_(3)
    return torch.cat([q, attention.k_proj(x)])


def change_a_result(attention, x):
    return torch.cat([attention.q_proj(x).relu_(), attention.k_proj(x), attention.q_proj(x)])


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (torch.nn.Linear(128, 128) for _ in range(3))

    def forward(self, how, x):
        return how(self, x)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("how", [change_the_input, change_the_input_by_a_view, change_a_result])
def test_fused_projections_see_changes_in_place(how, mode, compiles):
    dense = torch.nn.ModuleDict({"self_attn": Attention()}).bfloat16()
    model = copy.deepcopy(dense)
    garfish.torch.quantize_(model, "w8a16")
    torch.compiler.reset()
    attention = (
        torch.compile(model.self_attn, backend="eager", fullgraph=True) if compiles else model.self_attn
    )
    with mode():
        x = torch.randn(4, 128).bfloat16()
        assert_near(attention(how, x.clone()), dense.self_attn(how, x.clone()))


@pytest.mark.parametrize("mode", MODES)
def test_fused_projections_run_once_unless_a_hook_may_change_their_input(mode):
    dense, model, calls = random_model(), random_model(), []
    garfish.torch.quantize_(model, "w8a16")
    mlps = [each.model.layers[0].mlp for each in (model, dense)]
    mlps[0].fused_proj.register_forward_hook(lambda *_: calls.append(None))
    with mode():
        x = torch.randn(4, 128).bfloat16()
        mlps[0](x)
        assert len(calls) == 1
        for mlp in mlps:
            mlp.up_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].neg_())
        assert_near(*(mlp(x.clone()) for mlp in mlps))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_hook(lambda _, __, y: y + 1),
        lambda layer: layer.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
        lambda layer: setattr(layer, "forward", lambda x, plain=layer.forward: plain(x) + x),
    ],
)
def test_a_customized_layer_stays_dense(change):
    model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Linear(128, 128)).bfloat16()
    change(model[0])
    x = torch.randn(4, 128).bfloat16()
    expected = model(x)
    with pytest.warns(UserWarning, match="stay dense: 1, such as '0'"):
        assert garfish.torch.quantize_(model, "w8a16") == ["1"]
    assert_near(model(x), expected)
    with pytest.raises(ValueError, match="hooks or a patched forward"):
        garfish.torch.Linear.from_linear(model[0])


def test_adapters_stay_dense_and_can_be_saved(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=16, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(random_model(), config).eval()
    expected = logits_of(model)
    names = garfish.torch.quantize_(model, "w8a16")
    assert len(names) == 14
    assert not [name for name in names if "lora" in name or "head" in name]
    assert_near(logits_of(model), expected)
    model.save_pretrained(tmp_path)
    assert len(peft.load_peft_weights(str(tmp_path))) == 8


def replace_one_layer(model):
    mlp = model.model.layers[0].mlp
    mlp.down_proj = garfish.torch.Linear.from_linear(mlp.down_proj)


@pytest.mark.parametrize(
    "convert",
    [
        garfish.torch.quantize_,
        lambda model: garfish.torch.quantize_(model.model),
        lambda model: garfish.torch.quantize_(model.model.layers),
        lambda model: garfish.torch.quantize_(torch.nn.Sequential(model)),
        replace_one_layer,
    ],
)
def test_any_holder_of_a_layer_is_saved_as_a_checkpoint(convert, tmp_path):
    model = random_model()
    convert(model)
    assert type(model.lm_head) is torch.nn.Linear
    for name, holder in (("whole", model), ("base", model.model)):
        holder.save_pretrained(tmp_path / name)
        assert garfish.Checkpoint(tmp_path / name).layers


def test_a_package_that_is_imported_later_refuses_too(tmp_path):
    program = """if True:
        import torch, garfish.torch
        layer = garfish.torch.Linear.from_linear(torch.nn.Linear(128, 8).bfloat16())
        from huggingface_hub import PyTorchModelHubMixin
        class Model(torch.nn.Sequential, PyTorchModelHubMixin): pass
        Model(layer).save_pretrained("saved")
    """
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "cannot store the Garfish layer '0'" in result.stderr


def quantize_table(folder, table, copies=()):
    """Stores a matrix of a w8a16 checkpoint in that scheme too, under its own name and those of `copies`."""

    def change(tensors):
        dense = tensors.pop(f"{table}.weight")
        weights = garfish.quantize(dense, "w8a16")
        for name in (table, *copies):
            tensors[f"{name}.weight_packed"] = torch.from_dlpack(weights.codes).clone().view(torch.int32)
            tensors[f"{name}.weight_scale"] = torch.from_dlpack(weights.scales).clone()
            tensors[f"{name}.weight_shape"] = torch.tensor(dense.shape)

    edit_tensors(folder, change)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    settings["config_groups"]["group_0"]["targets"] += [table, *copies]
    edit_config(folder, quantization_config=settings | {"ignore": []})


@pytest.mark.parametrize(
    ("model_type", "tied", "table", "copies"),
    [
        ("llama", False, "model.embed_tokens", []),
        ("llama", True, "model.embed_tokens", []),
        ("llama", True, "model.embed_tokens", ["lm_head"]),
        ("gemma", True, "model.embed_tokens", []),  # Its embedding scales what it looks up.
        ("bert", True, "bert.embeddings.word_embeddings", []),  # Its head has a bias of its own.
    ],
)
def test_quantized_embeddings(command, tmp_path, model_type, tied, table, copies):
    dense = random_model(model_type, tie_word_embeddings=tied)
    folder = quantized_folder(command, dense, tmp_path, "--scheme", "w8a16")
    quantize_table(folder, table, copies)
    model = garfish.torch.from_pretrained(folder, device="cpu")
    weights = weights_in(folder)
    assert garfish_layers(model)
    assert torch.equal(
        model.get_submodule(table).weight, torch.from_dlpack(weights[table].dequantize("bf16"))
    )
    assert_matches_dequantized(model, dense, weights)


class LlamaThatKeepsACopy(transformers.LlamaForCausalLM):
    def eval(self):
        self.register_buffer("doubled", 2 * self.model.layers[0].mlp.up_proj.weight.detach())
        return super().eval()


def test_no_stand_in_survives_loading(command, tmp_path):
    folder = quantized_folder(command, random_model(), tmp_path)
    with pytest.raises(ValueError, match="computes tensors from quantized layers: 'doubled'"):
        garfish.torch.from_pretrained(folder, device="cpu", model_class=LlamaThatKeepsACopy)
