"""The module that takes the place of `torch.nn.Linear`."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from garfish import _core
from garfish._core import Gate, LayerSpec, Scheme, Weights
from garfish.torch._dense_view import LikeLinear
from garfish.torch._dispatch import WithoutBackward
from garfish.torch._operator import Operator, RmsNorm
from garfish.torch._packed import PackedModule
from garfish.torch._tensors import (
    copy_of,
    dtype_name,
    finished,
    from_tensors,
    tensor_names,
    to_tensors,
    values_of,
)

DEFAULT_SCHEME = "w4a16"


def is_customized(module: torch.nn.Module) -> bool:
    """Whether hooks or a patched `forward` may make the module do more than its class says."""
    return "forward" in module.__dict__ or bool(module._forward_hooks or module._forward_pre_hooks)


def is_conv1d(module: torch.nn.Module) -> bool:
    """Whether it is the linear layer of GPT-2, which holds its weights as [K,N]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def weights_of(dense: torch.nn.Linear, scheme: Scheme | str, method: str) -> Weights:
    if is_customized(dense):
        raise ValueError("the layer has hooks or a patched forward, which a quantized one would lack")
    weight = dense.weight.detach().T.contiguous() if is_conv1d(dense) else dense.weight
    return quantized(weight, dense.bias, scheme, method)


def refuse_without_calibration(scheme: Scheme) -> None:
    if scheme.input_rounding in ("fp8_static", "nvfp4"):
        raise ValueError(f"the activations of {scheme} need calibration; give garfish.quantize their scale")


def quantized(weight: torch.Tensor, bias: torch.Tensor | None, scheme: Scheme | str, method: str) -> Weights:
    scheme = _core.model_scheme(scheme, method) if isinstance(scheme, str) else scheme
    addend = None if bias is None else finished(bias)
    if scheme.is_dense:
        return Weights(scheme, finished(weight), bias=addend)
    refuse_without_calibration(scheme)
    if weight.dtype == torch.float32:
        raise ValueError(
            "the layer is torch.float32, but quantized layers take torch.bfloat16 or torch.float16"
        )
    return _core.quantize(finished(weight), scheme, method=method, bias=addend)


class PendingNorm:
    """The norm of x, for a Garfish layer to compute. Any other use of its values raises."""

    def __init__(self, x: torch.Tensor, norm: RmsNorm) -> None:
        self.x, self.norm = x, norm
        self.shape, self.dtype, self.device = x.shape, x.dtype, x.device
        self.result: object = None
        """Where the parts of a fused layer keep the product that they share."""


class Linear(PackedModule[Weights, Operator], LikeLinear):
    """`torch.nn.Linear` for inference, with packed weights in PyTorch's memory.

    `state_dict`, pickling and `deepcopy` unpack them, so what is saved does not depend on Garfish's version.
    """

    gate: Gate | None = None
    """That of the weights."""

    ungated = False
    """Whether a plain call leaves the gate out, for a model whose own code applies it."""

    is_shared = False
    """Whether it holds several projections, which other modules stand for."""

    def __init__(
        self,
        weights: Weights,
        dtype: torch.dtype,
        device: torch.device | str | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        """Packs `weights` on `device`, or on their own, for inputs of `dtype`.

        `batch_invariant` gives a row the same bits in any batch.
        """
        super().__init__(batch_invariant)
        self.in_features = weights.inputs
        self.out_features = weights.outputs // (2 if weights.gate else 1)
        self.scheme, self.gate = weights.scheme, weights.gate
        self._pack(weights, dtype, torch.device(weights.device if device is None else device))

    @classmethod
    def from_linear(
        cls,
        dense: torch.nn.Linear,
        scheme: Scheme | str = DEFAULT_SCHEME,
        *,
        method: str = "search",
        batch_invariant: bool = False,
    ) -> "Linear":
        """Quantizes a copy of `dense`, with its type and on its device.

        A scheme's name means what it does to `garfish quantize`, so "w4a16" has zero points.
        """
        return cls(weights_of(dense, scheme, method), dense.weight.dtype, batch_invariant=batch_invariant)

    def forward(self, x: torch.Tensor | PendingNorm, **options: Any) -> torch.Tensor:  # noqa: ANN401
        """It takes `Operator`'s options: `norm`, `activation`, `residual`, `ungated` and `out_dtype`."""
        if self.ungated:
            options = {"ungated": True, **options}
        if isinstance(x, PendingNorm):
            return self._multiply(x.x, norm=x.norm, **options)
        if x.dtype != self.dtype:
            x = self._converted(x)
        if x.requires_grad and torch.is_grad_enabled():
            return WithoutBackward.apply(x, self._multiply(x.detach(), **options))
        return self._multiply(x, **options)

    def add_norm(
        self,
        x: torch.Tensor,
        input_residual: torch.Tensor,
        norm: RmsNorm,
        **options: Any,  # noqa: ANN401
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The result for the norm of x + input_residual, and that sum. Options: `activation`, `ungated`."""
        return self._operator.add_norm(
            x, input_residual, norm, self.packed, **{"ungated": self.ungated, **options}
        )

    def _leave_gate_out(self) -> None:
        """From now on it gives both halves, as a dense layer would, unless a call says `ungated=False`."""
        self.ungated, self.out_features = True, self._operator.spec.outputs

    def weights(self) -> Weights:
        """Unpacks the weights on the layer's device, without loss."""
        finished(self.packed)
        return self._operator.layer(self.packed).weights()

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, {self.scheme}, {self.dtype}"
            + (f", {self.gate}" if self.gate else "")
        )

    def _multiply(self, x: torch.Tensor, **options: Any) -> torch.Tensor:  # noqa: ANN401
        return self._operator(x, self.packed, **options)

    def _operator_for(self, weights: Weights, dtype: torch.dtype) -> Operator:
        spec = LayerSpec.of(weights, dtype_name(dtype))
        return Operator(spec, batch_invariant=self._batch_invariant, settled=True)

    def _fill(self, packed: torch.Tensor, operator: Operator, weights: Weights) -> tuple[str, ...]:
        operator.pack(weights, packed)
        finished(packed)  # The caller may now drop the weights, and call on any stream.
        return tensor_names(weights)

    def _to_tensors(self) -> dict[str, torch.Tensor]:
        return to_tensors(self.weights())

    def _from_tensors(self, tensors: Mapping[str, torch.Tensor]) -> Weights:
        return from_tensors(tensors, self.scheme, self._outputs(), self.in_features).with_gate(self.gate)

    def _outputs(self) -> int:
        """The weights' rows, of which a gate makes half as many features."""
        return self.out_features * (1 if self.gate is None or self.ungated else 2)

    def _placeholder(self) -> torch.Tensor:
        return self.packed.new_full((), math.nan, dtype=self.dtype).expand(self._outputs(), self.in_features)

    def _has_bias(self) -> bool:
        return "bias" in self._tensor_names

    def _values(self, name: str) -> torch.Tensor:
        weights = self.weights()
        values = copy_of(weights.bias) if name == "bias" and weights.bias is not None else values_of(weights)
        return values.to(self.dtype)

    def _drop_packed_weights(self) -> None:
        if type(self) is not Linear or self.is_shared or self._outputs() != self.out_features:
            raise RuntimeError(
                "the weights of a gated, fused or row-parallel layer cannot be changed in place"
            )
        del self.packed, self._operator
