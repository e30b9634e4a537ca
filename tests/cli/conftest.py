import json

import numpy as np
import pytest
from safetensors.numpy import save_file

pytest.register_assert_rewrite("expert_files", "model_files")

from model_files import load, write_model  # noqa: E402


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def checkpoint(garfish, model, tmp_path):
    garfish("quantize", model, "-o", tmp_path / "checkpoint", "--method", "minmax")
    return tmp_path / "checkpoint"


@pytest.fixture
def expect_weights(garfish, output):
    """Checks what `dequantize` finds in a checkpoint, and returns what `inspect` says of the first layer."""

    def expect(path, layers):
        garfish("dequantize", path, "-o", output, "--force")
        found = load(output)
        assert {name for name in found if name.endswith(".weight")} == {f"{name}.weight" for name in layers}
        for name, layer in layers.items():
            np.testing.assert_allclose(found[f"{name}.weight"], layer.weights, rtol=2**-22)
        return json.loads(garfish("inspect", path, "--json"))["layers"][0]

    return expect


@pytest.fixture
def run_layer(garfish, tmp_path, output):
    """Applies one layer of a checkpoint to x, in f16."""

    def run(path, layer, x, *options):
        save_file({f"{layer}.x": x.astype(np.float16)}, tmp_path / "x")
        garfish("run", path, "--input", tmp_path / "x", "-o", output, "--force", *options)
        return load(output)[f"{layer}.y"]

    return run


@pytest.fixture
def run_experts(garfish, tmp_path, output):
    """Applies a module of experts to x with this routing."""

    def run(path, module, x, ids, weights, *options):
        tensors = {f"{module}.x": x, f"{module}.expert_ids": ids, f"{module}.expert_weights": weights}
        save_file(tensors, tmp_path / "x")
        garfish("run", path, "--input", tmp_path / "x", "-o", output, "--force", *options)
        return load(output)[f"{module}.y"]

    return run
