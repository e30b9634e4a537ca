"""Garfish layers for PyTorch, and for models of transformers."""

from typing import TYPE_CHECKING

from garfish.torch._comparison import Comparison, compare
from garfish.torch._conversion import quantize_, tune_
from garfish.torch._experts import Experts
from garfish.torch._experts_operator import ExpertsOperator, choose_experts
from garfish.torch._formulas import find_gate
from garfish.torch._linear import Linear
from garfish.torch._operator import Operator, RmsNorm
from garfish.torch._parallel import Communicator, RowParallelLinear
from garfish.torch._pretrained import from_pretrained, patch_transformers
from garfish.torch._quantize_model import quantize_model

if TYPE_CHECKING:
    from garfish.torch._quantizer import GarfishConfig as GarfishConfig

__all__ = [
    "Communicator",
    "Comparison",
    "Experts",
    "ExpertsOperator",
    "Linear",
    "Operator",
    "RmsNorm",
    "RowParallelLinear",
    "choose_experts",
    "compare",
    "find_gate",
    "from_pretrained",
    "patch_transformers",
    "quantize_",
    "quantize_model",
    "tune_",
]


def __getattr__(name: str) -> object:
    """`GarfishConfig` needs transformers, which is optional and takes seconds to import."""
    if name != "GarfishConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from garfish.torch._quantizer import GarfishConfig

    return GarfishConfig
