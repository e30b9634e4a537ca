"""The module that takes the place of `torch.nn.Linear`."""

from collections.abc import Callable
from typing import Any

import torch

from garfish import _core
from garfish._core import Gate, LayerSpec, Scheme, Weights
from garfish.torch._operator import Operator, RmsNorm, WithoutBackward
from garfish.torch._saving import refuse_to_save
from garfish.torch._tensors import dtype_name, finished, from_tensors, tensor_names, to_tensors

DEFAULT_SCHEME = "w4a16"


def is_customized(module: torch.nn.Module) -> bool:
    """Whether hooks or a patched `forward` may make the module do more than its class says."""
    return "forward" in module.__dict__ or bool(module._forward_hooks or module._forward_pre_hooks)


def weights_of(dense: torch.nn.Linear, scheme: Scheme | str, method: str) -> Weights:
    if is_customized(dense):
        raise ValueError("the layer has hooks or a patched forward, which a quantized one would lack")
    scheme = _core.model_scheme(scheme, method) if isinstance(scheme, str) else scheme
    bias = None if dense.bias is None else finished(dense.bias)
    if scheme.is_dense:
        return Weights(scheme, finished(dense.weight), bias=bias)
    if scheme.input_rounding in ("fp8_static", "nvfp4"):
        raise ValueError(f"the activations of {scheme} need calibration; give garfish.quantize their scale")
    if dense.weight.dtype == torch.float32:
        raise ValueError(
            "the layer is torch.float32, but quantized layers take torch.bfloat16 or torch.float16"
        )
    return _core.quantize(finished(dense.weight), scheme, method=method, bias=bias)


class PendingNorm:
    """The norm of x, for a Garfish layer to compute. Any other use of its values raises."""

    def __init__(self, x: torch.Tensor, norm: RmsNorm) -> None:
        self.x, self.norm = x, norm
        self.shape, self.dtype, self.device = x.shape, x.dtype, x.device
        self.result: object = None
        """Where the parts of a fused layer keep the product that they share."""


class Linear(torch.nn.Module):
    """`torch.nn.Linear` for inference, with packed weights in PyTorch's memory.

    `state_dict`, pickling and `deepcopy` unpack them, so what is saved does not depend on Garfish's version.
    """

    weight = None
    """There is no dense matrix. Models that read its type, such as T5, first ask whether it is a tensor."""

    gate: Gate | None = None
    """That of the weights."""

    ungated = False
    """Whether a plain call leaves the gate out, for a model whose own code applies it."""

    packed: torch.Tensor
    _operator: Operator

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
        super().__init__()
        self.in_features = weights.inputs
        self.out_features = weights.outputs // (2 if weights.gate else 1)
        self.scheme, self.gate = weights.scheme, weights.gate
        self._batch_invariant = batch_invariant
        self.register_buffer("packed", None, persistent=False)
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
            if not torch.is_autocast_enabled(x.device.type):
                raise ValueError(f"x is {x.dtype} but must be {self.dtype}")
            x = x.to(self.dtype)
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

    def _pack(self, weights: Weights, dtype: torch.dtype, device: torch.device) -> None:
        spec = LayerSpec.of(weights, dtype_name(dtype))
        operator = Operator(spec, batch_invariant=self._batch_invariant, settled=True)
        # Like a parameter, a layer is loaded in place, where CUDA graphs expect it.
        in_place = self.packed is not None and (spec, device) == (self._operator.spec, self.packed.device)
        packed = self.packed if in_place else torch.empty(spec.packed_size, dtype=torch.uint8, device=device)
        finished(packed)  # Other streams may be reading it.
        operator.pack(weights, packed)
        finished(packed)  # The caller may now drop the weights, and call on any stream.
        self.packed, self.dtype, self._operator = packed, dtype, operator
        self._tensor_names = tensor_names(weights)
        refuse_to_save(Linear)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Linear":
        dtype = fn(self.packed.new_empty(0, dtype=self.dtype)).dtype
        if dtype != self.dtype:
            self._pack(self.weights(), dtype, self.packed.device)
        super()._apply(fn, recurse)  # The packed bytes are the same on every device.
        if not self.packed.is_meta:
            self._operator.prepare(self.packed.device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in to_tensors(self.weights()).items()})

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
            return
        try:
            weights = from_tensors(
                {name: tensors[name] for name in self._tensor_names}, self.scheme, self.in_features
            )
            if weights.outputs != (outputs := self._operator.spec.outputs):
                raise ValueError(f"codes has {weights.outputs} rows but must have {outputs}")
            weights = weights.with_gate(self.gate)
            spec = LayerSpec.of(weights, dtype_name(self.dtype))
            if spec != self._operator.spec and not local_metadata.get("assign_to_params_buffers"):
                raise ValueError(
                    "its scales have another type, or its input order another length, so it needs new memory,"
                    " which a CUDA graph would not see; pass assign=True"
                )
            self._pack(weights, self.dtype, self.packed.device)
        except ValueError as error:
            error_msgs.append(f"cannot load {prefix}codes: {error}")

    def __getstate__(self) -> dict[str, Any]:
        unpacked = {"_buffers": self._buffers | {"packed": None}, "_operator": None}
        return {**super().__getstate__(), **unpacked, "tensors": to_tensors(self.weights())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tensors = state.pop("tensors")
        super().__setstate__(state)
        weights = from_tensors(tensors, self.scheme, self.in_features).with_gate(self.gate)
        self._pack(weights, self.dtype, tensors["codes"].device)
