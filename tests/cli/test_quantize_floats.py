"""quantize with the FP8 and FP4 schemes."""

import json

import numpy as np
import pytest
from model_files import DOWN, UP, gaussian, load, write_model
from stored_layers import E2M1, e4m3, spread

BLOCKED = "model.layers.1.mlp.gate_proj"
TENSORS = {
    f"{BLOCKED}.weight": gaussian(256, 384),
    f"{UP}.weight": gaussian(37, 256),
    f"{DOWN}.weight": gaussian(21, 208),
}


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", TENSORS)


def decode(tensors, layer):
    scales = np.atleast_2d(tensors[f"{layer}.weight_scale"])
    if f"{layer}.weight" in tensors:
        values = e4m3(tensors[f"{layer}.weight"])
    else:
        pairs = tensors[f"{layer}.weight_packed"]
        values = E2M1[np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1)]
        divisor = tensors.get(f"{layer}.weight_global_scale")
        scales = 2.0 ** (scales - 127.0) if divisor is None else e4m3(scales) / divisor
    return values * spread(scales, np.array(values.shape) // scales.shape, values.shape)


@pytest.mark.parametrize(
    ("scheme", "scale_shape", "most_error"),
    [
        ("fp8", (256, 1), 0.03),
        ("fp8a16 --scale-per tensor", (1,), 0.03),
        ("fp8 --scale-per block", (2, 3), 0.03),
        ("nvfp4a16", (256, 24), 0.09),
        ("mxfp4a16", (256, 12), 0.12),
    ],
)
def test_layers_decode_as_dequantize_and_the_report_say(
    garfish, model, output, tmp_path, scheme, scale_shape, most_error
):
    report = garfish("quantize", model, "-o", output, "--scheme", *scheme.split())
    garfish("dequantize", output, "-o", tmp_path / "dense")
    garfish("verify", output, "--m", 2)
    tensors, dense = load(output / "model.safetensors"), load(tmp_path / "dense")
    assert tensors[f"{BLOCKED}.weight_scale"].shape == scale_shape
    for layer in (BLOCKED, UP):
        weights, original = decode(tensors, layer), TENSORS[f"{layer}.weight"].astype(np.float64)
        np.testing.assert_array_equal(dense[f"{layer}.weight"], weights)
        error = np.linalg.norm(weights - original) / np.linalg.norm(original)
        assert error < most_error
        assert f" {error:.2%}" in report


def test_no_block_or_group_is_short(garfish, model, tmp_path):
    report = garfish("quantize", model, "-o", tmp_path / "fp8", "--scheme", "fp8", "--scale-per", "block")
    assert (
        "a scale per output, as 128 x 128 does not divide the layer; activations scaled per token" in report
    )
    groups = json.loads((tmp_path / "fp8/config.json").read_text())["quantization_config"]["config_groups"]
    strategies = {
        (group["weights"]["strategy"], group["input_activations"]["strategy"]) for group in groups.values()
    }
    assert strategies == {("block", "group"), ("channel", "token")}
    assert "no group size divides 208" in garfish(
        "quantize", model, "-o", tmp_path / "fp4", "--scheme", "mxfp4a16"
    )


@pytest.mark.parametrize(
    ("scheme", "words"),
    [
        ("nvfp4", "(--calibrate), or use nvfp4a16"),
        ("w4a8 --input-rounding fp8_static", "(--calibrate), or use scales per token"),
        ("w4a8-fast", "write w4a8, which has the same weights"),
        ("fp8 --method minmax", "minmax"),
        ("fp8 --scale-per tensor --group-size 128", "only in blocks or as a whole tensor"),
    ],
)
def test_refusals(garfish, model, output, scheme, words):
    assert words in garfish.error("quantize", model, "-o", output, "--scheme", *scheme.split())
    assert not output.exists()
