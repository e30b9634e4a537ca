"""A dense model on disk, as the checkpoint that `garfish quantize` would make of it."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch

from garfish import _core
from garfish._core import Checkpoint, Expert, ExpertWeights, Weights
from garfish.torch._linear import refuse_without_calibration
from garfish.torch._stored_experts import DOWN_NAMES, GATE_NAMES, UP_NAMES, module_of, tensor_prefixes
from garfish.torch._tensors import with_bias

if TYPE_CHECKING:
    from garfish.torch._quantizer import GarfishConfig


class PlannedCheckpoint(Checkpoint):
    """It quantizes each layer or expert when that is read."""

    def __init__(self, folder: Path, settings: "GarfishConfig", device: torch.device) -> None:
        include, skip = (
            [each] if isinstance(each, str) else each for each in (settings.include, settings.skip)
        )
        options = _core.QuantizeModelOptions(
            settings.scheme or "", method=settings.method, include=include, skip=skip, device=str(device)
        )
        self._plan = _core.ModelPlan(folder, options)
        super().__init__(folder)
        self._stored = set(self.tensor_names)
        self._planned = {layer.name: layer for layer in self._plan.layers if layer.scheme is not None}
        for scheme in {layer.scheme for layer in self._planned.values() if layer.scheme is not None}:
            refuse_without_calibration(scheme)
        experts = (*tensor_prefixes(self), *(f"{module_of(layer)}." for layer in self.expert_layers))
        self.shapes = {
            name: [layer.outputs, layer.inputs]
            for name, layer in self._planned.items()
            if not name.startswith(experts)
        }

    @property
    def layers(self) -> list[str]:
        return list(self.shapes)

    def weights(self, layer: str) -> Weights:
        bias = self.tensor(name) if (name := f"{layer}.bias") in self._stored else None
        return with_bias(self._plan.quantize(layer), bias)

    def experts(self, layer: str) -> ExpertWeights:
        stored = super().experts(layer)

        def quantized(index: int, spellings: tuple[str, str], dense: Weights) -> Weights:
            for name in (f"{module_of(layer)}.{index}.{spelling}" for spelling in spellings):
                if name in self._planned:
                    return with_bias(self._plan.quantize(name), dense.bias)
            return dense

        def read(index: int) -> Expert:
            expert = stored.expert(index)
            first, down = expert.up, quantized(index, DOWN_NAMES, expert.down)
            if first.gate is None:
                return Expert(quantized(index, UP_NAMES, first), down)
            gate, up = (first.with_gate(None).shard("outputs", half, 2) for half in range(2))
            return Expert(
                _core.gated(quantized(index, GATE_NAMES, gate), quantized(index, UP_NAMES, up), first.gate),
                down,
            )

        return ExpertWeights(stored.mixture, read)
