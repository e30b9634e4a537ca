"""Gives transformers a model's tensors without reading them, and finds out which parameter each became."""

from typing import NamedTuple

import torch
from safetensors import safe_open

from garfish._core import Checkpoint
from garfish.torch._stored_experts import tensor_prefixes


class Stored(NamedTuple):
    """A tensor in the model's files, mapped read-only."""

    name: str
    tensor: torch.Tensor

    @staticmethod
    def of(name: str, checkpoint: Checkpoint) -> "Stored":
        return Stored(name, torch.from_dlpack(checkpoint.tensor(name)))

    def has_values_of(self, parameter: torch.Tensor) -> bool:
        return bool(torch.equal(self.tensor.to(parameter.dtype), parameter))


def mapped_tensors(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """All but the experts. Some models write to their weights, and then get a copy of those pages."""
    experts = tensor_prefixes(checkpoint)
    tensors: dict[str, torch.Tensor] = {}
    # Laguna stores its router's bias among the experts.
    names = {
        name
        for name in checkpoint.tensor_names
        if not name.startswith(experts) or name.endswith("e_score_correction_bias")
    }
    for path in (each for each in checkpoint.files if each.name.endswith(".safetensors")):
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in names.intersection(file.keys())}
    return tensors


def find_stored(
    model: torch.nn.Module, tensors: dict[str, torch.Tensor], checkpoint: Checkpoint
) -> dict[torch.Tensor, Stored]:
    """The tensor that each parameter is, unless transformers has split, joined or reordered it."""
    names = {(tensor.data_ptr(), tensor.shape, tensor.stride()): name for name, tensor in tensors.items()}
    found = {}
    for own_name, parameter in model.named_parameters():
        if not parameter.is_floating_point():
            continue
        if name := names.get((parameter.data_ptr(), parameter.shape, parameter.stride())):
            found[parameter] = Stored.of(name, checkpoint)
        elif own_name in tensors and (stored := Stored.of(own_name, checkpoint)).has_values_of(parameter):
            found[parameter] = stored  # It has only been given another type.
    return found
