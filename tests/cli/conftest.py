import json

import numpy as np
import pytest
from safetensors.numpy import save_file

pytest.register_assert_rewrite("expert_files", "model_files")

from expert_files import USUAL_NAMES, assert_outputs  # noqa: E402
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


@pytest.fixture
def expect_mixture(garfish, tmp_path, output, run_experts):
    """Checks a mixture's weights and its outputs, and returns its folder."""

    def check(mixture, tensors=None, names=USUAL_NAMES):
        folder = mixture.write(tmp_path / "model", tensors)
        garfish("dequantize", folder, "-o", output)
        found = load(output)
        for index, expert in enumerate(mixture.experts):
            for name, matrix in zip(names, expert, strict=True):
                if matrix:
                    weights = found[f"{mixture.module}.{index}.{name}.weight"]
                    np.testing.assert_allclose(weights, matrix.weights, rtol=2**-22)
        inputs = mixture.inputs()
        assert_outputs(
            run_experts(folder, mixture.module, *inputs, "--weight-only"), mixture.outputs(*inputs)
        )
        return folder

    return check


@pytest.fixture
def refusal_of(garfish, tmp_path):
    """Why a mixture cannot be opened."""
    return lambda mixture, tensors=None: garfish.error("verify", mixture.write(tmp_path / "refused", tensors))


@pytest.fixture
def last_layer(garfish):
    """What `inspect` says of a model's last layer."""
    return lambda folder: json.loads(garfish("inspect", folder, "--json"))["layers"][-1]
