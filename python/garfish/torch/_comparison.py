"""Measures what a causal language model lost by quantization. It imports transformers only when called."""

import os
from typing import TYPE_CHECKING, NamedTuple

import torch

from garfish import _core
from garfish._hub import local_path
from garfish._text import read_text
from garfish.torch._float32 import widen
from garfish.torch._pretrained import from_pretrained
from garfish.torch._progress import progress_line
from garfish.torch._report import refuse

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_WINDOW = 1024
_WINDOWS_OF_A_FILE = 20
_WINDOWS_OF_OWN_TEXT = 4
_SEED = 1  # Calibration writes its text from 0, and a model must not be judged on that.
_ROWS_AT_ONCE = 64
_MOST_CHARACTERS_PER_TOKEN = 64


class Comparison(NamedTuple):
    """Averages over the predicted tokens, which are all but the first of each window."""

    tokens: int
    kl_divergence: float
    """Of the quantized model's predictions from the dense model's, in nats."""
    dense_perplexity: float
    quantized_perplexity: float
    top1_agreement: float
    """The share of tokens for which both models' likeliest choice is the same."""


def compare(
    dense: str | os.PathLike[str],
    quantized: str | os.PathLike[str],
    *,
    text_file: str | os.PathLike[str] | None = None,
    windows: int | None = None,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> Comparison:
    """Runs both models in float32 over windows of 1024 tokens. Each is a folder, or a name on the hub.

    Without a `text_file`, the dense model writes the text. By default there are up to 20 `windows` of a file,
    or else 4. Activations are rounded where the checkpoint asks for that.
    """
    if windows is not None and windows < 1:
        raise ValueError(f"windows is {windows} but must be at least 1")
    text = None if text_file is None else read_text(text_file)
    device = torch.device(_core.preferred_device() if device is None else device)
    original, rounded, tokenizer = _load(local_path(dense), local_path(quantized), device)
    positions = getattr(original.config.get_text_config(), "max_position_embeddings", None) or 0
    length = min(_WINDOW, positions) if positions > 0 else _WINDOW  # Some models give -1 for no limit.
    if text is None:
        from garfish.torch.calibration import write_text

        count = windows or _WINDOWS_OF_OWN_TEXT
        with progress_line(progress) as show:
            batch = write_text(original, tokenizer, seed=_SEED, sequences=count, length=length, progress=show)
    else:
        batch = _windows_of(text, tokenizer, windows, length)

    sums = torch.zeros(4, dtype=torch.float64)
    with torch.no_grad(), progress_line(progress) as show:
        for done, window in enumerate(batch.to(device)):
            show("windows", done, len(batch))
            sums += _sums_over(window, original, rounded)
    tokens = batch[:, 1:].numel()
    kl_divergence, dense_loss, quantized_loss, agreement = sums / tokens
    return Comparison(tokens, *map(float, (kl_divergence, dense_loss.exp(), quantized_loss.exp(), agreement)))


def _load(
    dense: str, quantized: str, device: torch.device
) -> tuple["PreTrainedModel", "PreTrainedModel", "PreTrainedTokenizerBase"]:
    from garfish.torch._arguments import class_named_by_config
    from garfish.torch._tokenizer import tokenizer_in

    if _core.Checkpoint(dense).layers:
        raise ValueError(f"{dense!r} is quantized, but the dense model comes first")
    _core.Checkpoint(quantized)  # Its errors say more than those of transformers.
    model_class = class_named_by_config(dense, {})
    config = model_class.config_class.from_pretrained(dense)
    if not model_class.can_generate() or config.is_encoder_decoder:
        raise ValueError(f"only causal language models can be compared, and {model_class.__name__} is none")
    tokenizer = tokenizer_in(dense)
    # Loading rounds dense tensors to this type, and of a float32 file float16 keeps more.
    dtype = torch.bfloat16 if config.dtype == torch.bfloat16 else torch.float16
    rounded = from_pretrained(quantized, device=device, dtype=dtype, model_class=model_class, fuse=False)
    original, report = model_class.from_pretrained(dense, dtype=torch.float32, output_loading_info=True)
    refuse(report["missing_keys"], f"{dense!r} lacks tensors that {model_class.__name__} needs")
    if original.config.get_text_config().vocab_size != rounded.config.get_text_config().vocab_size:
        raise ValueError(f"{quantized!r} has another vocabulary than {dense!r}, so it is not the same model")
    return original.to(device), widen(rounded, original), tokenizer


def _windows_of(
    text: str, tokenizer: "PreTrainedTokenizerBase", count: int | None, length: int
) -> torch.Tensor:
    """They do not overlap. A text of less than one window is a short one."""
    most = count or _WINDOWS_OF_A_FILE
    start = text[: most * length * _MOST_CHARACTERS_PER_TOKEN]
    ids = tokenizer(start, add_special_tokens=False, verbose=False).input_ids
    # Models such as Gemma predict nonsense without the token that their tokenizer puts first.
    first = [each for each in tokenizer("a").input_ids[:1] if each == tokenizer.bos_token_id]
    size = length - len(first)
    if len(ids) < (needed := count * size if count else 2):
        raise ValueError(f"the text is too short: it has {len(ids)} tokens, and needs {needed}")
    starts = range(0, max(min(len(ids) // size, most), 1) * size, size)
    return torch.tensor([first + ids[each : each + size] for each in starts])


def _sums_over(window: torch.Tensor, original: "PreTrainedModel", rounded: "PreTrainedModel") -> torch.Tensor:
    """Those of the divergence, the two losses and the agreement. Only one window's logits are ever held."""
    logits = [model(window[None], use_cache=False).logits[0, :-1] for model in (original, rounded)]
    sums = torch.zeros(4, dtype=torch.float64, device=window.device)
    for targets, *rows in zip(*(each.split(_ROWS_AT_ONCE) for each in (window[1:], *logits)), strict=True):
        expected, actual = (each.double().log_softmax(-1) for each in rows)
        # A token that a model rules out has the logit -inf, and adds nothing.
        sums[0] += torch.where(expected.isneginf(), 0, expected.exp() * (expected - actual)).sum()
        sums[1] -= expected.gather(1, targets[:, None]).sum()
        sums[2] -= actual.gather(1, targets[:, None]).sum()
        sums[3] += (expected.argmax(-1) == actual.argmax(-1)).sum()
    return sums.cpu()
