"""Quantizes a model a block at a time, by what its layers see of some text. This imports transformers."""

from collections.abc import Callable
from pathlib import Path

import torch

from garfish._core import ModelWriter
from garfish.torch._tokenizer import tokenizer_in
from garfish.torch.calibration._block import calibrate_block
from garfish.torch.calibration._mapped_model import MappedModel
from garfish.torch.calibration._passes import started_passes
from garfish.torch.calibration._precision import using_tf32
from garfish.torch.calibration._rounding import check_needs_no_text, needs_input_scale
from garfish.torch.calibration._samples import own_samples, samples_of, write_text

__all__ = ["calibrate", "samples_of", "write_text"]


def calibrate(
    writer: ModelWriter,
    model_folder: Path,
    *,
    text: str | None,
    device: torch.device,
    progress: Callable[[str, int, int], None] | None = None,
) -> None:
    """Gives `writer` the layers of its plan. Without `text`, the model writes its own.

    `progress` gets what is being worked on, how many parts of that work are done, and how many there are.
    """
    report = progress or (lambda *_: None)
    model = MappedModel(model_folder, writer.plan)
    tokenizer = tokenizer_in(model_folder)
    if text is None:
        samples = own_samples(model, tokenizer, device, report)
    else:
        samples = samples_of(text, model.module, tokenizer)
    model.move_frame_to(device)

    total = len(model.unwritten)
    # A layer that the model comes back to could outgrow a scale from its first inputs.
    must_see_all = any(map(needs_input_scale, model.unwritten.values()))
    with (
        torch.no_grad(),
        using_tf32(True),
        started_passes(model.run, model.blocks, samples.to(device)) as passes,
    ):
        is_last = False
        while not is_last and (block := passes.next_block()) is not None:
            done = total - len(model.unwritten)
            with model.loaded(block, device) as parts:
                if parts.names:
                    report(parts.names[0], done, total)
                # Nothing goes past the head, whose results have the vocabulary's size for each token.
                is_last = block is model.head or not (model.unwritten or must_see_all)
                if parts.names or not is_last:
                    calibrate_block(parts, passes, writer, is_last)
    if len(model.unwritten) == total:
        raise ValueError("the text reaches none of the layers to quantize, so there is nothing to calibrate")
    for name, scheme in model.unwritten.items():
        check_needs_no_text(name, scheme)
        writer.write(name, writer.plan.quantize(name), "not calibrated: no text reaches it as a linear layer")
