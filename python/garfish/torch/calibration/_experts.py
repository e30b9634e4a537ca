"""Calibrates a module of experts, each by the tokens that are routed to it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from garfish._core import ExpertWeights, Gate, ModelWriter, Scheme, Weights
from garfish.torch._formulas import apply_gate
from garfish.torch._stored_experts import DOWN_NAMES, GATE_NAMES, UP_NAMES, module_of
from garfish.torch.calibration._moments import Moments
from garfish.torch.calibration._rounding import Magnitudes, Target, needs_input_scale, quantize_


class _Projection(NamedTuple):
    """In the files' type, since a block may have more experts than would fit in float32."""

    matrix: torch.Tensor
    bias: torch.Tensor | None

    @staticmethod
    def of(weights: Weights, device: torch.device) -> "_Projection":
        bias = (
            None
            if weights.bias is None
            else torch.from_dlpack(weights.bias).to(device, torch.float32, copy=True)
        )
        return _Projection(torch.from_dlpack(weights.codes).to(device, copy=True), bias)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self.matrix.float(), self.bias)


class DenseExperts(torch.nn.Module):
    """Computes what `garfish.torch.Experts` does, in float32."""

    def __init__(self, layer: str, stored: ExpertWeights, schemes: Mapping[str, Scheme]) -> None:
        super().__init__()
        self.mixture, self._stored, self._gate = stored.mixture, stored, stored.expert(0).up.gate
        self._list = module_of(layer)
        self.schemes = {name: scheme for name, scheme in schemes.items() if name.startswith(f"{self._list}.")}
        self._experts: list[tuple[_Projection, _Projection]] = []

    def load(self, device: torch.device) -> None:
        stored = map(self._stored.expert, range(self.mixture.experts))
        self._experts = [
            (_Projection.of(each.up, device), _Projection.of(each.down, device)) for each in stored
        ]

    def unload(self) -> None:
        self._experts = []

    def forward(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        *,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        y = torch.zeros_like(x) if residual is None else residual.clone()
        rows = y.view(-1, y.shape[-1])
        for (up, down), (tokens, inputs, shares) in zip(
            self._experts, self._routed(x, ids, weights), strict=True
        ):
            if len(tokens):
                rows.index_add_(0, tokens, down(self._activate(up(inputs))) * shares)
        return y

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def _routed(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """For each expert its tokens, their inputs, and the column that multiplies their outputs."""
        x, top_k = x.reshape(-1, x.shape[-1]), ids.shape[-1]
        ids, routes = ids.flatten().sort(stable=True)
        starts = torch.searchsorted(
            ids, torch.arange(self.mixture.experts + 1, device=ids.device, dtype=ids.dtype)
        )
        for own in routes.tensor_split(starts.tolist())[1:-1]:
            tokens, shares = own // top_k, weights.flatten()[own, None].float()
            if self.mixture.weights_on_input:
                yield tokens, x[tokens] * shares, torch.ones_like(shares)
            else:
                yield tokens, x[tokens], shares

    def _activate(self, outputs: torch.Tensor) -> torch.Tensor:
        if self._gate is None:
            return apply_gate(Gate(self.mixture.activation), outputs, outputs.new_ones(()))
        return apply_gate(self._gate, *outputs.chunk(2, -1))

    def quantize_(self, calls: Sequence[Sequence[torch.Tensor]], writer: ModelWriter) -> None:
        """`calls` are the arguments that the module got for each batch."""
        x, ids, weights = (torch.cat([call[place].flatten(0, -2) for call in calls]) for place in range(3))
        # An expert may later get any token, and vLLM keeps one scale for the inputs of all.
        largest_input = float(x.abs().max())
        largest_inner = 0.0
        if any(map(needs_input_scale, self.schemes.values())):
            routed = zip(self._experts, self._routed(x, ids, weights), strict=True)
            largest_inner = max(
                float(self._activate(up(rows)).abs().max()) for (up, _), (_, rows, _) in routed if len(rows)
            )

        for index, (_, inputs, shares) in enumerate(self._routed(x, ids, weights)):
            up, down = self._experts[index]
            # A token's error counts as much as its route does.
            moments = Moments(inputs.shape[1], x.device)
            moments.add(inputs * shares)
            dense_inner = self._activate(up(inputs))
            halves = {UP_NAMES: up.matrix}
            if self._gate:
                halves = dict(zip((GATE_NAMES, UP_NAMES), up.matrix.chunk(2), strict=True))
            self._quantize_matrices(index, halves, moments, largest_input, writer)

            moments = Moments(dense_inner.shape[1], x.device)
            moments.add(self._activate(up(inputs)) * shares, dense_inner * shares)
            self._quantize_matrices(index, {DOWN_NAMES: down.matrix}, moments, largest_inner, writer)

    def _quantize_matrices(
        self,
        index: int,
        matrices: Mapping[tuple[str, str], torch.Tensor],
        moments: Moments,
        largest_input: float,
        writer: ModelWriter,
    ) -> None:
        """They share their inputs, and each is given by the names that a file may have for it."""
        named = {
            name: matrix
            for spellings, matrix in matrices.items()
            for spelling in spellings
            if (name := f"{self._list}.{index}.{spelling}") in self.schemes
        }
        largest_weight = max(float(each.abs().max()) for each in named.values()) if len(named) > 1 else 0
        magnitudes = Magnitudes(largest_weight, largest_input)
        if targets := [
            Target(name, self.schemes[name], each.dtype, each, magnitudes) for name, each in named.items()
        ]:
            quantize_(targets, moments, writer)
