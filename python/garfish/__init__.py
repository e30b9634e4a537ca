"""Fast linear layers for language models, on any array that speaks DLPack. See also `garfish.torch`."""

from garfish import _core
from garfish._core import (
    Array,
    Checkpoint,
    Communicator,
    Group,
    LayerSpec,
    Linear,
    Scheme,
    TunedRange,
    TuningReport,
    Weights,
    fuse,
    pack,
    preferred_device,
    quantize,
    set_cpu_threads,
    tune,
)

__version__ = _core.version()

__all__ = [
    "Array",
    "Checkpoint",
    "Communicator",
    "Group",
    "LayerSpec",
    "Linear",
    "Scheme",
    "TunedRange",
    "TuningReport",
    "Weights",
    "fuse",
    "pack",
    "preferred_device",
    "quantize",
    "set_cpu_threads",
    "tune",
]
