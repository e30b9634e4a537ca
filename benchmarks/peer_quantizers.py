#!/usr/bin/env python3
"""Quantizes a model with llm-compressor, to compare with `garfish quantize --calibrate`.

The peer gets the samples that Garfish takes from the same text, and the groups and zero points that Garfish
would give each layer. Needs llmcompressor.
"""

import argparse
from pathlib import Path
from typing import Any

import llmcompressor
import torch
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

from garfish._core import ModelPlan, QuantizeModelOptions
from garfish.torch.calibration import samples_of

METHODS = ("awq", "gptq", "awq+gptq")


def config_groups(folder: Path) -> dict[str, Any]:
    layers: dict[int, list[str]] = {}
    for layer in ModelPlan(folder, QuantizeModelOptions("w4a16")).layers:
        if layer.scheme:
            layers.setdefault(layer.scheme.group_size, []).append(layer.name)
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group"}
    return {
        f"group_{size}": {"targets": names, "weights": weights | {"group_size": size}}
        for size, names in layers.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("model", type=Path, help="the folder of a dense model")
    parser.add_argument("text", type=Path, help="the calibration text, in UTF-8")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the folder to write")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    rows = samples_of(arguments.text.read_text(), model, tokenizer)
    samples: Any = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in rows]
    rounding = GPTQModifier if "gptq" in arguments.method else QuantizationModifier
    scaling = [AWQModifier(duo_scaling="both")] if "awq" in arguments.method else []
    llmcompressor.oneshot(
        model=model,
        processor=tokenizer,
        dataset=torch.utils.data.DataLoader(samples, batch_size=32),
        recipe=[*scaling, rounding(config_groups=config_groups(arguments.model), ignore=["lm_head"])],
        num_calibration_samples=len(rows),
        max_seq_length=rows.shape[1],
    )
    model.save_pretrained(arguments.output, save_compressed=True)
    tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
