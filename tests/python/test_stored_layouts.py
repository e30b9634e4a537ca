"""Checkpoints that hold more than the model uses, or hold its layers in another form."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file  # noqa: E402
from small_models import (  # noqa: E402
    SIZES,
    edit_config,
    edit_tensors,
    garfish_layers,
    logits_of,
    quantized_folder,
    random_model,
    weights_in,
)
from transformers import AutoModel, AutoModelForCausalLM  # noqa: E402
from transformers.conversion_mapping import register_checkpoint_conversion_mapping  # noqa: E402
from transformers.core_model_loading import Chunk, Interleave, WeightConverter, WeightRenaming  # noqa: E402

import garfish.torch  # noqa: E402

ATTENTION = "model.layers.0.self_attn"


def load(folder, device="cpu", **options):
    return garfish.torch.from_pretrained(folder, device=device, **options)


def checkpoint_of(model, folder, layers):
    """Saves the model with those of the file's layers in w8a16, and returns the folder of a dense twin."""
    twin = folder.with_name("twin")
    model.save_pretrained(folder)
    model.save_pretrained(twin)
    quantize_in_place(folder, twin, layers)
    return twin


def quantize_in_place(folder, twin, layers, transposed=False):
    stored = load_file(twin / "model.safetensors")
    names = [
        key[:-7] for key, each in stored.items() if each.ndim == 2 and layers(key.removesuffix(".weight"))
    ]
    scheme = garfish.Scheme("w8a16", group_size=0)
    dense = {name: stored[f"{name}.weight"] for name in names}
    weights = {
        name: garfish.quantize((each.T if transposed else each).contiguous(), scheme)
        for name, each in dense.items()
    }

    def store_codes(tensors):
        for name, each in weights.items():
            del tensors[f"{name}.weight"]
            tensors[f"{name}.weight_packed"] = torch.from_dlpack(each.codes).clone().view(torch.int32)
            tensors[f"{name}.weight_scale"] = torch.from_dlpack(each.scales).clone()
            tensors[f"{name}.weight_shape"] = torch.tensor([each.outputs, each.inputs])

    def store_values(tensors):
        for name, each in weights.items():
            values = torch.from_dlpack(each.dequantize())
            tensors[f"{name}.weight"] = (values.T if transposed else values).contiguous()

    edit_tensors(folder, store_codes)
    edit_tensors(twin, store_values)
    group = {
        "targets": names,
        "weights": {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"},
    }
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": group},
    }
    edit_config(folder, quantization_config=settings)


def assert_matches(model, twin):
    """As near to the twin in float32 as that is in the model's type, within a factor of 2."""
    exact, rounded = (
        logits_of(type(model).from_pretrained(twin, dtype=each)) for each in (torch.float32, model.dtype)
    )
    assert (logits_of(model) - exact).norm() <= 2 * (rounded - exact).norm()


def is_projection(name):
    return name.endswith("_proj")


@pytest.fixture
def folder(tmp_path):
    checkpoint_of(random_model(), tmp_path / "model", is_projection)
    return tmp_path / "model"


def test_tensors_that_change_nothing_are_let_pass(folder):
    expected = logits_of(load(folder))
    needless = {
        "value_head.weight": torch.ones(1, 128),
        "mtp.norm.weight": torch.ones(128),
        f"{ATTENTION}.bias": torch.ones(1, 1, 8, 8, dtype=torch.bool),
        f"{ATTENTION}.masked_bias": torch.tensor(-1e9),
        f"{ATTENTION}.rotary_emb.inv_freq": torch.ones(16),
        f"{ATTENTION}.attn.q_scale": torch.ones(1),
        "lm_head.input_scale": torch.ones(1),
    }
    edit_tensors(folder, lambda tensors: tensors.update(needless))
    assert torch.equal(logits_of(load(folder)), expected)


@pytest.mark.parametrize("model_class", [None, AutoModel])
@pytest.mark.parametrize(
    "name",
    [f"{ATTENTION}.q_norm.weight", f"{ATTENTION}.sinks", "model.norm.bias", f"{ATTENTION}.output_scale"],
)
def test_tensors_of_what_the_model_runs_are_errors(folder, name, model_class):
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(32)}))
    with pytest.raises(ValueError, match=f"does not use: '{name}'"):
        load(folder, model_class=model_class)


def test_a_further_block_passes_only_as_a_draft(folder):
    whole = load(folder)
    del whole.model.layers[1]
    edit_config(folder, num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"does not use: 'model\.layers\.1\."):
        load(folder)
    edit_config(folder, num_nextn_predict_layers=1)
    assert torch.equal(logits_of(load(folder)), logits_of(whole))


def test_layers_that_share_a_cache_need_no_keys_and_values(tmp_path):
    settings = {"num_hidden_layers": 4, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 100}
    model = random_model("gemma4_text", layer_types=["sliding_attention", "full_attention"] * 2, **settings)
    twin = checkpoint_of(model, tmp_path / "model", is_projection)
    for each in (twin, tmp_path / "model"):
        edit_config(each, num_kv_shared_layers=2)
    loaded = load(tmp_path / "model")
    assert not hasattr(loaded.model.layers[3].self_attn, "k_proj")
    assert_matches(loaded, twin)


def test_other_heads_are_left_out_and_new_ones_are_made(command, tmp_path):
    dense = transformers.BertForPreTraining(random_model("bert").config).bfloat16().eval()
    folder = quantized_folder(command, dense, tmp_path)
    expected = logits_of(load(folder))
    assert torch.equal(logits_of(load(folder, model_class=transformers.AutoModelForMaskedLM)), expected)
    classifier = load(folder, model_class=transformers.AutoModelForSequenceClassification, num_labels=3)
    assert logits_of(classifier).shape == (2, 3)


