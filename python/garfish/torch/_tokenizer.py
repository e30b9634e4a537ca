"""Loads a model's tokenizer. Importing this imports transformers."""

import os

from transformers import AutoTokenizer, PreTrainedTokenizerBase

_FEWEST_TOKENS = 4  # As many as a model of DNA has.


def tokenizer_in(folder: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    problem = f"{os.fspath(folder)!r} has no usable tokenizer, which is needed to run the model on text"
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"{problem}: {error}") from error
    # Where the files are absent, transformers makes up a tokenizer to which every word is unknown.
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) < _FEWEST_TOKENS:
        raise ValueError(f"{problem}; add its files, such as tokenizer.json")
    return tokenizer
