"""Compiles text against the checkout's public headers."""

import os
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def compile_source(language, source, *options):
    variable, usual, standard = ("CC", "gcc", "c99") if language == "c" else ("CXX", "g++", "c++20")
    folders = [CHECKOUT / "include", *CHECKOUT.glob("integrations/*/include")]
    command = [
        *os.environ.get(variable, usual).split(),
        f"-std={standard}",
        *(f"-I{each}" for each in folders),
    ]
    result = subprocess.run(
        [*command, *options, "-x", language, "-"], input=source, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
