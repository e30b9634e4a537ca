"""The operators `torch.ops.garfish.linear(x, packed, description, ...)` and `add_norm_linear`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.dlpack import to_dlpack

from garfish import _core
from garfish._core import LayerSpec, Weights
from garfish.torch._dispatch import (
    BaseOperator,
    define,
    evenly_spaced,
    refuse_gradients,
    rows_of,
)
from garfish.torch._tensors import current_stream


class RmsNorm(NamedTuple):
    """x / sqrt(mean(x * x) + epsilon) * (weight + weight_offset), for each row."""

    weight: torch.Tensor
    epsilon: float = 1e-6
    weight_offset: float = 0.0


def _fields_of(norm: RmsNorm | None) -> tuple[torch.Tensor, float, float] | tuple[()]:
    # The core's class of the same name is easily taken for this one.
    if norm is not None and not isinstance(norm, tuple):
        kind = type(norm)
        raise TypeError(f"norm must be a garfish.torch.RmsNorm, not a {kind.__module__}.{kind.__name__}")
    return norm or ()


class Operator(BaseOperator[LayerSpec, _core.Linear]):
    """The product of one kind of layer, for engines that keep packed weights in tensors of their own.

    `batch_invariant` gives a row the same bits in any batch. With `settled`, a call may load weights
    while the kernel before it is still running. That kernel must then not be writing the packed tensor, which
    holds after `pack` and after `copy_`.
    """

    _spec_class, _layer_class = LayerSpec, _core.Linear
    _options = ("batch_invariant", "settled")

    def __init__(self, spec: LayerSpec, *, batch_invariant: bool = False, settled: bool = False) -> None:
        super().__init__(spec, batch_invariant, settled=settled)
        self.settled, self.is_gated = settled, spec.gate is not None

    def __call__(
        self,
        x: torch.Tensor,
        packed: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        residual: torch.Tensor | None = None,
        norm: RmsNorm | None = None,
        activation: str = "none",
        ungated: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """norm(x) @ W.T + bias, or its activation plus a residual, on the current stream.

        x may have any strides, and `out_dtype` may be torch.float32. Other options need the bias packed.
        """
        if bias is not None and (
            residual is not None or activation != "none" or (self.is_gated and not ungated)
        ):
            raise ValueError(
                "a call's bias cannot precede a gate, activation or residual; pack it with the weights"
            )
        addend = residual if bias is None else bias
        return linear(x, packed, self.description, addend, ungated, activation, out_dtype, *_fields_of(norm))

    def add_norm(
        self,
        x: torch.Tensor,
        input_residual: torch.Tensor,
        norm: RmsNorm,
        packed: torch.Tensor,
        *,
        activation: str = "none",
        ungated: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The call with `norm` for x + input_residual, and that sum."""
        return add_norm_linear(
            x, packed, self.description, None, ungated, activation, input_residual, *_fields_of(norm)
        )

    def pack(self, weights: Weights, packed: torch.Tensor) -> None:
        """Fills a tensor of uint8 or int32 that has `spec.packed_size` bytes, on the current stream.

        If the weights are on the same GPU this does not wait, and the stream still needs their memory.
        """
        if (given := LayerSpec.of(weights, self.spec.dtype)) != self.spec:
            raise ValueError(f"the weights are {given}, or differ in their parts, but must be {self.spec}")
        _core.pack(weights, self.spec.dtype, to_dlpack(packed), stream=current_stream(packed))
        # This kernel starts only once packing has ended, and keeps a settled call back.
        packed.new_zeros(1)
        self.prepare(packed.device)


def _new_result(spec: LayerSpec, x: torch.Tensor, ungated: bool, dtype: torch.dtype | None) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], spec.outputs if ungated else spec.y_columns), dtype=dtype)


def run(
    x: torch.Tensor,
    packed: torch.Tensor,
    description: str,
    residual: torch.Tensor | None = None,
    ungated: bool = False,
    activation: str = "none",
    out_dtype: torch.dtype | None = None,
    norm_weight: torch.Tensor | None = None,
    epsilon: float = 0.0,
    weight_offset: float = 0.0,
    *,
    call: Callable[..., object] = _core.Linear.__call__,
    **options: object,
) -> torch.Tensor:
    """Gives `call` the layer and its operands, in PyTorch's memory and on its current stream."""
    refuse_gradients(x, residual, norm_weight)
    plan = Operator._plan(description, packed.device)
    y = _new_result(plan.spec, x, ungated, out_dtype)
    if norm_weight is not None:
        options["norm"] = _core.RmsNorm(to_dlpack(norm_weight), epsilon, weight_offset=weight_offset)
    options |= plan.output_options(y, x.numel() // plan.spec.inputs, residual, out_dtype)
    call(
        plan.with_buffer(to_dlpack(packed)),
        to_dlpack(evenly_spaced(x)),
        activation=activation,
        ungated=ungated,
        **options,
    )
    return y


def fake(
    x: torch.Tensor,
    packed: torch.Tensor,
    description: str,
    residual: torch.Tensor | None = None,
    ungated: bool = False,
    activation: str = "none",
    out_dtype: torch.dtype | None = None,
    norm_weight: torch.Tensor | None = None,
    *_: object,
) -> torch.Tensor:
    """What `run` gives, without its values."""
    refuse_gradients(x, residual, norm_weight)
    spec = Operator.described_by(description).spec
    inputs = spec.inputs
    torch._check(x.shape[-1] == inputs, lambda: f"x has {x.shape[-1]} columns but must have {inputs}")
    return _new_result(spec, x, ungated, out_dtype)


def _with_input_sum(
    function: Callable[..., torch.Tensor],
) -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
    """`add_norm_linear` takes its input residual where `linear` takes the type of its result."""

    def add_norm(x: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:  # noqa: ANN401
        *start, input_residual, weight, epsilon, weight_offset = arguments
        refuse_gradients(input_residual)
        total = x.new_empty(x.shape)
        arrays = (
            {}
            if function is fake
            else {
                "input_residual": rows_of("input_residual", input_residual, x),
                "input_sum": to_dlpack(total),
            }
        )
        return function(x, *start, None, weight, epsilon, weight_offset, **arrays), total

    return add_norm


linear = define(
    "linear(Tensor x, Tensor packed, str description, Tensor? residual=None, bool ungated=False,"
    " str activation='none', ScalarType? out_dtype=None,"
    " Tensor? norm_weight=None, float epsilon=0.0, float weight_offset=0.0) -> Tensor",
    run,
    fake,
)
add_norm_linear = define(
    "add_norm_linear(Tensor x, Tensor packed, str description, Tensor? residual, bool ungated,"
    " str activation, Tensor input_residual, Tensor norm_weight, float epsilon, float weight_offset)"
    " -> (Tensor, Tensor)",
    _with_input_sum(run),
    _with_input_sum(fake),
)
