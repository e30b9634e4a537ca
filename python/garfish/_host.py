"""What the compiled command asks of Python. Only calibration and `compare` import PyTorch."""

import os
import signal
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from garfish._core import ModelWriter
from garfish._hub import local_path

if TYPE_CHECKING:
    from garfish.torch import Comparison


def find_model(name: bytes) -> str:
    # A connection that the hub closes raises SIGPIPE, which would end the command without a word.
    handler = signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    try:
        return local_path(os.fsdecode(name))
    finally:
        signal.signal(signal.SIGPIPE, handler)


def start_torch(threads: int) -> None:
    for package in ("torch", "transformers", "charset_normalizer"):
        if not find_spec(package):
            raise ImportError(f"--calibrate and compare need {package}; install garfish[transformers]")
    import torch

    if threads:
        torch.set_num_threads(threads)


def calibrate(writer: ModelWriter, model_folder: Path, text_file: Path | None, device: str) -> None:
    from garfish.torch._quantize_model import write_calibrated

    write_calibrated(writer, model_folder, text_file, device, progress=True)


def compare(
    dense: Path, quantized: Path, text_file: Path | None, windows: int | None, device: str
) -> "Comparison":
    from garfish.torch import compare

    return compare(dense, quantized, text_file=text_file, windows=windows, device=device)


def describe(error: BaseException) -> bytes:
    """One line. The message of an error that nobody foresaw may say little without its type."""
    message = " ".join(str(error).split())
    if not isinstance(error, ValueError | OSError | NotImplementedError | ImportError):
        message = f"{type(error).__name__}: {message}"
    return os.fsencode(message)
