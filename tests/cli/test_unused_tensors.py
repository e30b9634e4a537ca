"""Tensors that the model does not use are no error. One that would change the result is."""

import json
from dataclasses import replace

import expert_files as make
import numpy as np
import pytest
from expert_files import MODULE, Mixture
from model_files import UP, assert_product, gaussian
from safetensors.numpy import save_file
from stored_layers import (
    Stored,
    Typed,
    compressed_tensors,
    ct_integers,
    dense,
    fp8,
    group,
    positive,
    write_checkpoint,
)

FP8 = {"num_bits": 8, "type": "float"}
PACKED = compressed_tensors("pack-quantized", group({"num_bits": 4, "group_size": 32}), ignore=["re:.*mtp"])
INT4 = ct_integers(4, True)
PER_TENSOR = fp8(positive(1), (200, 320))
GPTQ = make.gptq(np.random.default_rng(0), (32, 64))


def loose(**tensors):
    """Tensors of a module that is no linear layer."""
    return Stored(tensors, None)


@pytest.fixture
def write(tmp_path):
    return lambda settings, layers, **config: write_checkpoint(tmp_path / "model", settings, layers, config)


@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        (INT4, PACKED),
        (PER_TENSOR, {"quant_method": "modelopt", "quant_algo": "W8A16_FP8"}),
        (GPTQ, {"quant_method": "gptq", "format": "gptq_v2", "bits": 4, "group_size": 32}),
    ],
)
def test_leftover_scales_change_nothing(write, run_layer, layer, settings):
    scalars = ("input_scale", "input_global_scale", "output_scale", "input_quantizer._amax", "k_scale")
    leftovers = dict.fromkeys(scalars, np.float32([np.nan])) | {
        "q_scale": positive(4),
        "v_zero_point": np.int8([1]),
    }
    layers = {UP: layer.changed(**leftovers), "model.layers.0.self_attn": loose(k_scale=positive())}
    x = gaussian(3, layer.weights.shape[1])
    assert_product(run_layer(write(settings, layers), UP, x), x, layer.weights, 0, "f16")


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "fp8", "activation_scheme": "dynamic"},
        compressed_tensors(None, group(FP8, FP8 | {"dynamic": True, "strategy": "token"})),
    ],
)
def test_a_leftover_scale_does_not_make_activations_static(write, expect_weights, settings):
    layers = {UP: PER_TENSOR.changed(input_scale=positive(1))}
    assert expect_weights(write(settings, layers), layers)["input_rounding"] == "fp8_per_token"


@pytest.mark.parametrize(
    ("part", "values"),
    [
        ("input_zero_point", np.int8([3])),
        ("output_scale", positive(200)),
        ("input_quantizer._pre_quant_scale", positive(320)),
    ],
)
def test_a_scale_that_may_count_is_an_error(garfish, write, part, values):
    layer = PER_TENSOR.changed(input_scale=positive(1), **{part: values})
    assert f"{part}' has no place" in garfish.error(
        "verify", write(compressed_tensors(None, group(FP8, FP8)), {UP: layer})
    )


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("mtp.layers.0.mlp.up_proj", {}),
        ("model.mtp_layers.0.input_proj", {}),
        ("model.layers.4.eh_proj", {"num_hidden_layers": 4}),
        ("language_model.model.layers.4.eh_proj", {"text_config": {"num_hidden_layers": 4}}),
        ("model.layers.2.self_attn.k_proj", {"num_hidden_layers": 4, "num_kv_shared_layers": 2}),
    ],
)
@pytest.mark.parametrize("unreadable", [PER_TENSOR, INT4.changed(weight_scale=None)])
def test_an_unused_layer_that_cannot_be_read_is_skipped(
    garfish, write, expect_weights, name, config, unreadable
):
    folder = write(PACKED, {UP: INT4, name: unreadable}, **config)
    expect_weights(folder, {UP: INT4})
    inputs = {f"{name}.x": gaussian(1, unreadable.weights.shape[1])}
    save_file(inputs, folder / "x")
    error = garfish.error("run", folder, "--input", folder / "x", "-o", folder / "y")
    assert "lacks the tensor" in error or "leaves unquantized" in error
    assert f"Skipped {name}: " in garfish("inspect", folder)
    assert [layer["name"] for layer in json.loads(garfish("inspect", folder, "--json"))["skipped"]] == [name]
    for command in (["dequantize", "-o", folder / "dense"], ["verify"]):
        assert f"Skipped 1 layer that cannot be read and need not be, such as {name}" in garfish(
            *command, folder
        )


