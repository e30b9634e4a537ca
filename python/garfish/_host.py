"""What the compiled command asks of Python. Only calibration and `compare` import PyTorch."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from garfish._core import ModelWriter
from garfish._hub import local_path

if TYPE_CHECKING:
    from garfish.torch import Comparison


def find_model(name: bytes) -> str:
    return local_path(os.fsdecode(name))


def start_torch(threads: int) -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise ImportError(
            "--calibrate and compare need PyTorch and transformers; install garfish[transformers]"
        )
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
