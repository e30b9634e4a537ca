"""What llm-compressor makes of a real model opens, and holds what its own library dequantizes."""

import json

import datasets
import llmcompressor
import pytest
import torch
import transformers
from compressed_tensors import compressors
from llmcompressor.modifiers import quantization as modifiers
from safetensors.torch import load_file

TEXT = "A garfish is a slender fish with long jaws, which swims close to the surface of the sea. " * 4


def quantize_first_block(source, folder, method, scheme, targets):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=1)
    samples = datasets.Dataset.from_dict(dict(tokenizer([TEXT])))
    recipe = getattr(modifiers, method)(scheme=scheme, targets=targets, ignore=["lm_head"])
    llmcompressor.oneshot(
        model=model, processor=tokenizer, dataset=samples, recipe=recipe, num_calibration_samples=1
    )
    model.save_pretrained(folder, save_compressed=True)
    return model


def own_weights(model, stored, layer):
    """With 16-bit scales widened first, so that the product is not rounded to 16 bits."""
    scheme = model.get_submodule(layer).quantization_scheme
    parts = {
        name.removeprefix(f"{layer}."): part for name, part in stored.items() if name.startswith(f"{layer}.")
    }
    parts = {name: part.float() if part.dtype == torch.bfloat16 else part for name, part in parts.items()}
    return compressors.BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)[
        "weight"
    ]


# Only down_proj has a multiple of 128 inputs.
@pytest.mark.parametrize(
    ("method", "scheme", "targets", "expected"),
    [
        ("GPTQModifier", "W4A16", "re:.*down_proj", "w4a16"),
        ("QuantizationModifier", "W4A16_ASYM", "re:.*down_proj", "w4a16"),
        ("QuantizationModifier", "W4AFP8", "re:.*down_proj", "w4a8"),
        ("QuantizationModifier", "W8A8", "Linear", "w8a16"),
        ("QuantizationModifier", "FP8", "Linear", "fp8"),
        ("QuantizationModifier", "FP8_DYNAMIC", "Linear", "fp8"),
        ("QuantizationModifier", "FP8_BLOCK", "re:.*down_proj", "fp8"),
        ("QuantizationModifier", "NVFP4", "Linear", "nvfp4"),
        ("QuantizationModifier", "MXFP4A16", "Linear", "mxfp4a16"),
    ],
)
def test_weights_match(garfish, real_model, tmp_path, method, scheme, targets, expected):
    folder = tmp_path / "model"
    model = quantize_first_block(real_model, folder, method, scheme, targets)
    garfish("dequantize", folder, "-o", tmp_path / "dense")
    found, stored = load_file(tmp_path / "dense"), load_file(folder / "model.safetensors")
    layers = json.loads(garfish("inspect", folder, "--json"))["layers"]
    quantized = [layer["name"] for layer in layers if layer["scheme"] == expected]
    assert len(quantized) == (7 if targets == "Linear" else 1)
    for layer in quantized:
        own = own_weights(model, stored, layer)
        # It gives FP4 in bf16 whatever the scales' type.
        tolerance = 0 if own.dtype == torch.float32 else 2**-8
        torch.testing.assert_close(found[f"{layer}.weight"], own.float(), rtol=tolerance, atol=0)
