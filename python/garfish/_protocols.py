"""Types that the stub of the compiled module refers to."""

from collections.abc import Callable
from typing import Protocol


class SupportsDLPack(Protocol):
    """An array of NumPy, PyTorch, CuPy, JAX or Garfish, or of any other library that speaks DLPack."""

    @property
    def __dlpack__(self) -> Callable[..., object]: ...
