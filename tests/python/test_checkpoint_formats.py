"""`from_pretrained` loads a whole model in each producer's format, written here without Garfish's code."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
sys.path.append(str(Path(__file__).parents[1] / "cli"))  # For its writers of layers.

import expert_files as make  # noqa: E402
from safetensors.numpy import load_file  # noqa: E402
from small_models import edit_config, garfish_layers, logits_of, random_model  # noqa: E402
from stored_layers import save  # noqa: E402

import garfish.torch  # noqa: E402

INT4 = {"bits": 4, "group_size": 32}
FORMATS = {
    "gptq": (make.gptq, INT4 | {"quant_method": "gptq", "format": "gptq_v2"}),
    "awq": (make.awq, INT4 | {"quant_method": "awq", "version": "gemm"}),
    "auto-round": (make.gptq, INT4 | {"quant_method": "auto-round", "packing_format": "auto_round"}),
    "compressed-tensors": (make.ct_integers, make.PACKED),
    "modelopt-fp8": (make.fp8, make.modelopt("W8A16_FP8")),
    "modelopt-nvfp4": (make.nvfp4, make.modelopt("W4A16_NVFP4")),
    "fp8": (partial(make.fp8, block=(128, 128), name="weight_scale_inv"), make.BLOCK_FP8),
}
# Every token goes to both experts, so rounding cannot change a route.
MODELS = {
    "llama": {},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
}


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize("producer", FORMATS)
def test_logits_are_as_near_to_float32_as_the_dense_models(tmp_path, producer, model_type):
    make_layer, settings = FORMATS[producer]
    random_model(model_type, **MODELS[model_type]).half().save_pretrained(tmp_path)
    file, random = tmp_path / "model.safetensors", np.random.default_rng(0)
    dense = load_file(file)
    quantized = dict(dense)
    for name in [name for name in sorted(dense) if name.endswith("_proj.weight")]:
        layer = make_layer(random, quantized.pop(name).shape)
        quantized |= {name.removesuffix("weight") + part: values for part, values in layer.parts.items()}
        dense[name] = layer.weights.astype(np.float32)

    save(dense, file)
    expected, rounded = (
        logits_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype))
        for dtype in (torch.float32, torch.float16)
    )
    save(quantized, file)
    edit_config(tmp_path, quantization_config=settings)
    model = garfish.torch.from_pretrained(tmp_path, device="cpu", weight_only=True)
    assert garfish_layers(model)
    assert (logits_of(model) - expected).norm() <= 2 * (rounded - expected).norm()
