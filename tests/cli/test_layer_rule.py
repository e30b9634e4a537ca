"""Which layers `garfish quantize` takes, from names and shapes alone."""

import json

import numpy as np
import pytest
from model_files import UP, decode, gaussian, load, quantized_layers, report_row, small_llama, write_model
from renamed_models import BERT, DECODER, JOINED, VISION, under

T5 = "0.SelfAttention.q 0.SelfAttention.o 1.EncDecAttention.k 2.DenseReluDense.wi_0 2.DenseReluDense.wo"


def matrices(names):
    return {f"{name}.weight": gaussian(8, 128) for name in names}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_holds(folder, layer, weights):
    decoded = decode(load(folder / "model.safetensors"), layer, 4)
    assert np.linalg.norm(decoded - weights) < 0.12 * np.linalg.norm(weights.astype(np.float64))


@pytest.mark.parametrize(
    "layers",
    [
        under("model.layers.11", DECODER),
        under("layers.0", JOINED),
        under("bert.encoder.layer.0", BERT),
        under("decoder.block.0.layer", T5),
        under("model.encoder.layers.0 model.decoder.layers.0", VISION),
        under("vision_model.encoder.layers.0", VISION),
        under(
            "h.3", "self_attention.query_key_value mlp.dense_4h_to_h attn.Wqkv ffn.0 ffn.gate attention.q_lin"
        ),
    ],
    ids=["llama", "phi3", "bert", "t5", "whisper", "a tower alone", "others"],
)
def test_the_projections_of_any_type_of_model_are_found(garfish, tmp_path, output, layers):
    garfish("quantize", write_model(tmp_path / "model", matrices(layers), model_type="new"), "-o", output)
    assert quantized_layers(output) == set(layers)


ON_REQUEST = {
    "pooler.dense": "outside the blocks",
    "vision_tower.encoder.layers.0.mlp.fc1": "tower",
    "audio_tower.layers.0.fc1": "tower",
    "multi_modal_projector.linear_1": "tower",
    "mtp.layers.0.mlp.up_proj": "only drafts tokens",
    "model.layers.0.mixer.dt_proj": "its parent reads its weight",
    "model.layers.0.mixer.out_proj": "its parent reads its weight",
    "model.layers.0.self_attn.indexer.wk": "small gate",
    "model.layers.0.memory": "pass --include",
}
NEVER = {
    "lm_head": "head",
    "model.embed_tokens": "embedding",
    "model.embed_codes.0": "embedding",
    "model.layers.0.attention.relative_attention_bias": "embedding",
    "model.layers.0.self_attn.q_norm": "norm",
    "model.layers.0.mlp.gate": "router",
    "model.layers.0.mlp.router.proj": "router",
    "model.layers.0.output.dense": "has more than a weight and a bias",
    "model.layers.0.self_attn.o_proj": "has more than a weight and a bias",
    "draft.lm_head": "has more than a weight and a bias",
}


@pytest.fixture
def model_with_all_kinds(tmp_path):
    others = {
        "model.layers.0.mlp.shared_experts.bias": gaussian(8),
        "model.layers.0.mixer.D": gaussian(8),
        "model.layers.0.mixer.conv1d.weight": gaussian(8, 1, 4),
        "model.layers.0.output.dense.weight_integer": gaussian(8),
        "model.layers.0.self_attn.o_proj.rms_norm.weight": gaussian(128),
        "draft.lm_head.norm.weight": gaussian(128),
    }
    return write_model(tmp_path / "model", matrices([UP, *ON_REQUEST, *NEVER]) | others)


def test_the_report_says_why_a_layer_stays_dense(garfish, model_with_all_kinds, output):
    report = garfish("quantize", model_with_all_kinds, "-o", output)
    assert quantized_layers(output) == {UP}
    for layer, reason in (
        ON_REQUEST | NEVER | {"model.layers.0.mixer.conv1d": "convolution or stack"}
    ).items():
        assert report_row(report, layer).endswith(reason)


def test_including_everything_takes_only_linear_layers(garfish, model_with_all_kinds, output):
    garfish("quantize", model_with_all_kinds, "-o", output, "--include", "*")
    assert quantized_layers(output) == {UP, *ON_REQUEST}


@pytest.mark.parametrize("pattern", ["embed_tokens", "mlp.gate", "conv1d"])
def test_a_pattern_that_would_do_nothing_is_refused(garfish, model_with_all_kinds, output, pattern):
    error = garfish.error("quantize", model_with_all_kinds, "-o", output, "--include", pattern)
    assert f"'{pattern}' includes nothing that can be quantized" in error