def test_an_unused_layer_that_can_be_read_is(write, expect_weights):
    layers = {UP: INT4, "model.layers.1.eh_proj": INT4}
    expect_weights(write(PACKED, layers, num_hidden_layers=1), layers)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.3.mlp.up_proj",
        "model.layers.1.self_attn.k_proj",
        "model.layers.3.self_attn.q_proj",
        "vision_tower.encoder.layers.4.mlp.fc1",
        "lm_head",
    ],
)
def test_a_layer_in_use_is_never_skipped(garfish, write, name):
    layers = {UP: INT4, name: INT4.changed(weight_scale=None)}
    folder = write(PACKED, layers, num_hidden_layers=4, num_kv_shared_layers=2, tie_word_embeddings=True)
    assert f"lacks the tensor '{name}.weight_scale'" in garfish.error("verify", folder)


@pytest.mark.parametrize("is_tied", [False, True])
def test_scales_that_a_tied_head_left_behind(garfish, write, is_tied):
    folder = write(PACKED, {UP: INT4, "lm_head": loose(weight_scale=positive())}, tie_word_embeddings=is_tied)
    assert (garfish.attempt("verify", folder, "--m", 1).returncode == 0) == is_tied


def test_matrices_that_are_no_layers(write, expect_weights):
    others = {
        "model.layers.0.attn": loose(bias=Typed("BOOL", np.ones((1, 1, 8, 8), np.uint8))),
        "model.layers.0.self_attn.q_norm": dense(4, 8, bias=gaussian(4, 8)),
        "model.layers.0.mlp.shared_experts.up_proj": dense(0, 8),
        "model.layers.0.mlp.experts": loose(down_proj=gaussian(0, 8, 8)),
        "model.table": loose(weight=np.ones((4, 8), np.int64)),
    }
    expect_weights(write(PACKED, {UP: INT4} | others), {UP: INT4})


def test_only_the_cache_may_be_quantized(garfish, write):
    settings = {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}
    assert "1 dense layer" in garfish("inspect", write(settings, {UP: dense(8, 32, k_scale=positive())}))


def test_a_dense_model_may_have_unknown_experts(garfish, tmp_path):
    mixture = Mixture.of(make.dense).with_config(model_type="novel")
    folder = mixture.write(tmp_path / "model", mixture.per_expert() | {f"{UP}.weight": gaussian(8, 32)})
    assert "1 dense layer" in garfish("inspect", folder)


def test_a_count_of_experts_does_not_make_a_mixture(write, expect_weights):
    expect_weights(write(PACKED, {UP: INT4}, model_type="novel", n_routed_experts=8), {UP: INT4})


@pytest.mark.parametrize(
    ("matrix", "module", "model_type", "opens"),
    [
        (make.dense, MODULE, "novel", True),
        (make.dense, "visual.blocks.0.mlp.experts", "qwen3_moe", True),
        (make.fp8, "mtp.layers.0.mlp.experts", "qwen3_moe", True),
        (make.fp8, MODULE, "novel", False),
    ],
)
def test_unknown_experts_are_skipped_if_dense_or_unused(garfish, tmp_path, matrix, module, model_type, opens):
    mixture = replace(Mixture.of(matrix), module=module).with_config(
        model_type=model_type, quantization_config=PACKED
    )
    tensors = mixture.per_expert() | {f"{UP}.{part}": values for part, values in INT4.parts.items()}
    result = garfish.attempt("verify", mixture.write(tmp_path / "model", tensors), "--m", 1)
    assert "Verified 1 layer " in result.stdout if opens else "is a mixture-of-experts" in result.stderr
