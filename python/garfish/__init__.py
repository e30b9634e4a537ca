"""Fast linear layers for language models, on any array that speaks DLPack. See also `garfish.torch`."""

from garfish import _core
from garfish._core import (
    Array,
    Checkpoint,
    Communicator,
    Gate,
    Group,
    LayerSpec,
    Linear,
    RmsNorm,
    Scheme,
    TunedRange,
    TuningReport,
    Weights,
    can_fuse,
    fuse,
    gated,
    pack,
    preferred_device,
    quantize,
    rms_norm,
    set_cpu_threads,
    tune,
)

__version__ = _core.version()

__all__ = [
    "Array",
    "Checkpoint",
    "Communicator",
    "Gate",
    "Group",
    "LayerSpec",
    "Linear",
    "RmsNorm",
    "Scheme",
    "TunedRange",
    "TuningReport",
    "Weights",
    "can_fuse",
    "fuse",
    "gated",
    "pack",
    "preferred_device",
    "quantize",
    "rms_norm",
    "set_cpu_threads",
    "tune",
]
