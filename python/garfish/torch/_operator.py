"""The operators `torch.ops.garfish.linear(x, packed, description, ...)` and `add_norm_linear`.

All that they need is in their arguments, so compiled code can be cached, and shared by layers of one shape.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils.dlpack import to_dlpack

from garfish import _core
from garfish._core import LayerSpec, Weights
from garfish._protocols import SupportsDLPack
from garfish.torch._tensors import current_stream, dtype_name

_Result = TypeVar("_Result")

_NO_GRADIENTS = "Garfish layers are for inference and have no gradients; run the model under torch.no_grad()"


class RmsNorm(NamedTuple):
    """x / sqrt(mean(x * x) + epsilon) * (weight + weight_offset), for each row."""

    weight: torch.Tensor
    epsilon: float = 1e-6
    weight_offset: float = 0.0


class _Plan(NamedTuple):
    """What calls of one description share. It holds no memory, so a packed tensor may move between calls."""

    layer: _core.Linear
    spec: LayerSpec
    settled: bool
    no_workspace: torch.Tensor


_plans: dict[tuple[str, torch.device], _Plan] = {}


class Operator:
    """The product of one kind of layer, for engines that keep packed weights in tensors of their own.

    `batch_invariant` gives a row the same bits in any batch. With `settled`, a call on Hopper loads weights
    while the kernel before it is still running. That kernel must then not be writing the packed tensor, which
    holds after `pack` and after `copy_`.
    """

    def __init__(self, spec: LayerSpec, *, batch_invariant: bool = False, settled: bool = False) -> None:
        self.spec, self.batch_invariant, self.settled = spec, batch_invariant, settled
        self.is_gated = spec.gate is not None
        self.description = f"{spec.to_text()};{batch_invariant:d};{settled:d}"

    @classmethod
    def described_by(cls, description: str, spec: LayerSpec | None = None) -> "Operator":
        """The operator whose `description` a node of a graph holds, or one like it with another `spec`."""
        text, batch_invariant, settled = description.split(";")
        spec = spec or LayerSpec.from_text(text)
        return cls(spec, batch_invariant=batch_invariant == "1", settled=settled == "1")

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
        return linear(x, packed, self.description, addend, ungated, activation, out_dtype, *(norm or ()))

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
        return add_norm_linear(x, packed, self.description, None, ungated, activation, input_residual, *norm)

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

    def prepare(self, device: torch.device) -> None:
        """Chooses tactics from the tuning cache as it is now, which the first call would otherwise do."""
        _prepare(self.description, device)

    def layer(self, packed: torch.Tensor) -> _core.Linear:
        """What a call with that tensor runs."""
        plan = _plan_for(self.description, packed.device)
        return plan.layer.with_buffer(to_dlpack(packed), settled=plan.settled)


def _prepare(description: str, device: torch.device) -> _Plan:
    operator = Operator.described_by(description)
    layer = _core.Linear.of_spec(operator.spec, str(device), batch_invariant=operator.batch_invariant)
    plan = _plans[description, device] = _Plan(
        layer, operator.spec, operator.settled, torch.empty(0, dtype=torch.uint8, device=device)
    )
    return plan


def _plan_for(description: str, device: torch.device) -> _Plan:
    return _plans.get((description, device)) or _prepare(description, device)


def _refuse_gradients(*tensors: torch.Tensor | None) -> None:
    wants_them = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
    if wants_them or forward_ad._current_level >= 0:
        raise RuntimeError(_NO_GRADIENTS)


def _evenly_spaced(x: torch.Tensor) -> torch.Tensor:
    """A copy only if its rows are not."""
    return x.flatten(0, -2).view(x.shape) if x.ndim > 2 and not x.is_contiguous() else x


def _rows_of(name: str, tensor: torch.Tensor, like: torch.Tensor) -> SupportsDLPack:
    """The library folds leading dimensions into rows, so it would not see that they differ."""
    if tensor.ndim > 1 and tensor.shape != like.shape:
        raise ValueError(f"{name} is {list(tensor.shape)} but must be {list(like.shape)}")
    capsule: SupportsDLPack = to_dlpack(
        _evenly_spaced(tensor) if tensor.stride(-1) == 1 else tensor.contiguous()
    )
    return capsule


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
    # Every eager call pays for these lines, hence the capsules: `Tensor.__dlpack__` takes microseconds.
    _refuse_gradients(x, residual, norm_weight)
    plan = _plan_for(description, packed.device)
    layer = plan.layer.with_buffer(to_dlpack(packed), settled=plan.settled)
    y = _new_result(plan.spec, x, ungated, out_dtype)
    if residual is not None:
        options["residual"] = _rows_of(
            "residual", residual.to(y.dtype) if residual.ndim == 1 else residual, y
        )
    if norm_weight is not None:
        options["norm"] = _core.RmsNorm(to_dlpack(norm_weight), epsilon, weight_offset=weight_offset)
    if out_dtype is not None:
        options["out_dtype"] = dtype_name(out_dtype)
    size = layer.workspace_size(x.numel() // layer.inputs)
    workspace = plan.no_workspace.new_empty(size) if size else plan.no_workspace
    call(
        layer,
        to_dlpack(_evenly_spaced(x)),
        out=to_dlpack(y),
        workspace=to_dlpack(workspace),
        stream=current_stream(y),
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
    _refuse_gradients(x, residual, norm_weight)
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
        _refuse_gradients(input_residual)
        total = x.new_empty(x.shape)
        arrays = (
            {}
            if function is fake
            else {
                "input_residual": _rows_of("input_residual", input_residual, x),
                "input_sum": to_dlpack(total),
            }
        )
        return function(x, *start, None, weight, epsilon, weight_offset, **arrays), total

    return add_norm


# `torch.library.custom_op` would put several more layers of Python around each call.
_library = torch.library.Library("garfish", "DEF")


def define(
    schema: str, kernel: Callable[..., _Result], fake_kernel: Callable[..., _Result]
) -> Callable[..., _Result]:
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"garfish::{name}", fake_kernel, lib=_library)
    operator: Callable[..., _Result] = getattr(torch.ops.garfish, name).default
    return operator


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


class WithoutBackward(torch.autograd.Function):
    """Ties y to x, so that a model runs outside `torch.no_grad()` and fails only if asked for gradients."""

    @staticmethod
    def forward(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return y.clone()  # Autograd would forbid changing y itself in place.

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> NoReturn:
        raise RuntimeError(_NO_GRADIENTS)