def test_a_language_model_needs_its_head(tmp_path):
    checkpoint_of(random_model().model, tmp_path / "model", is_projection)
    with pytest.raises(ValueError, match=r"lacks .*'lm_head\.weight'"):
        load(tmp_path / "model", model_class=AutoModelForCausalLM)


@pytest.mark.parametrize("model_class", [None, AutoModelForCausalLM, transformers.Qwen3_5ForCausalLM])
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, model_class):
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    }
    text = SIZES | {"vocab_size": 100, "layer_types": ["full_attention"] * 2, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    dense = transformers.Qwen3_5ForConditionalGeneration(config).bfloat16()
    twin = checkpoint_of(dense, tmp_path / "model", lambda name: name.endswith(("_proj", "fc1")))
    model = load(tmp_path / "model", model_class=model_class)
    assert len(garfish_layers(model)) == (10 if model_class is None else 8)
    assert_matches(model, twin)


@pytest.mark.parametrize("tied", [False, True])
def test_a_text_class_that_transformers_does_not_rename_for(tmp_path, tied):
    text = SIZES | {"vocab_size": 100, "tie_word_embeddings": tied}
    vision = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, tie_word_embeddings=tied
    )
    checkpoint_of(
        transformers.Gemma3ForConditionalGeneration(config).bfloat16(), tmp_path / "model", is_projection
    )
    model = load(tmp_path / "model", model_class=transformers.Gemma3ForCausalLM)
    assert len(garfish_layers(model)) == 8
    assert torch.equal(logits_of(model), logits_of(load(tmp_path / "model")))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits_of(load(tmp_path / "saved")), logits_of(model))


def llama_that_converts(*operations):
    """Its files have one layer for the gate and the up projection, and another name for the attention."""
    model_class = type(f"LlamaWith{len(operations)}Operations", (transformers.LlamaForCausalLM,), {})
    conversions = [
        WeightRenaming(r"\.mixer\.", ".self_attn."),
        WeightConverter("mlp.both_proj", ["mlp.gate_proj", "mlp.up_proj"], list(operations)),
    ]
    register_checkpoint_conversion_mapping(model_class.__name__, conversions, overwrite=True)
    return model_class


@pytest.mark.parametrize(("operations", "layers"), [([Chunk(0)], 8), ([Interleave(0), Chunk(0)], 6)])
def test_layers_that_transformers_renames_and_splits(tmp_path, device, operations, layers):
    """Rows that it reorders become dense."""
    model_class = llama_that_converts(*operations)
    dense = model_class(random_model(mlp_bias=True).config).bfloat16()
    dense.load_state_dict(random_model(mlp_bias=True).state_dict())
    twin = checkpoint_of(dense, tmp_path / "model", is_projection)
    assert {"model.layers.0.mlp.both_proj", "model.layers.0.mixer.q_proj"} < set(
        weights_in(tmp_path / "model")
    )
    model = load(tmp_path / "model", device, model_class=model_class)
    assert len(garfish_layers(model)) == layers
    assert_matches(model, twin)


@pytest.mark.parametrize(
    "saved", [lambda model: model, lambda model: model.transformer], ids=["whole", "base"]
)
def test_conv1d(tmp_path, device, saved):
    dense = random_model("gpt2")
    folder, twin = tmp_path / "model", tmp_path / "twin"
    for each in (folder, twin):
        saved(dense).save_pretrained(each)
    quantize_in_place(folder, twin, lambda name: ".c_" in name, transposed=True)
    model = load(folder, device, model_class=AutoModelForCausalLM)
    assert len(garfish_layers(model)) == 8
    assert_matches(model, twin)


def test_conv1d_is_quantized_in_place(device):
    dense, model = random_model("gpt2"), random_model("gpt2").to(device)
    names = garfish.torch.quantize_(model, "w8a16")
    assert len(names) == 8
    for name in names:
        expected = dense.get_submodule(name).weight.T.float()
        assert (model.get_submodule(name).weight.cpu() - expected).norm() < 0.01 * expected.norm()
    assert (logits_of(model) - logits_of(dense)).norm() < 0.02 * logits_of(dense).norm()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("model_type", "head"), [("llama", "lm_head"), ("bert", "cls.predictions.decoder")])
def test_a_quantized_head(tmp_path, device, model_type, head, tied):
    dense = random_model(model_type, tie_word_embeddings=tied)
    folder, twin = tmp_path / "model", tmp_path / "twin"
    for each in (folder, twin):
        dense.save_pretrained(each)
        edit_tensors(
            each,
            lambda tensors: tensors.update({f"{head}.weight": dense.get_submodule(head).weight.detach()}),
        )
    quantize_in_place(folder, twin, lambda name: name == head)
    model = load(folder, device)
    model.tie_weights()  # lm-eval does.
    assert garfish_layers(model) == [model.get_output_embeddings()]
    assert torch.equal(model.get_input_embeddings().weight.cpu(), dense.get_input_embeddings().weight)
    assert_matches(model, twin)


def test_a_layer_that_transformers_keeps_in_float32_becomes_dense(tmp_path, device):
    """T5's sums would overflow float16."""
    dense = random_model("t5").half()
    dense.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5
    twin = checkpoint_of(dense, tmp_path / "model", lambda name: "DenseReluDense" in name)
    model = load(tmp_path / "model", device)
    assert model.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    assert len(garfish_layers(model)) == 2
    assert_matches(model, twin)
