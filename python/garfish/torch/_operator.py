"""The operator `torch.ops.garfish.linear(x, packed, description)`.

All that it needs is in its arguments, so compiled code can be cached, and shared by layers of one shape.
"""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch
from torch.autograd import forward_ad
from torch.utils.dlpack import to_dlpack

from garfish import _core
from garfish._core import LayerSpec, Weights
from garfish.torch._tensors import current_stream

_NO_GRADIENTS = "Garfish layers are for inference and have no gradients; run the model under torch.no_grad()"


class _Plan(NamedTuple):
    """What calls of one description share. It holds no memory, so a packed tensor may move between calls."""

    layer: _core.Linear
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
        self.spec = spec
        self.description = f"{spec.to_text()};{batch_invariant:d};{settled:d}"

    def __call__(
        self, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """x @ W.T + bias, on the current stream. x may have any strides."""
        y = linear(x, packed, self.description)
        return y if bias is None else y.add_(bias)  # Out here, a compiler can fuse it with what follows.

    def pack(self, weights: Weights, packed: torch.Tensor) -> None:
        """Fills a tensor of uint8 or int32 that has `spec.packed_size` bytes, on the current stream.

        If the weights are on the same GPU this does not wait, and the stream still needs their memory.
        """
        if (given := LayerSpec.of(weights, self.spec.dtype)) != self.spec:
            raise ValueError(f"the weights are {given}, or differ in their parts, but must be {self.spec}")
        _core.pack(weights, self.spec.dtype, to_dlpack(packed), stream=current_stream(packed))
        packed.new_zeros(
            1
        )  # A kernel that starts only once packing has ended, and keeps a settled call back.
        self.prepare(packed.device)

    def prepare(self, device: torch.device) -> None:
        """Chooses tactics from the tuning cache as it is now, which the first call would otherwise do."""
        _prepare(self.description, device)

    def layer(self, packed: torch.Tensor) -> _core.Linear:
        """What a call with that tensor runs."""
        plan = _plan_for(self.description, packed.device)
        return plan.layer.with_buffer(to_dlpack(packed), settled=plan.settled)


def _prepare(description: str, device: torch.device) -> _Plan:
    text, batch_invariant, settled = description.split(";")
    layer = _core.Linear.of_spec(
        LayerSpec.from_text(text), str(device), batch_invariant=batch_invariant == "1"
    )
    plan = _plans[description, device] = _Plan(
        layer, settled == "1", torch.empty(0, dtype=torch.uint8, device=device)
    )
    return plan


def _plan_for(description: str, device: torch.device) -> _Plan:
    return _plans.get((description, device)) or _prepare(description, device)


def _refuse_gradients(x: torch.Tensor) -> None:
    if (x.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
        raise RuntimeError(_NO_GRADIENTS)


def run(
    x: torch.Tensor,
    packed: torch.Tensor,
    description: str,
    call: Callable[..., object] = _core.Linear.__call__,
) -> torch.Tensor:
    """Gives `call` the layer and its operands, in PyTorch's memory and on its current stream."""
    # Every eager call pays for these lines, hence the capsules: `Tensor.__dlpack__` takes microseconds.
    _refuse_gradients(x)
    plan = _plan_for(description, packed.device)
    layer = plan.layer.with_buffer(to_dlpack(packed), settled=plan.settled)
    if x.ndim > 2 and not x.is_contiguous():
        x = x.flatten(0, -2).view(x.shape)  # A copy only if the rows are not evenly spaced.
    y = packed.new_empty((*x.shape[:-1], layer.outputs), dtype=x.dtype)
    size = layer.workspace_size(x.numel() // layer.inputs)
    workspace = plan.no_workspace.new_empty(size) if size else plan.no_workspace
    call(layer, to_dlpack(x), out=to_dlpack(y), workspace=to_dlpack(workspace), stream=current_stream(y))
    return y


def _fake(x: torch.Tensor, packed: torch.Tensor, description: str, *_: object) -> torch.Tensor:
    _refuse_gradients(x)
    spec = LayerSpec.from_text(description.partition(";")[0])
    inputs = spec.inputs
    torch._check(x.shape[-1] == inputs, lambda: f"x has {x.shape[-1]} columns but must have {inputs}")
    return x.new_empty((*x.shape[:-1], spec.outputs))


# `torch.library.custom_op` would put several more layers of Python around each call.
_library = torch.library.Library("garfish", "DEF")


def define(schema: str, kernel: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Registers an operator whose first arguments, and whose result's shape, are those of `linear`."""
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"garfish::{name}", _fake, lib=_library)
    operator: Callable[..., torch.Tensor] = getattr(torch.ops.garfish, name).default
    return operator


linear = define("linear(Tensor x, Tensor packed, str description) -> Tensor", run)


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
