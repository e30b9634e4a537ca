"""The module that takes the place of a model's experts."""

import functools
from collections.abc import Mapping

import torch

from garfish._core import Expert, ExpertsSpec, ExpertWeights, Weights
from garfish.torch._dispatch import WithoutBackward
from garfish.torch._experts_operator import ExpertsOperator
from garfish.torch._packed import PackedModule
from garfish.torch._tensors import dtype_name, finished, from_tensors, tensor_names, to_tensors

_PROJECTIONS = ("up", "down")


class Experts(PackedModule[ExpertWeights, ExpertsOperator]):
    """A mixture of experts for inference, without its router, with packed weights in PyTorch's memory.

    `state_dict`, pickling and `deepcopy` unpack them, so what is saved does not depend on Garfish's version.
    Its tensors are those of a `Linear` after "up." and "down.", each with a first dimension for the experts.
    """

    def __init__(
        self,
        weights: ExpertWeights,
        dtype: torch.dtype,
        device: torch.device | str | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        """Packs the experts one at a time on `device`, or on that of the first, for inputs of `dtype`.

        `batch_invariant` gives a row the same bits in any batch.
        """
        super().__init__(batch_invariant)
        # The first expert is asked for three times in a row, and may be quantized whenever it is.
        weights = ExpertWeights(weights.mixture, functools.lru_cache(1)(weights.expert))
        self._pack(weights, dtype, torch.device(weights.expert(0).up.device if device is None else device))
        spec = self._operator.spec
        self.mixture, self.gate = spec.mixture, spec.up.gate
        self.hidden_size, self.intermediate_size = spec.hidden_size, spec.intermediate_size
        self.up_scheme, self.down_scheme = spec.up.scheme, spec.down.scheme

    def forward(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        *,
        residual: torch.Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """For each row of x, the weighted sum of its experts. The arguments are as in `ExpertsOperator`."""
        if x.dtype != self.dtype:
            x = self._converted(x)
        if not torch.is_grad_enabled():
            return self._operator(x, ids, weights, self.packed, residual=residual, out_dtype=out_dtype)
        with torch.no_grad():
            y = self._operator(x, ids, weights, self.packed, residual=residual, out_dtype=out_dtype)
        for source in (x, weights, residual):
            if source is not None and source.requires_grad:
                y = WithoutBackward.apply(source, y)
        return y

    def weights(self) -> ExpertWeights:
        """Unpacks each expert when it is read, from the layer's memory as it is then, without loss."""
        packed, layer = self.packed, self._operator.layer(self.packed)

        def read(index: int) -> Expert:
            finished(packed)
            return layer.expert(index)

        return ExpertWeights(self.mixture, read)

    def _parameter_count(self) -> int:
        """That of the dense module."""
        up, down = self._operator.spec.up, self._operator.spec.down
        return self.mixture.experts * sum(
            spec.outputs * (spec.inputs + (f"{side}.bias" in self._tensor_names))
            for side, spec in zip(_PROJECTIONS, (up, down), strict=True)
        )

    def extra_repr(self) -> str:
        schemes = self.up_scheme if self.up_scheme == self.down_scheme else (self.up_scheme, self.down_scheme)
        sizes = f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}"
        return f"{self.mixture}, {sizes}, {schemes}, {self.dtype}" + (f", {self.gate}" if self.gate else "")

    def _operator_for(self, weights: ExpertWeights, dtype: torch.dtype) -> ExpertsOperator:
        spec = ExpertsSpec.of(weights, dtype_name(dtype))
        return ExpertsOperator(spec, batch_invariant=self._batch_invariant)

    def _fill(
        self, packed: torch.Tensor, operator: ExpertsOperator, weights: ExpertWeights
    ) -> tuple[str, ...]:
        for index in range(weights.mixture.experts):
            expert = weights.expert(index)
            operator.pack(expert, index, packed)
            finished(packed)  # The expert may now be dropped.
        return tuple(
            f"{side}.{name}" for side in _PROJECTIONS for name in tensor_names(getattr(expert, side))
        )

    def _to_tensors(self) -> dict[str, torch.Tensor]:
        weights, stacks = self.weights(), {}
        for index in range(self.mixture.experts):
            expert = weights.expert(index)
            for side in _PROJECTIONS:
                for name, tensor in to_tensors(getattr(expert, side)).items():
                    if index == 0:
                        stacks[f"{side}.{name}"] = tensor.new_empty(self.mixture.experts, *tensor.shape)
                    stacks[f"{side}.{name}"][index] = tensor
        return stacks

    def _from_tensors(self, tensors: Mapping[str, torch.Tensor]) -> ExpertWeights:
        """Checks every expert now, so that a bad one is found before any is overwritten."""
        count, hidden, intermediate = self.mixture.experts, self.hidden_size, self.intermediate_size
        for name, stack in tensors.items():
            if stack.shape[:1] != (count,):
                raise ValueError(f"{name} is {list(stack.shape)} but must hold {count} experts")

        def parts(side: str, index: int) -> dict[str, torch.Tensor]:
            named = ((name.partition("."), stack) for name, stack in tensors.items())
            return {name: stack[index] for (start, _, name), stack in named if start == side}

        def up(index: int) -> Weights:
            outputs = intermediate * (2 if self.gate else 1)
            return from_tensors(parts("up", index), self.up_scheme, outputs, hidden).with_gate(self.gate)

        def down(index: int) -> Weights:
            return from_tensors(parts("down", index), self.down_scheme, hidden, intermediate)

        return ExpertWeights(self.mixture, [Expert(up(index), down(index)) for index in range(count)])
