"""Reads a user's text file."""

import os
import re
from pathlib import Path

# Left to choose among all code pages, the library takes French for Polish or Latvian.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"]
_MOST_NOISE = 0.5  # At the default of 0.2, a text with many tables or formulas passes for noise.


def read_text(file: str | os.PathLike[str]) -> str:
    """The text, with "\\n" for its line ends."""
    import charset_normalizer  # It comes with the extra `transformers`, which `garfish.torch` can do without.

    name, data = repr(os.fspath(file)), Path(file).expanduser().read_bytes()
    match = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=_MOST_NOISE, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise ValueError(f"{name} is binary, or a text in an unknown encoding; give a plain text in UTF-8")
    if not text.strip():
        raise ValueError(f"{name} is empty")
    return re.sub(r"\r\n?", "\n", text)
