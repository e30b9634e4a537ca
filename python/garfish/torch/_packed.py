"""What the modules with packed weights share: how they move, and how they are saved and loaded."""

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import torch

from garfish._core import ExpertWeights, Weights
from garfish.torch._dispatch import BaseOperator
from garfish.torch._saving import take_over_saving
from garfish.torch._tensors import finished

_Weights = TypeVar("_Weights", Weights, ExpertWeights)
_Operator = TypeVar("_Operator", bound=BaseOperator[Any, Any])
_Module = TypeVar("_Module", bound="PackedModule[Any, Any]")


class PackedModule(torch.nn.Module, abc.ABC, Generic[_Weights, _Operator]):
    """A layer for inference, with packed weights in PyTorch's memory.

    `state_dict`, pickling and `deepcopy` unpack them, so what is saved does not depend on Garfish's version.
    """

    packed: torch.Tensor
    dtype: torch.dtype
    _operator: _Operator
    _tensor_names: tuple[str, ...]
    """The keys of `_to_tensors`."""

    def __init__(self, batch_invariant: bool) -> None:
        super().__init__()
        self._batch_invariant = batch_invariant
        self.register_buffer("packed", None, persistent=False)

    @abc.abstractmethod
    def weights(self) -> _Weights:
        """Unpacks the weights on the layer's device, without loss."""

    @abc.abstractmethod
    def _operator_for(self, weights: _Weights, dtype: torch.dtype) -> _Operator: ...

    @abc.abstractmethod
    def _fill(self, packed: torch.Tensor, operator: _Operator, weights: _Weights) -> tuple[str, ...]:
        """Packs the weights, waits for that, and returns the names of their tensors."""

    @abc.abstractmethod
    def _to_tensors(self) -> dict[str, torch.Tensor]: ...

    @abc.abstractmethod
    def _from_tensors(self, tensors: Mapping[str, torch.Tensor]) -> _Weights:
        """Raises a ValueError unless they have this layer's schemes and shapes."""

    def _converted(self, x: torch.Tensor) -> torch.Tensor:
        """For an x that is not of the layer's type."""
        if not torch.is_autocast_enabled(x.device.type):
            raise ValueError(f"x is {x.dtype} but must be {self.dtype}")
        return x.to(self.dtype)

    def _pack(self, weights: _Weights, dtype: torch.dtype, device: torch.device) -> None:
        operator = self._operator_for(weights, dtype)
        spec = operator.spec
        # Like a parameter, a layer is loaded in place, where CUDA graphs expect it.
        in_place = self.packed is not None and (spec, device) == (self._operator.spec, self.packed.device)
        packed = self.packed if in_place else torch.empty(spec.packed_size, dtype=torch.uint8, device=device)
        finished(packed)  # Other streams may be reading it.
        self._tensor_names = self._fill(packed, operator, weights)
        self.packed, self.dtype, self._operator = packed, dtype, operator
        take_over_saving(PackedModule)

    def _apply(self: _Module, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> _Module:
        dtype = fn(self.packed.new_empty(0, dtype=self.dtype)).dtype
        if dtype != self.dtype:
            self._pack(self.weights(), dtype, self.packed.device)
        super()._apply(fn, recurse)  # The packed bytes are the same on every device.
        if not self.packed.is_meta:
            self._operator.prepare(self.packed.device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._to_tensors().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        tensors = {
            key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)
        }
        unexpected_keys += [prefix + name for name in tensors if name not in self._tensor_names]
        if missing := [prefix + name for name in self._tensor_names if name not in tensors]:
            missing_keys += missing
            if tensors:  # PEFT does not load strictly, and would drop a bias or an adapter without a word.
                error_msgs.append(f"cannot load {prefix}{next(iter(tensors))} without {missing[0]}")
            return
        try:
            weights = self._from_tensors({name: tensors[name] for name in self._tensor_names})
            spec = self._operator_for(weights, self.dtype).spec
            if spec != self._operator.spec and not local_metadata.get("assign_to_params_buffers"):
                raise ValueError(
                    "its scales have another type, or its input order another length, so it needs new memory,"
                    " which a CUDA graph would not see; pass assign=True"
                )
            self._pack(weights, self.dtype, self.packed.device)
        except ValueError as error:
            error_msgs.append(f"cannot load {prefix}{_codes_among(self._tensor_names)}: {error}")

    def __getstate__(self) -> dict[str, Any]:
        unpacked = {"_buffers": self._buffers | {"packed": None}, "_operator": None}
        return {**super().__getstate__(), **unpacked, "tensors": self._to_tensors()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tensors = state.pop("tensors")
        super().__setstate__(state)
        self._pack(self._from_tensors(tensors), self.dtype, tensors[_codes_among(tensors)].device)


def _codes_among(names: Iterable[str]) -> str:
    return next(name for name in names if name.endswith("codes"))
