"""The pass that moves norms, residuals and gates into Garfish's calls, in compiled engines."""

import re

import pytest
import torch
import transformers
from engines import assert_matches_transformers, in_own_process, run_once
from safetensors.torch import load_file

COMPILED = {"enforce_eager": False, "compilation_config": {"mode": 3, "cudagraph_capture_sizes": [1]}}
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "vocab_size": 256,
    "pad_token_id": 0,
}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128, "max_position_embeddings": 256}


def quantized_model(garfish, work, model_type):
    """Its folder, and its layers' values."""
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | HEADS, initializer_range=0.05)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(work / "dense")
    garfish("quantize", work / "dense", "-o", work / "model", "--method", "minmax")
    garfish("dequantize", work / "model", "-o", work / "values")
    return work / "model", load_file(work / "values")


@pytest.fixture
def fused_kinds(capfd, monkeypatch):
    """What the log says has been fused since the last call."""
    monkeypatch.setenv("CPU_STAND_INS_COMPILE", "1")
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")  # The pass does not run for a cached graph.
    monkeypatch.setenv("TORCHINDUCTOR_FX_GRAPH_CACHE", "0")
    monkeypatch.setenv("TORCHINDUCTOR_AUTOGRAD_CACHE", "0")
    return lambda: set(re.findall(r"Garfish fuses (\w+)", "".join(capfd.readouterr())))


# Llama and Phi-3 run on the code of transformers, and the others on vLLM's own.
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "phi3"])
def test_fused_models_match_transformers(garfish, tmp_path, fused_kinds, model_type):
    folder, weights = quantized_model(garfish, tmp_path, model_type)
    result = in_own_process(run_once, folder, COMPILED)
    assert fused_kinds() == {"gates", "norms", "residuals"}
    assert_matches_transformers(result, folder, weights)


def test_the_switch_turns_it_off(garfish, tmp_path, fused_kinds, monkeypatch):
    monkeypatch.setenv("GARFISH_VLLM_FUSION", "0")
    folder, weights = quantized_model(garfish, tmp_path, "llama")
    result = in_own_process(run_once, folder, COMPILED)
    assert not fused_kinds()
    assert_matches_transformers(result, folder, weights)
