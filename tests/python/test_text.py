"""Reading the texts that calibrate and judge a model."""

import gzip
import random

import pytest

pytest.importorskip("charset_normalizer")

from garfish._text import read_text

TEXT = "A naïve café’s menu, with “quotes”.\nA second line of plain words follows it here.\n"  # noqa: RUF001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_text_reads_alike_however_it_was_saved(tmp_path, encoding, line_end):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    "line", ["日本語の文章です。", "Это русский текст.", "| `a[i]` | 2 ≤ n² ± 1 | → |", "# coding: cp1252, é"]
)
def test_utf8_is_never_taken_for_another_encoding(tmp_path, line):
    (tmp_path / "text").write_bytes(f"{line}\n".encode() * 100)
    assert read_text(tmp_path / "text") == f"{line}\n" * 100


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (bytes(range(256)), "is binary"),
        (bytes(64), "is binary"),
        (random.Random(0).randbytes(4096), "is binary"),
        (gzip.compress(TEXT.encode(), mtime=0), "is binary"),
        ("Это русский текст".encode("cp1251"), "give a plain text in UTF-8"),
    ],
    ids=range(7),
)
def test_what_is_no_text_is_refused(tmp_path, data, words):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match=words):
        read_text(tmp_path / "text")
