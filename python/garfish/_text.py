"""Reads a user's text file, however it was saved."""

import codecs
import gzip
import io
import os
import re
import zlib
from pathlib import Path

# UTF-32's little-endian mark begins with UTF-16's.
_MARKED_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)
_GZIP_MARK = b"\x1f\x8b"
_CONTROLS = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")


def read_text(file: str | os.PathLike[str]) -> str:
    """The text of a file, which may be gzipped, with "\\n" for its line ends."""
    name = repr(os.fspath(file))
    data = Path(file).expanduser().read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(_GZIP_MARK) else data
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{name} is a damaged gzip file: {error}") from None
    encoding = _encoding_of(data)
    text = io.TextIOWrapper(io.BytesIO(data), encoding or "latin-1", errors="ignore").read()
    if len(_CONTROLS.findall(text)) > 1 + len(text) / 100:
        raise ValueError(f"{name} is a binary file, not a text")
    if encoding is None:
        raise ValueError(f"{name} is no text in a known encoding; save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{name} is empty")
    return text


def _encoding_of(data: bytes) -> str | None:
    for marks, encoding in _MARKED_ENCODINGS:
        if data.startswith(marks):
            return encoding
    # A cut or pasted file has a few stray bytes among its characters.
    text = data.decode(errors="ignore")
    stray_bytes = len(data) - len(text.encode())
    if stray_bytes <= (len(text) - len(text.encode("ascii", errors="ignore"))) / 2:
        return "utf-8"
    # Western text has an accent here and there. In other code pages nearly every letter is past ASCII.
    return "cp1252" if stray_bytes < len(data) / 5 else None
