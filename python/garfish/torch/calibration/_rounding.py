"""Rounds a layer so that its outputs change least, given the second moments of its inputs.

The inputs are rounded in turn, the most important first, and each makes up for the errors of those before it
as far as it is correlated with them. That is GPTQ, in the form that needs one Cholesky factor and no inverse.
"""

import math
from typing import NamedTuple

import torch
from torch.utils.dlpack import to_dlpack

from garfish._core import ModelWriter, Quantizer, Scheme, Weights
from garfish.torch._tensors import current_stream, values_of
from garfish.torch.calibration._moments import Moments

_LEAST_TOKENS = 128
# Other text has other correlations, so they are not taken at face value. Each input's variance is raised by a
# share of itself, and by a share of the mean for those that the samples left idle.
_OWN_DAMPING, _COMMON_DAMPING = 0.15, 0.01
# Undoing all of the earlier layers' error fits the samples best, and other text worse than undoing half.
_UNDONE_DRIFT = 0.5


class Magnitudes(NamedTuple):
    """What a layer's tensor-wide scales must cover. Layers that servers join have the same."""

    weights: float
    """0 where the layer shares with none."""
    inputs: float


class Target(NamedTuple):
    """A matrix to quantize."""

    name: str
    scheme: Scheme
    stored_dtype: torch.dtype
    matrix: torch.Tensor
    magnitudes: Magnitudes


def needs_input_scale(scheme: Scheme) -> bool:
    return scheme.input_rounding in ("fp8_static", "nvfp4")


def check_needs_no_text(name: str, scheme: Scheme) -> None:
    if needs_input_scale(scheme):
        raise ValueError(f"the text does not reach {name!r}, whose activations need a scale; skip it")


def quantize_(targets: list[Target], moments: Moments, writer: ModelWriter) -> None:
    """Writes layers that share their inputs, and gives their matrices the values that were written."""
    total = float(moments.products.trace())
    if not math.isfinite(total):
        raise ValueError(f"the inputs of {targets[0].name!r} are not finite, so it cannot be calibrated")
    note = ""
    if moments.tokens < _LEAST_TOKENS:
        note = f"not calibrated: it saw {moments.tokens} tokens, and needs {_LEAST_TOKENS}"
    elif total == 0:
        note = "not calibrated: its inputs were 0"
    rounding = None if note else _Rounding(moments)
    for target in targets:
        if not target.magnitudes.inputs:
            check_needs_no_text(target.name, target.scheme)
        weights = rounding.quantize(target) if rounding else _quantizer(target, target.matrix).weights
        values, before = values_of(weights), target.matrix.float()
        error = float((values - before).norm())
        writer.write(target.name, weights, note, relative_error=error and error / float(before.norm()))
        target.matrix.copy_(values)


class _Rounding:
    def __init__(self, moments: Moments) -> None:
        self._drift, squares = moments.drift, moments.products.diagonal()
        self._order = squares.argsort(descending=True, stable=True)
        self._backwards = self._order.flip(0)
        products = moments.products[self._backwards][:, self._backwards]
        # The fewer tokens there are for each input, the more of a correlation is chance.
        own_damping = _OWN_DAMPING + len(squares) / moments.tokens
        products.diagonal().mul_(1 + own_damping).add_(_COMMON_DAMPING * squares.mean())
        self._factor = torch.linalg.cholesky(products)
        pivots = self._factor.diagonal().flip(0)
        self._feedback = self._factor.flip(0, 1).div_(pivots)
        # An input's error counts by the part of its variance that the later inputs cannot stand in for.
        self._importance = (pivots / pivots.max()).square()[self._order.argsort()]

    def quantize(self, target: Target) -> Weights:
        matrix = self._corrected(target.matrix.float())
        quantizer = _quantizer(target, matrix, self._importance)
        values = matrix.T[
            self._order
        ].contiguous()  # A GPU's threads, one for each output, then read side by side.
        errors, inputs = torch.empty_like(values), self._order.int()
        for start in range(0, len(inputs), Quantizer.max_inputs):
            part = slice(start, start + Quantizer.max_inputs)
            torch.mm(self._feedback[:start, part].T, errors[:start], out=errors[part])
            operands = (inputs[part], values[part].T, self._feedback[part, part].contiguous(), errors[part].T)
            quantizer.round(*map(to_dlpack, operands), stream=current_stream(values))
        if values.is_cuda:
            torch.cuda.synchronize(values.device)
        return quantizer.weights

    def _corrected(self, matrix: torch.Tensor) -> torch.Tensor:
        """Moves the weights towards giving the dense model's outputs from the inputs that they will get."""
        if self._drift is None:
            return matrix
        change = torch.cholesky_solve((matrix @ self._drift)[:, self._backwards].T, self._factor).T
        return matrix.index_add(1, self._backwards, change, alpha=_UNDONE_DRIFT)


def _quantizer(target: Target, matrix: torch.Tensor, importance: torch.Tensor | None = None) -> Quantizer:
    limit = target.magnitudes.weights or torch.finfo(target.stored_dtype).max
    return Quantizer(
        to_dlpack(matrix.clamp(-limit, limit).to(target.stored_dtype).contiguous()),
        target.scheme,
        importance=None if importance is None else to_dlpack(importance),
        shared_magnitude=target.magnitudes.weights,
        input_magnitude=target.magnitudes.inputs,
        stream=current_stream(matrix),
    )
