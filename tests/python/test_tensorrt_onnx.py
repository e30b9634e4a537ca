"""The ONNX example's graphs, read as the plugins read them."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from samples import ROUNDING_SCHEMES, SCHEMES, gaussian

from garfish import Linear, Scheme, Weights, quantize

onnx = pytest.importorskip("onnx")
pytest.importorskip("torch")

EXAMPLE = Path(__file__).parents[2] / "examples" / "tensorrt_onnx.py"
make_model = runpy.run_path(str(EXAMPLE))["make_model"]


def assert_weights(values, weights):
    """They are [K, N], and off by no more than a few roundings to f16 of the largest."""
    exact = np.asarray(weights.dequantize()).T
    np.testing.assert_allclose(values, exact, rtol=0, atol=2.0**-10 * np.abs(exact).max())


def sample(scheme, plugin="linear"):
    return quantize(gaussian(128, 256), scheme, input_scale=1, bias=None if plugin == "fc" else gaussian(128))


def fields_of(model):
    def read(value):
        if isinstance(value, onnx.TensorProto):
            array = onnx.numpy_helper.to_array(value).copy()
            return array.view(np.uint8) if array.dtype == np.int8 else array
        return value.decode() if isinstance(value, bytes) else value

    onnx.checker.check_model(model)
    return {
        field.name: read(onnx.helper.get_attribute_value(field)) for field in model.graph.node[0].attribute
    }


@pytest.mark.parametrize("scheme", SCHEMES + ROUNDING_SCHEMES, ids=repr)
def test_a_linear_node_holds_the_whole_layer(scheme):
    weights, x = sample(scheme), gaussian(3, 256)
    fields = fields_of(make_model({"layer": weights}, "linear", "f16"))
    assert (fields.pop("type_id"), fields.pop("out_features")) == (1, 128)
    settings = {
        name: fields.pop(name) for name in ("group_size", "group_outputs", "zero_kind", "input_rounding")
    }
    inputs = fields.pop("in_features")
    rebuilt = Weights(Scheme(fields.pop("scheme"), **settings), inputs=inputs, **fields)
    assert np.array_equal(Linear(rebuilt, "f16", "cpu")(x), Linear(weights, "f16", "cpu")(x))


@pytest.mark.parametrize(("scheme", "algorithm"), list(zip(SCHEMES[:3], (1, 3, 19), strict=True)), ids=repr)
def test_a_groupwise_node_follows_the_contract(scheme, algorithm):
    weights = sample(scheme)
    model = make_model({"layer": weights}, "groupwise", "f16")
    assert fields_of(model)["quant_algo"] == algorithm
    raw, scales, *zeros, bias = (onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer)
    levels = raw.view(np.int8)
    if scheme.name == "w4a16":
        levels = np.stack([levels << 4 >> 4, levels >> 4], axis=2)
    values = levels.reshape(len(scales), -1, 128) * scales[:, None].astype(float) + sum(
        z[:, None] for z in zeros
    )
    assert_weights(values.reshape(256, 128), weights)
    assert np.array_equal(bias, gaussian(128))


def test_a_fully_connected_node_holds_inputs_by_outputs():
    weights = sample("w4a16", "fc")
    assert_weights(fields_of(make_model({"layer": weights}, "fc", "f16"))["W"], weights)


@pytest.mark.parametrize("plugin", ["groupwise", "fc"])
def test_a_layer_that_a_plugin_cannot_express_is_refused(plugin):
    with pytest.raises(ValueError, match="plugin takes"):
        make_model({"layer": sample("fp8")}, plugin, "f16")


def test_the_script_writes_a_graph_and_prints_how_to_build_it(command, tmp_path):
    command("sample-model", "-o", tmp_path / "dense", "--hidden-size", 128, "--blocks", 1)
    command("quantize", tmp_path / "dense", "-o", tmp_path / "w4a16")
    layers = ["model.layers.0.mlp.up_proj", "model.layers.0.self_attn.q_proj"]
    line = [sys.executable, EXAMPLE, "w4a16", *layers, "-o", "up.onnx", "--dtype", "bf16"]
    printed = subprocess.check_output(line, cwd=tmp_path, text=True)
    assert "--maxShapes=x0:2048x128,x1:2048x128" in printed.split()
    onnx.checker.check_model(tmp_path / "up.onnx")
    assert [node.name for node in onnx.load(tmp_path / "up.onnx").graph.node] == layers
