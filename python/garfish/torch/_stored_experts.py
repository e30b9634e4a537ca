"""Brings a checkpoint's experts into a model of transformers, by way of stand-ins."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from garfish._core import Checkpoint, Expert, ExpertsSpec, ExpertWeights, Weights
from garfish.torch._conversion import naming
from garfish.torch._experts import Experts
from garfish.torch._report import refuse, would_change_the_result
from garfish.torch._stacks import Layout, dense_experts, experts_form, layout_of
from garfish.torch._stand_ins import stand_in_for_stack
from garfish.torch._tensors import copy_of, dtype_name, finished

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Mixtral's files have the second names.
GATE_NAMES, UP_NAMES, DOWN_NAMES = ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")
# Granite's own files have the stacks under these names, beside the router, and no module named "experts".
_GRANITE_STACKS = ("input_linear", "output_linear")


def _has_own_module(layer: str) -> bool:
    return layer.rpartition(".")[2] == "experts"


def module_of(layer: str) -> str:
    """The name that a checkpoint's experts have as a module."""
    return layer if _has_own_module(layer) else f"{layer}.experts"


def tensor_prefixes(checkpoint: Checkpoint) -> tuple[str, ...]:
    """How the names of the experts' tensors begin."""
    return tuple(
        prefix
        for layer in checkpoint.expert_layers
        for prefix in (
            [f"{layer}."] if _has_own_module(layer) else [f"{layer}.{each}." for each in _GRANITE_STACKS]
        )
    )


class StoredExperts:
    """One module of experts, for a model of this type and layout."""

    def __init__(self, checkpoint: Checkpoint, layer: str, dtype: torch.dtype, layout: Layout) -> None:
        self.dtype, self.weights = dtype, _adapted(checkpoint.experts(layer), dtype, layout)
        with naming([layer]):
            self.spec = spec = ExpertsSpec.of(self.weights, dtype_name(dtype))
        module = module_of(layer)
        shapes = layout.shapes(spec.mixture.experts, spec.hidden_size, spec.intermediate_size)
        self.stand_ins = {
            f"{module}.{name}": stand_in_for_stack(shape, dtype) for name, shape in shapes.items()
        }

    def pack(self, model: torch.nn.Module, name: str, device: torch.device, batch_invariant: bool) -> Experts:
        self.check_formula(model, name)
        return Experts(self.weights, self.dtype, device, batch_invariant=batch_invariant)

    def check_formula(self, model: torch.nn.Module, name: str) -> None:
        """The checkpoint's formula comes from the model's type, so the code at `name` must confirm it."""
        mixture, gate, form = self.spec.mixture, self.spec.up.gate, experts_form(model, name)
        if form is None:
            raise NotImplementedError(
                "the model's code does not compute these experts by a formula of Garfish's"
            )
        if (form.mixture, form.gate) != (mixture, gate):
            raise ValueError(
                f"the model's code has {form.mixture} with the gate {form.gate},"
                f" but the checkpoint has {mixture} with {gate}"
            )


def stored_experts(
    checkpoint: Checkpoint, skeleton: "PreTrainedModel", dtype: torch.dtype
) -> dict[str, StoredExperts]:
    """Stand-ins of another layout than the model's would have transformers allocate the stacks."""
    layouts = [layout for module in dense_experts(skeleton).values() if (layout := layout_of(module))]
    if layouts:
        return {each: StoredExperts(checkpoint, each, dtype, layouts[0]) for each in checkpoint.expert_layers}
    needed = [
        each for each in checkpoint.expert_layers if would_change_the_result(f"{each}.weight", skeleton)
    ]
    refuse(needed, f"{type(skeleton).__name__} has no stacks for the checkpoint's experts")
    return {}


def find_experts(model: torch.nn.Module, experts: Mapping[str, StoredExperts]) -> dict[str, str]:
    """The model's name for each module of experts that it uses, by its name in the checkpoint."""
    holders = {
        frozenset(parameter.data_ptr() for parameter in module.parameters()): name
        for name, module in dense_experts(model).items()
    }
    places, lost = {}, []
    for layer, stored in experts.items():
        if name := holders.get(frozenset(each.read().data_ptr() for each in stored.stand_ins.values())):
            places[layer] = name
        elif any(each.was_read for each in stored.stand_ins.values()):
            lost.append(layer)
    refuse(lost, f"{type(model).__name__} has no stacks of {model.dtype} for experts")
    return places


def _adapted(stored: ExpertWeights, dtype: torch.dtype, layout: Layout) -> ExpertWeights:
    """Dense experts get the model's type, as other dense tensors do. Biases must be as the model has them."""

    def adapt(weights: Weights) -> Weights:
        if layout.has_bias and weights.bias is None:
            raise ValueError("the checkpoint lacks the biases that the model's experts need")
        # AutoGPTQ gave a bias of zeros to layers that have none.
        if not layout.has_bias and weights.bias is not None and copy_of(weights.bias).any():
            raise ValueError("the checkpoint has biases that the model's experts do not use")
        if not weights.scheme.is_dense or weights.scheme.name == dtype_name(dtype):
            return weights
        bias = None if weights.bias is None else finished(copy_of(weights.bias).to(dtype))
        return Weights(
            dtype_name(dtype), finished(copy_of(weights.codes).to(dtype)), bias=bias, gate=weights.gate
        )

    def read(index: int) -> Expert:
        expert = stored.expert(index)
        return Expert(adapt(expert.up), adapt(expert.down))

    return ExpertWeights(stored.mixture, read)
