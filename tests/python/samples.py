"""Inputs, and the check of a product, for NumPy arrays."""

import numpy as np

import garfish

SCHEMES = [
    garfish.Scheme("w4a16"),
    garfish.Scheme("w4a16", group_size=32, zero_kind="point"),
    garfish.Scheme("w8a16", group_size=0, zero_kind="offset"),
    garfish.Scheme("fp8a16", group_size=128, group_outputs=128),
    garfish.Scheme("nvfp4a16"),
    garfish.Scheme("mxfp4a16"),
]
ROUNDING_SCHEMES = [garfish.Scheme(name) for name in ("w4a8", "fp8", "nvfp4")]


def gaussian(*shape):
    return np.random.default_rng(shape).normal(0, 0.5, shape).astype(np.float16)


def assert_linear(y, x, weights, unit=2.0**-11):
    """y is x times the weights, to within the rounding of scales, weights and results to `unit`."""
    weights = weights.to("cpu")
    exact = np.asarray(x, np.float64) @ np.asarray(weights.dequantize(), np.float64).T
    if weights.bias is not None:
        exact += as_floats(weights.bias)
    assert np.shape(y) == exact.shape
    assert np.linalg.norm(np.asarray(y, np.float64) - exact) <= 3 * unit * np.linalg.norm(exact)


def as_floats(array):
    if array.dtype != "bf16":
        return np.asarray(array)
    import torch  # NumPy has no bf16.

    return torch.from_dlpack(array).float().numpy()
