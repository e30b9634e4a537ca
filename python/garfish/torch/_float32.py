"""Runs a quantized model in float32, so that only its quantization sets it apart from the dense one.

A layer is dequantized for each call, so the model stays small. One whose scheme rounds its activations runs
as it is instead, on an input in bfloat16, which is far finer than that rounding.
"""

import torch

from garfish._core import Expert, ExpertWeights, Weights
from garfish.torch._experts import Experts
from garfish.torch._linear import Linear
from garfish.torch._tensors import copy_of, finished, values_of


def widen(model: torch.nn.Module, dense: torch.nn.Module) -> torch.nn.Module:
    """Changes a model that has no fused layers. `dense` is the same in float32, without quantization."""
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, Linear | Experts):
            model.set_submodule(
                name, _WideLinear(module) if isinstance(module, Linear) else _WideExperts(module)
            )
    # Constants that are computed and not stored, such as Gemma's scale of the embeddings, have been rounded.
    stored, own = dense.state_dict(), dict(model.float().named_buffers())
    for name, constant in dense.named_buffers():
        if name not in stored and name in own and own[name].shape == constant.shape:
            own[name].copy_(constant)
    return model


def _bias_of(weights: Weights) -> torch.Tensor | None:
    return None if weights.bias is None else copy_of(weights.bias).float()


class _WideLinear(torch.nn.Module):
    def __init__(self, layer: Linear) -> None:
        super().__init__()
        self.rounds = layer.scheme.input_rounding != "none"
        self.__dict__["layer"] = (
            layer.bfloat16() if self.rounds else layer
        )  # No child, which `float` would reach.
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.bias = _bias_of(layer.weights())

    @property
    def weight(self) -> torch.Tensor:
        return values_of(self.layer.weights())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.rounds:
            return self.layer(x.bfloat16(), out_dtype=torch.float32)
        return torch.nn.functional.linear(x, self.weight, self.bias)


class _WideExperts(torch.nn.Module):
    dtype = torch.float32

    def __init__(self, layer: Experts) -> None:
        super().__init__()
        self.rounds = {layer.up_scheme.input_rounding, layer.down_scheme.input_rounding} != {"none"}
        self.__dict__["layer"] = layer.bfloat16() if self.rounds else layer

    def forward(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        layer = self.layer if self.rounds else Experts(_dequantized(self.layer.weights()), torch.float32)
        y = layer(x.to(layer.dtype), ids, weights, out_dtype=torch.float32)
        return y if residual is None else y + residual


def _dequantized(experts: ExpertWeights) -> ExpertWeights:
    def dense(weights: Weights) -> Weights:
        bias = _bias_of(weights)
        addend = None if bias is None else finished(bias)
        return Weights("f32", finished(values_of(weights)), bias=addend, gate=weights.gate)

    def read(index: int) -> Expert:
        expert = experts.expert(index)
        return Expert(dense(expert.up), dense(expert.down))

    return ExpertWeights(experts.mixture, read)
