"""The models that the command's `--model` knows, read from its table."""

import re
from pathlib import Path

_TABLE = (Path(__file__).parents[1] / "cli" / "models.hpp").read_text()

SHAPES = {
    name: [(int(outputs), int(inputs)) for outputs, inputs in re.findall(r"(\d+), (\d+)", layers)]
    for name, layers in re.findall(r'Model\{"(.+?)",(.+?)\}\}\}', _TABLE, re.DOTALL)
}
"""N and K of each linear layer in a block."""

FITTED = ("llama3-8b", "llama3-70b", "llama3-70b-tp8", "qwen2.5-7b", "qwen3-32b")
"""The cost model is fitted to their shapes."""
HELD_OUT = ("llama3.2-1b", "qwen3-4b", "phi-4", "mistral-small-24b", "gemma3-27b")
"""It must never be fitted to theirs."""
