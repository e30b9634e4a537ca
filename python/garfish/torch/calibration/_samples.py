"""The rows of tokens that calibrate a model: parts of a text, or what the model writes itself."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from garfish.torch._pretrained import from_pretrained
from garfish.torch._quantizer import GarfishConfig
from garfish.torch.calibration._mapped_model import MappedModel

_SAMPLE_TOKENS = 512
_SAMPLES = 128
_LEAST_TOKENS = 2048
_SAMPLES_AT_ONCE = 64


def samples_of(text: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> torch.Tensor:
    """From evenly spaced places, each between the special tokens that the tokenizer puts around any text."""
    before, after = _special_tokens(tokenizer)
    length = _sample_length(model) - len(before) - len(after)
    parts = [_tokens_of(part, tokenizer) for part in _parts_of(text, length)]
    tokens = torch.tensor([token for part in parts for token in part], device="cpu")
    if len(tokens) < _LEAST_TOKENS:
        raise ValueError(f"the text has {len(tokens)} tokens, but calibration needs at least {_LEAST_TOKENS}")
    rows = tokens.unfold(0, length, length)
    count = min(len(rows), _SAMPLES)
    rows = rows[torch.arange(count, device="cpu") * len(rows) // count]
    return torch.cat(
        [rows.new_tensor(before).expand(count, -1), rows, rows.new_tensor(after).expand(count, -1)], 1
    )


def _parts_of(text: str, length: int) -> list[str]:
    """All of the text, unless it is so long that tokenizing it would take minutes and gigabytes."""
    characters = 32 * length
    if len(text) <= _SAMPLES * characters:
        return [text]
    return [text[(start := index * len(text) // _SAMPLES) : start + characters] for index in range(_SAMPLES)]


def own_samples(
    model: MappedModel,
    tokenizer: PreTrainedTokenizerBase,
    device: torch.device,
    progress: Callable[[str, int, int], None],
) -> torch.Tensor:
    """Writing needs all blocks at once, so a copy does it that is quantized without data."""
    if not model.module.can_generate() or model.module.config.is_encoder_decoder:
        raise ValueError(f"a {type(model.module).__name__} cannot write text of its own; give a text file")
    author = from_pretrained(model.folder, device=device, quantization_config=GarfishConfig("w4a16"))
    return write_text(
        author, tokenizer, seed=0, sequences=_SAMPLES, length=_sample_length(author), progress=progress
    )


def write_text(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    *,
    seed: int,
    sequences: int,
    length: int,
    progress: Callable[[str, int, int], None] | None = None,
) -> torch.Tensor:
    """[sequences, length] of tokens on the CPU, drawn from the model's own distribution.

    Each starts from a random token of the vocabulary, so they have all the languages that it has.
    """
    before, _ = _special_tokens(tokenizer)
    ordinary = torch.tensor(
        sorted(set(range(tokenizer.vocab_size)) - set(tokenizer.all_special_ids)), device="cpu"
    )
    steps, done = length - len(before) - 1, 0

    def count_step(tokens: torch.Tensor, *_: object) -> torch.Tensor:
        nonlocal done
        if progress:
            progress("writing text", done, steps * -(-sequences // _SAMPLES_AT_ONCE))
        done += 1
        return tokens.new_zeros(len(tokens), dtype=torch.bool)

    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(seed)
        firsts = ordinary[torch.randint(len(ordinary), (sequences, 1), device="cpu")]
        prompts = torch.cat([firsts.new_tensor(before).expand(sequences, -1), firsts], 1).to(model.device)
        with _sampling_plainly(model, steps):
            texts = [
                model.generate(
                    input_ids=batch, attention_mask=torch.ones_like(batch), stopping_criteria=[count_step]
                )
                for batch in prompts.split(_SAMPLES_AT_ONCE)
            ]
    return torch.cat(texts).cpu()


@contextlib.contextmanager
def _sampling_plainly(model: PreTrainedModel, steps: int) -> Iterator[None]:
    """The model's own settings would fill in whatever a call leaves open. With none, no token ends a text."""
    own = model.generation_config
    model.generation_config = GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=steps, disable_compile=True
    )
    try:
        yield
    finally:
        model.generation_config = own


def _sample_length(model: PreTrainedModel) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    # RoBERTa has two positions more than it takes tokens, and some models give -1 for no limit.
    return min(_SAMPLE_TOKENS, positions - 2) if positions > 2 else _SAMPLE_TOKENS


def _tokens_of(text: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    tokens: list[int] = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return tokens


def _special_tokens(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Those before a text, and those after it."""
    plain, marked = _tokens_of("a", tokenizer), tokenizer("a").input_ids
    start = next(place for place in range(len(marked) + 1) if marked[place : place + len(plain)] == plain)
    return marked[:start], marked[start + len(plain) :]
