"""Passes tensors to the core, and weights back."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from garfish._core import Array, Scheme, Weights
from garfish._protocols import SupportsDLPack

PARTS = ("codes", "scales", "zeros", "pre_scale", "bias", "channel_scale", "input_order")

_DTYPE_NAMES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _DTYPE_NAMES:
        raise ValueError(f"dtype is {dtype} but must be torch.bfloat16, torch.float16 or torch.float32")
    return _DTYPE_NAMES[dtype]


def current_stream(tensor: torch.Tensor) -> int:
    """The `cudaStream_t` of the tensor's GPU. `torch.cuda.current_stream` would take microseconds."""
    stream: int = torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0
    return stream


def finished(tensor: torch.Tensor) -> SupportsDLPack:
    """The tensor, once its GPU has nothing left to do with it on any stream."""
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)
    capsule: SupportsDLPack = to_dlpack(tensor.detach())
    return capsule


def copy_of(array: Array) -> torch.Tensor:
    return torch.from_dlpack(array).clone(memory_format=torch.contiguous_format)


def values_of(weights: Weights) -> torch.Tensor:
    """The [N,K] matrix of float32 by which the layer multiplies, with any pre-scale."""
    values = torch.from_dlpack(weights.dequantize())
    return values if weights.pre_scale is None else values.mul_(copy_of(weights.pre_scale))


def with_bias(weights: Weights, bias: SupportsDLPack | None) -> Weights:
    parts: dict[str, Any] = {name: getattr(weights, name) for name in PARTS} | {"bias": bias}
    return Weights(weights.scheme, **parts, input_scale=weights.input_scale, inputs=weights.inputs)


def tensor_names(weights: Weights) -> tuple[str, ...]:
    """The keys of `to_tensors(weights)`."""
    optional = (name for name in PARTS[1:] if getattr(weights, name) is not None)
    return ("scheme", "input_scale", PARTS[0], *optional)


def to_tensors(weights: Weights) -> dict[str, torch.Tensor]:
    """The scheme comes too, as text, since the same bytes would pass for another scheme's."""
    parts = {name: copy_of(array) for name in PARTS if (array := getattr(weights, name)) is not None}
    return {
        "scheme": torch.tensor(list(repr(weights.scheme).encode()), dtype=torch.uint8, device="cpu"),
        "input_scale": torch.tensor(weights.input_scale, dtype=torch.float32, device="cpu"),
        **parts,
    }


def from_tensors(tensors: Mapping[str, torch.Tensor], scheme: Scheme, outputs: int, inputs: int) -> Weights:
    saved_scheme = bytes(tensors["scheme"].tolist()).decode(errors="replace")
    if saved_scheme != repr(scheme):
        raise ValueError(f"the saved scheme is {saved_scheme!r} but must be {repr(scheme)!r}")
    parts = {name: finished(tensors[name].contiguous()) for name in PARTS if name in tensors}
    input_scale = tensors["input_scale"].item()
    weights = Weights(scheme, **parts, input_scale=input_scale, inputs=inputs, gate=None, stream=None)
    if weights.outputs != outputs:
        raise ValueError(f"codes has {weights.outputs} rows but must have {outputs}")
    return weights
