#!/usr/bin/env python3
"""Prints how long calibration takes for each block of Llama 3 8B's shape, and its peak of GPU memory.

The weights are random. Another model lends its tokenizer, and so the size of the vocabulary.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import torch
import transformers

from garfish._core import ModelWriter, QuantizeModelOptions
from garfish.torch.calibration import calibrate

SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
BLOCKS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="a model's folder or name")
    parser.add_argument("text", type=Path, help="the text that calibrates, in UTF-8")
    arguments = parser.parse_args()
    tokenizer, device = (
        transformers.AutoTokenizer.from_pretrained(arguments.tokenizer),
        torch.device("cuda:0"),
    )
    config = transformers.LlamaConfig(**SHAPE, num_hidden_layers=BLOCKS, vocab_size=len(tokenizer))
    starts: list[float] = []

    def note_time(*_: object) -> None:
        torch.cuda.synchronize()
        starts.append(time.monotonic())

    with tempfile.TemporaryDirectory() as work:
        dense = Path(work, "dense")
        with device:
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(dense)
        tokenizer.save_pretrained(dense)
        writer = ModelWriter(dense, Path(work, "quantized"), QuantizeModelOptions())
        calibrate(writer, dense, text=arguments.text.read_text(), device=device, progress=note_time)
        note_time()
    seconds = ", ".join(f"{end - start:.1f}" for start, end in itertools.pairwise(starts))
    print(f"{torch.cuda.get_device_name()}: {seconds} s; {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
