"""llm-compressor's methods, with the samples, groups and zero points that Garfish would take."""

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


def _config_groups(folder: Path) -> dict[str, Any]:
    layers: dict[int, list[str]] = {}
    for layer in ModelPlan(folder, QuantizeModelOptions("w4a16")).layers:
        if layer.scheme:
            layers.setdefault(layer.scheme.group_size, []).append(layer.name)
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group"}
    return {
        f"group_{size}": {"targets": names, "weights": weights | {"group_size": size}}
        for size, names in layers.items()
    }


def quantize(method: str, folder: Path, text_file: Path, output: Path) -> None:
    """`method` has AWQ or GPTQ in it, or both."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    rows = samples_of(text_file.read_text(), model, tokenizer)
    samples: Any = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in rows]
    rounding = GPTQModifier if "GPTQ" in method else QuantizationModifier
    scaling = [AWQModifier(duo_scaling="both")] if "AWQ" in method else []
    llmcompressor.oneshot(
        model=model,
        processor=tokenizer,
        dataset=torch.utils.data.DataLoader(samples, batch_size=32),
        recipe=[*scaling, rounding(config_groups=_config_groups(folder), ignore=["lm_head"])],
        num_calibration_samples=len(rows),
        max_seq_length=rows.shape[1],
    )
    model.save_pretrained(output, save_compressed=True)
