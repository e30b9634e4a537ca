"""Calibration computes in float32. On a GPU, most of its products can do with TF32."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def using_tf32(is_used: bool) -> Iterator[None]:
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32" if is_used else "ieee"
    try:
        yield
    finally:
        products.fp32_precision = before
