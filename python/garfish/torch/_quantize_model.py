"""`garfish quantize` as a function, and the calibration that both can run."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from garfish import _core
from garfish._core import ModelReport, ModelWriter, Scheme
from garfish._hub import local_path
from garfish._text import read_text
from garfish.torch._linear import DEFAULT_SCHEME
from garfish.torch._progress import progress_line


def quantize_model(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    scheme: Scheme | str = DEFAULT_SCHEME,
    *,
    calibrate: bool | str | os.PathLike[str] = False,
    method: str = "search",
    include: Sequence[str] = (),
    skip: Sequence[str] = (),
    device: torch.device | str | None = None,
    force: bool = False,
    progress: bool = True,
) -> ModelReport:
    """Writes the checkpoint that `garfish quantize` would, for a model's folder or its name on the hub.

    `calibrate` is the path of a text file, or True to have the model write its own text. The work is done on
    `device`, by default the first usable GPU. Nothing appears in the folder `output` until all is written.
    """
    if calibrate == "":
        raise ValueError("calibrate is empty, but must be a text file's path, True or False")
    folder = Path(local_path(model))
    place = _core.preferred_device() if device is None else str(device)
    with progress_line(progress) as show:
        options = _core.QuantizeModelOptions(
            scheme,
            method=method,
            include=[include] if isinstance(include, str) else include,
            skip=[skip] if isinstance(skip, str) else skip,
            device=place,
            force=force,
            progress=show,
        )
        writer = ModelWriter(folder, Path(output).expanduser(), options)
        if calibrate:
            write_calibrated(writer, folder, None if calibrate is True else calibrate, place, progress)
        return writer.commit()


def write_calibrated(
    writer: ModelWriter, folder: Path, text_file: str | os.PathLike[str] | None, device: str, progress: bool
) -> None:
    text = None if text_file is None else read_text(text_file)
    from garfish.torch.calibration import calibrate  # It imports transformers.

    with progress_line(progress) as show:
        calibrate(writer, folder, text=text, device=torch.device(device), progress=show)
