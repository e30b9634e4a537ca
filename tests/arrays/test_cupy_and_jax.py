"""The core takes the arrays of CuPy and JAX. scripts/test installs JAX, and CuPy if there is a GPU."""

import sys
from pathlib import Path

import jax
import pytest

import garfish

sys.path.append(str(Path(__file__).parents[1] / "python"))

from samples import assert_linear, gaussian


@pytest.mark.usefixtures("on_gpu")
def test_cupy_on_a_stream_of_its_own_Gpu():
    import cupy

    x = gaussian(5, 256)
    weights = garfish.quantize(cupy.asarray(gaussian(37, 256)))
    layer = garfish.Linear(weights, "f16")
    assert layer.device == "cuda:0"
    with cupy.cuda.Stream(non_blocking=True) as stream:
        on_gpu, out = cupy.asarray(x), cupy.empty((5, 37), "f2")
        workspace = cupy.empty(layer.workspace_size(5), "u1")
        assert_linear(layer(on_gpu, out=out, workspace=workspace, stream=stream.ptr).get(), x, weights)
        assert_linear(cupy.from_dlpack(layer(on_gpu)).get(), x, weights)
    with pytest.raises(ValueError, match="x is on cpu but must be on cuda:0"):
        layer(x)


def test_jax(on_each_device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    place, x = jax.devices(on_each_device.device)[0], gaussian(5, 256)
    weights = garfish.quantize(jax.device_put(gaussian(37, 256), place))
    y = jax.dlpack.from_dlpack(garfish.Linear(weights, "f16")(jax.device_put(x, place)))
    assert y.devices() == {place}
    assert_linear(y, x, weights)
