"""The operator `torch.ops.garfish.linear(x, packed, description)`.

All that it needs is in its arguments, so compiled code can be cached, and shared by layers of one shape.
"""

import weakref
from collections.abc import Callable
from typing import NoReturn

import torch
from torch.autograd import forward_ad
from torch.utils.dlpack import to_dlpack

from garfish import _core
from garfish.torch._tensors import finished

_NO_GRADIENTS = "Garfish layers are for inference and have no gradients; run the model under torch.no_grad()"

# A settled layer reads its buffer ahead of the stream, which is safe only for buffers that `settle` has seen
# finished. Each layer keeps its buffer alive, so no other tensor can have that address.
_settled: weakref.WeakValueDictionary[tuple[int, str], _core.Linear] = weakref.WeakValueDictionary()


def settle(packed: torch.Tensor, description: str) -> _core.Linear:
    """The layer that the operator uses for this buffer, for as long as the caller holds it."""
    layer = _core.attach(description, finished(packed), settled=True)
    _settled[packed.data_ptr(), description] = layer
    return layer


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
    # Every eager call pays for these lines, hence the capsules and the raw stream: `Tensor.__dlpack__` and
    # `torch.cuda.current_stream` take microseconds each.
    _refuse_gradients(x)
    layer = _settled.get((packed.data_ptr(), description))
    if layer is None:
        layer = _core.attach(description, to_dlpack(packed), settled=False)
    y = packed.new_empty((*x.shape[:-1], layer.outputs), dtype=x.dtype)
    workspace = packed.new_empty(layer.workspace_size(x.numel() // layer.inputs))
    stream = torch._C._cuda_getCurrentRawStream(y.get_device()) if y.is_cuda else 0
    call(layer, to_dlpack(x.contiguous()), out=to_dlpack(y), workspace=to_dlpack(workspace), stream=stream)
    return y


def _fake(x: torch.Tensor, packed: torch.Tensor, description: str, *_: object) -> torch.Tensor:
    _refuse_gradients(x)
    outputs, inputs = map(int, description.split()[1:3])
    torch._check(x.shape[-1] == inputs, lambda: f"x has {x.shape[-1]} columns but must have {inputs}")
    return x.new_empty((*x.shape[:-1], outputs))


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