def test_a_model_without_blocks_is_told_what_to_pass(garfish, tmp_path, output):
    model = write_model(tmp_path / "model", matrices(["fc(1)", "mixer"]))
    assert "--include" in garfish.error("quantize", model, "-o", output)
    garfish("quantize", model, "-o", output, "--include", "*")
    assert quantized_layers(output) == {"fc(1)", "mixer"}


@pytest.mark.parametrize(
    "experts",
    [
        {"model.layers.0.mlp.experts.down_proj": gaussian(2, 8, 128)},
        matrices(under("model.layers.0.mlp.experts.0 model.layers.0.mlp.experts.1", "up_proj down_proj")),
    ],
)
def test_experts_of_an_unknown_kind_stay_dense(garfish, tmp_path, output, experts):
    model = write_model(tmp_path / "model", matrices([UP]) | experts, model_type="new", num_experts=2)
    result = garfish.attempt("quantize", model, "-o", output, "--include", "*")
    assert "experts stay dense" in result.stderr
    assert "experts of an unknown kind" in result.stdout
    assert quantized_layers(output) == {UP}
    assert experts.keys() <= load(output / "model.safetensors").keys()


@pytest.mark.parametrize(
    ("model_type", "shapes", "is_transposed"),
    [
        ("new", {"c_attn": (384, 128), "c_proj": (128, 128)}, True),
        ("new", {"c_attn": (384, 128), "c_proj": (128, 128)}, False),
        ("gpt2", {"c_proj": (128, 128)}, True),
    ],
)
def test_conv1d_is_told_from_a_plain_layer_of_the_same_name(
    garfish, tmp_path, output, model_type, shapes, is_transposed
):
    weights = {f"h.0.attn.{name}": gaussian(*shape) for name, shape in shapes.items()}
    tensors = {}
    for layer, values in weights.items():
        tensors[f"{layer}.weight"] = values.T.copy() if is_transposed else values
        tensors[f"{layer}.bias"] = gaussian(len(values))
    garfish("quantize", write_model(tmp_path / "model", tensors, model_type=model_type), "-o", output)
    for layer, values in weights.items():
        assert_holds(output, layer, values)


def test_a_plain_tower_may_stand_beside_conv1d_layers(garfish, tmp_path, output):
    weights = {"visual.blocks.0.c_fc": gaussian(256, 128), "visual.blocks.0.c_proj": gaussian(128, 128)}
    tensors = {f"{layer}.weight": values for layer, values in weights.items()}
    tensors |= {f"{layer}.bias": gaussian(len(values)) for layer, values in weights.items()}
    model = write_model(tmp_path / "model", tensors, text_config={"model_type": "gpt2"})
    garfish("quantize", model, "-o", output)
    for layer, values in weights.items():
        assert_holds(output, layer, values)


@pytest.mark.parametrize(
    ("head", "pattern"), [("lm_head", "lm_head"), ("lm_head", "*head"), ("embed_out", "lm_head")]
)
def test_the_head_is_quantized_when_it_is_named(garfish, tmp_path, output, head, pattern):
    model = write_model(tmp_path / "model", matrices([UP, head]), tie_word_embeddings=False)
    garfish("quantize", model, "-o", output, "--include", pattern)
    assert quantized_layers(output) == {UP, head}
    assert config_of(output)["quantization_config"]["ignore"] == []
    assert "Verified 2 layers" in garfish("verify", output)


@pytest.mark.parametrize("prefix", ["", "language_model."])
def test_a_tied_head_gets_tensors_of_its_own(garfish, tmp_path, output, prefix):
    tensors = {prefix + name: values for name, values in small_llama().items() if "lm_head" not in name}
    model = write_model(tmp_path / "model", tensors, text_config={"tie_word_embeddings": True})
    garfish("quantize", model, "-o", output, "--include", "lm_head")
    embedding = f"{prefix}model.embed_tokens.weight"
    assert_holds(output, f"{prefix}lm_head", tensors[embedding])
    np.testing.assert_array_equal(load(output / "model.safetensors")[embedding], tensors[embedding])
    config = config_of(output)
    assert config["tie_word_embeddings"] is config["text_config"]["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    ("others", "config", "cause"),
    [
        (["shared"], {}, "so does a tied head"),
        (["model.embed_tokens"], {"architectures": ["LlamaForTokenClassification"]}, "so does a tied head"),
        (["shared", "lm_head"], {}, "together with other layers"),
    ],
)
def test_a_head_that_cannot_be_untied_alone_is_refused(garfish, tmp_path, output, others, config, cause):
    model = write_model(tmp_path / "model", matrices([UP, *others]), **config)
    assert cause in garfish.error("quantize", model, "-o", output, "--include", "lm_head")
