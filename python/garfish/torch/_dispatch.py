"""What Garfish's operators in `torch.ops.garfish` share.

All that one needs is in its arguments, so compiled code can be cached, and shared by layers of one shape.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NoReturn, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils.dlpack import to_dlpack

from garfish import _core
from garfish._core import ExpertsSpec, LayerSpec
from garfish._protocols import SupportsDLPack
from garfish.torch._tensors import current_stream, dtype_name

_Result = TypeVar("_Result")
_Spec = TypeVar("_Spec", LayerSpec, ExpertsSpec)
_Layer = TypeVar("_Layer", _core.Linear, _core.Experts)
_Operator = TypeVar("_Operator", bound="BaseOperator[Any, Any]")

_NO_GRADIENTS = "Garfish layers are for inference and have no gradients; run the model under torch.no_grad()"


@dataclass(frozen=True)
class Plan(Generic[_Spec, _Layer]):
    """What calls of one description share. It holds no memory, so a packed tensor may move between calls."""

    spec: _Spec
    layer: _Layer
    with_buffer: Callable[[SupportsDLPack], _Layer]
    no_workspace: torch.Tensor

    def output_options(
        self, y: torch.Tensor, rows: int, residual: torch.Tensor | None, out_dtype: torch.dtype | None
    ) -> dict[str, Any]:
        """The arguments that have a call write y, in PyTorch's memory and on its current stream."""
        # Every eager call pays for these lines, hence the capsules: `Tensor.__dlpack__` takes microseconds.
        size = self.layer.workspace_size(rows)
        workspace = self.no_workspace.new_empty(size) if size else self.no_workspace
        options = {"out": to_dlpack(y), "workspace": to_dlpack(workspace), "stream": current_stream(y)}
        if residual is not None:
            options["residual"] = rows_of(
                "residual", residual.to(y.dtype) if residual.ndim == 1 else residual, y
            )
        if out_dtype is not None:
            options["out_dtype"] = dtype_name(out_dtype)
        return options


_plans: dict[tuple[str, torch.device], Plan[Any, Any]] = {}


class BaseOperator(Generic[_Spec, _Layer]):
    """One kind of layer without its weights, and the text that stands for it in a graph."""

    _spec_class: ClassVar[Any]
    _layer_class: ClassVar[Any]
    _options: ClassVar[tuple[str, ...]]
    """The constructor's flags, in the order of the description."""

    def __init__(self, spec: _Spec, batch_invariant: bool, **buffer_options: bool) -> None:
        self.spec: _Spec = spec
        self.batch_invariant: bool = batch_invariant
        self._buffer_options: dict[str, bool] = buffer_options
        flags = "".join(f";{flag:d}" for flag in (batch_invariant, *buffer_options.values()))
        self.description: str = spec.to_text() + flags

    @classmethod
    def described_by(cls: type[_Operator], description: str, spec: _Spec | None = None) -> _Operator:
        """The operator whose `description` a node of a graph holds, or one like it with another `spec`."""
        text, *flags = description.split(";")
        described = spec or cls._spec_class.from_text(text)
        return cls(described, **{name: flag == "1" for name, flag in zip(cls._options, flags, strict=True)})

    def prepare(self, device: torch.device) -> None:
        """Chooses tactics from the tuning cache as it is now, which the first call would otherwise do."""
        layer = self._layer_class.of_spec(self.spec, str(device), batch_invariant=self.batch_invariant)
        with_buffer = functools.partial(layer.with_buffer, **self._buffer_options)
        no_workspace = torch.empty(0, dtype=torch.uint8, device=device)
        _plans[self.description, device] = Plan(self.spec, layer, with_buffer, no_workspace)

    def layer(self, packed: torch.Tensor) -> _Layer:
        """What a call with that tensor runs."""
        return self._plan(self.description, packed.device).with_buffer(to_dlpack(packed))

    @classmethod
    def _plan(cls, description: str, device: torch.device) -> Plan[_Spec, _Layer]:
        if (plan := _plans.get((description, device))) is not None:
            return plan
        operator = cls.described_by(description)
        operator.prepare(device)
        return _plans[operator.description, device]


def evenly_spaced(x: torch.Tensor) -> torch.Tensor:
    """A copy only if its rows are not."""
    return x.flatten(0, -2).view(x.shape) if x.ndim > 2 and not x.is_contiguous() else x


def rows_of(name: str, tensor: torch.Tensor, like: torch.Tensor) -> SupportsDLPack:
    """The library folds leading dimensions into rows, so it would not see that they differ."""
    if tensor.ndim > 1 and tensor.shape != like.shape:
        raise ValueError(f"{name} is {list(tensor.shape)} but must be {list(like.shape)}")
    capsule: SupportsDLPack = to_dlpack(
        evenly_spaced(tensor) if tensor.stride(-1) == 1 else tensor.contiguous()
    )
    return capsule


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


def refuse_gradients(*tensors: torch.Tensor | None) -> None:
    wants_them = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
    if wants_them or forward_ad._current_level >= 0:
        raise RuntimeError(_NO_GRADIENTS)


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
