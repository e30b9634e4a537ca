#!/usr/bin/env python3
"""Prints the perplexity of causal language models, dense or quantized, on part of a text.

Needs torch, transformers and compressed-tensors. Models run in float32 on the CPU, over windows that do not
overlap, so the only difference between them is in their weights.
"""

import argparse
import gzip
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 1024


def read_text(path: Path) -> str:
    """The file's words with single spaces between them, as its line breaks and indents are only layout."""
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return " ".join(data.decode().split())


def widen(layer: torch.nn.Module, _inputs: object) -> None:
    """compressed-tensors unpacks FP4 in the first call, and always to bfloat16, which holds it exactly."""
    layer.float()


def perplexity(model_folder: str, text: str, windows: int) -> float:
    tokens = AutoTokenizer.from_pretrained(model_folder)(
        text, add_special_tokens=False, verbose=False
    ).input_ids
    if len(tokens) < windows * WINDOW:
        raise SystemExit(f"the text has {len(tokens)} tokens, but {windows} windows need {windows * WINDOW}")
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(widen)
    with torch.no_grad():
        batches = torch.tensor(tokens[: windows * WINDOW]).view(windows, 1, WINDOW)
        losses = [model(batch, labels=batch, use_cache=False).loss.item() for batch in batches]
    return math.exp(sum(losses) / windows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file, which may be gzipped")
    parser.add_argument("models", nargs="+", help="folders of models or checkpoints")
    parser.add_argument("--windows", type=int, default=20, help=f"how many windows of {WINDOW} tokens")
    parser.add_argument("--start", default="", help="begin where this phrase first occurs")
    arguments = parser.parse_args()
    if arguments.windows < 1:
        parser.error("--windows must be at least 1")
    text = read_text(arguments.text)
    start = text.find(arguments.start)
    if start < 0:
        parser.error(f"the text does not contain {arguments.start!r}")
    for model in arguments.models:
        print(f"{perplexity(model, text[start:], arguments.windows):8.3f}  {model}", flush=True)


if __name__ == "__main__":
    main()
