"""Layers over the caller's memory, and the inputs that an engine brings."""

import numpy as np
import pytest
from samples import SCHEMES, assert_linear, gaussian

import garfish


def packed_for(weights):
    packed = np.empty(garfish.LayerSpec.of(weights, "f16").packed_size, np.uint8)
    garfish.pack(weights, "f16", packed)
    return packed


@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
def test_one_layer_runs_over_any_buffer_of_its_spec(scheme):
    first, second = (garfish.quantize(factor * gaussian(37, 256), scheme) for factor in (1, -3))
    spec, x = garfish.LayerSpec.of(first, "f16"), gaussian(3, 256)
    assert spec == garfish.LayerSpec(
        scheme, 37, 256, "f16", has_channel_scale=first.channel_scale is not None
    )
    assert {garfish.LayerSpec.from_text(spec.to_text())} == {spec}
    layer = garfish.Linear.of_spec(spec, "cpu")
    assert_linear(layer.with_buffer(packed_for(first), settled=True)(x), x, first)
    packed = packed_for(first).view(np.int32)
    over = layer.with_buffer(packed)
    garfish.pack(second, "f16", packed)
    assert_linear(over(x), x, second)


def test_errors():
    weights = garfish.quantize(gaussian(37, 256))
    layer, x = garfish.Linear.of_spec(garfish.LayerSpec.of(weights, "f16"), "cpu"), gaussian(3, 256)
    attempts = {
        "has no weights": lambda: layer(x),
        "give it a buffer": layer.weights,
        "has 64 bytes but the layer needs": lambda: layer.with_buffer(np.empty(64, np.uint8)),
        "has 32 bytes but the layer needs": lambda: garfish.pack(weights, "f16", np.empty(8, np.int32)),
        "not packed by Garfish": lambda: garfish.LayerSpec.from_text(f"9{layer.spec.to_text()}"),
        "outputs": lambda: garfish.LayerSpec("w4a16", 0, 256, "f16"),
        r"alpha must be a number, or \[1\] of f32": lambda: garfish.Linear(weights, "f16")(
            x, alpha=gaussian(1)
        ),
    }
    for message, attempt in attempts.items():
        with pytest.raises(ValueError, match=message):
            attempt()


def test_alpha_may_be_an_array():
    layer, x = garfish.Linear(garfish.quantize(gaussian(37, 256)), "f16"), gaussian(3, 256)
    for alpha in (np.array([3], "f4"), np.float32(3), 3):
        np.testing.assert_array_equal(np.asarray(layer(x, alpha=alpha)), np.asarray(layer(x, alpha=3.0)))


@pytest.mark.parametrize(
    ("scheme", "codes", "scales", "values"),
    [
        ("fp8", np.full((2, 128), 0x3C, "u1"), np.array([[1], [4]], "f4"), [[1.5], [6]]),
        ("nvfp4", np.full((2, 64), 0xA5, "u1"), np.full((2, 8), 0x40, "u1"), [[6, -2] * 64]),
    ],
)
def test_x_may_come_rounded(scheme, codes, scales, values):
    weights = garfish.quantize(gaussian(37, 128), scheme, input_scale=1)
    y = garfish.Linear(weights, "f16")(codes, input_scales=scales)
    assert_linear(y, np.broadcast_to(values, (2, 128)), weights)
