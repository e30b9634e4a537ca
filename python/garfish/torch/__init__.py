"""Garfish layers for PyTorch, and for models of transformers."""

from garfish.torch._conversion import quantize_, tune_
from garfish.torch._formulas import find_gate
from garfish.torch._linear import Linear
from garfish.torch._operator import Operator, RmsNorm
from garfish.torch._parallel import Communicator, RowParallelLinear
from garfish.torch._pretrained import from_pretrained

__all__ = [
    "Communicator",
    "Linear",
    "Operator",
    "RmsNorm",
    "RowParallelLinear",
    "find_gate",
    "from_pretrained",
    "quantize_",
    "tune_",
]
