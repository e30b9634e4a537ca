"""Finds the places of a checkpoint's quantized layers in a model, without their dense weights.

transformers is given a stand-in for each: one number a row, expanded to the dense shape. So it renames,
splits and checks the layer by its own rules, and the layer's place is wherever the stand-in ends up.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import NamedTuple

import torch

from garfish.torch._linear import is_conv1d


class Unread:
    """A tensor that is read when transformers asks for it, as one of its own files would be."""

    was_read = False

    def __init__(self, read: Callable[[], torch.Tensor]) -> None:
        self.read = read

    def __getitem__(self, _: EllipsisType) -> torch.Tensor:
        self.was_read = True
        return self.read()


class _Rows(torch.Tensor):
    def contiguous(self, *_: object, **__: object) -> torch.Tensor:
        """So a part that is split off stays a view, whose offset tells its first row."""
        return self


class StandIn(Unread):
    """It holds NaN, which no copy of it can hide."""

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, is_transposed: bool) -> None:
        rows = torch.full((outputs, 1), math.nan, dtype=dtype, device="cpu").expand(outputs, inputs)
        super().__init__(lambda: (rows.T if is_transposed else rows).as_subclass(_Rows))
        self.outputs, self.inputs, self.is_transposed = outputs, inputs, is_transposed
        self.address = rows.data_ptr()


def stand_in_for_stack(shape: Sequence[int], dtype: torch.dtype) -> Unread:
    """It takes the memory of one number, and is known by that number's address."""
    stack = torch.full((), math.nan, dtype=dtype, device="cpu").expand(shape)
    return Unread(lambda: stack)


class Place(NamedTuple):
    """The outputs of a checkpoint's layer that one module computes."""

    layer: str
    rows: range


def find_places(
    model: torch.nn.Module, stand_ins: Mapping[str, StandIn]
) -> tuple[dict[str, Place], set[str]]:
    """The place of each module that can be replaced, by its name, and the layers that must be dense.

    Those are the ones that transformers copied, as to reorder them or to keep them in float32, and the ones
    that anything holds but a plain linear layer, such as an embedding.
    """
    layers = {stand_in.address: layer for layer, stand_in in stand_ins.items()}
    places, dense = {}, set()
    covered: dict[str, set[range]] = {layer: set() for layer in stand_ins}
    for name, module in _children(model).items():
        for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if (layer := layers.get(tensor.untyped_storage().data_ptr())) is None:
                continue
            rows = _rows_of(module, stand_ins[layer]) if key == "weight" else None
            if rows is None:
                dense.add(layer)
            else:
                places[name] = Place(layer, rows)
                covered[layer].add(rows)
    dense |= {
        layer
        for layer, stand_in in stand_ins.items()
        if stand_in.was_read and sum(map(len, covered[layer])) != stand_in.outputs
    }
    return {name: place for name, place in places.items() if place.layer not in dense}, dense


def _children(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Each module once for each parent that holds it, where `named_modules` has it once in all."""
    return {"": model} | {
        f"{name}.{key}".lstrip("."): child
        for name, parent in model.named_modules()
        for key, child in parent._modules.items()
        if child is not None
    }


def _rows_of(module: torch.nn.Module, stand_in: StandIn) -> range | None:
    if not (is_plain_linear(module) or is_conv1d(module)):
        return None
    weight = module.weight.T if is_conv1d(module) else module.weight
    if weight.stride() != (1, 0) or weight.shape[1] != stand_in.inputs:
        return None
    return range(weight.storage_offset(), weight.storage_offset() + len(weight))


def is_plain_linear(module: torch.nn.Module) -> bool:
    """A subclass with a `forward` of its own may compute anything. Falcon's only spells the product out."""
    return type(module).forward is torch.nn.Linear.forward or type(module).__name__ == "FalconLinear"


def copies_of_stand_ins(model: torch.nn.Module) -> list[str]:
    """All of such a tensor is NaN, so its first element tells."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    return [
        name
        for name, tensor in tensors
        if tensor.is_floating_point() and tensor.numel() and tensor[(0,) * tensor.ndim].isnan()
    ]
