"""The Conv1D layers of GPT-2, whose dense weights are stored transposed and whose codes are not."""

import expert_files as make
import numpy as np
import pytest
from model_files import assert_product, gaussian, load, write_model
from stored_layers import Stored, write_checkpoint

WIDE, SQUARE, DENSE = "h.0.attn.c_attn", "h.0.attn.c_proj", "h.0.mlp.c_fc"
RANDOM = np.random.default_rng(0)


def conv1d(outputs, inputs, bias_type=np.float16):
    weights = gaussian(outputs, inputs)
    return Stored({"weight": weights.T.copy(), "bias": gaussian(outputs, dtype=bias_type)}, weights)


@pytest.mark.parametrize("bias_type", [np.float16, np.float32])
@pytest.mark.parametrize("model_type", ["gpt2", "novel"])
@pytest.mark.parametrize(
    ("matrix", "settings"),
    [(make.gptq, {"quant_method": "gptq", "format": "gptq_v2"}), (make.awq, {"quant_method": "awq"})],
)
def test_dense_and_quantized_layers_come_as_outputs_by_inputs(
    tmp_path, expect_weights, run_layer, matrix, settings, model_type, bias_type
):
    layers = {
        WIDE: matrix(RANDOM, (192, 64)).changed(bias=gaussian(192)),
        "h.1.attn.c_proj": matrix(RANDOM, (64, 64)).changed(bias=gaussian(64)),
        SQUARE: conv1d(64, 64, bias_type),
        DENSE: conv1d(256, 64, bias_type),
    }
    settings = settings | {"bits": 4, "group_size": 32}
    folder = write_checkpoint(tmp_path / "model", settings, layers, {"model_type": model_type})
    expect_weights(folder, layers)
    x = gaussian(3, 64)
    for name, layer in layers.items():
        assert_product(run_layer(folder, name, x), x, layer.weights, layer.parts["bias"], "f16")


def test_plain_layers_with_the_same_names_are_not_transposed(tmp_path, expect_weights):
    layers = {
        WIDE: make.gptq(RANDOM, (192, 64)),
        SQUARE: make.dense(RANDOM, (64, 64)).changed(bias=gaussian(64)),
        DENSE: make.dense(RANDOM, (256, 64)).changed(bias=gaussian(256)),
    }
    settings = {"quant_method": "gptq", "format": "gptq_v2", "bits": 4, "group_size": 32}
    expect_weights(
        write_checkpoint(tmp_path / "model", settings, layers, {"model_type": "gpt_bigcode"}), layers
    )


@pytest.mark.parametrize("model_type", ["gpt2", "novel"])
@pytest.mark.parametrize("scheme", ["w8a16", "fp8a16"])
def test_what_quantize_writes(garfish, tmp_path, output, scheme, model_type):
    """Only a square layer stays dense, whose shape does not show that it is transposed."""
    layers = {WIDE: conv1d(192, 64), SQUARE: conv1d(64, 64), "h.1.attn.c_proj": conv1d(64, 64)}
    tensors = {f"{name}.{part}": each for name, layer in layers.items() for part, each in layer.parts.items()}
    model = write_model(tmp_path / "model", tensors, model_type=model_type)
    garfish("quantize", model, "-o", tmp_path / "quantized", "--scheme", scheme, "--skip", SQUARE)
    garfish("dequantize", tmp_path / "quantized", "-o", output)
    for name, layer in layers.items():
        exact = layer.weights.astype(np.float32)
        assert np.linalg.norm(load(output)[f"{name}.weight"] - exact) <= 2**-4 * np.linalg.norm(exact)


def test_codes_that_may_be_transposed_are_refused(garfish, tmp_path):
    layers = {SQUARE: make.fp8(RANDOM, (64, 64))}
    folder = write_checkpoint(tmp_path / "model", {"quant_method": "fp8"}, layers, {"model_type": "gpt2"})
    assert "is a Conv1D layer, and nothing tells" in garfish.error("verify", folder)
