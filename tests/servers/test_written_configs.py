"""Puts the configs that Garfish writes through the servers' own code for matching layers to schemes."""

import json
from types import SimpleNamespace

import pytest
import torch
from renamed_models import MODELS

JOINED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}

# The classes that vLLM and SGLang choose, without their prefix. None where a server refuses the scheme.
SCHEMES = {
    "w4a16": ("WNA16", "WNA16"),
    "w4a16 --zero-kind symmetric --group-size row": ("WNA16", "WNA16"),
    "w8a16": ("WNA16", "WNA16"),
    "w8a16 --zero-kind point": ("WNA16", "WNA16"),  # SGLang's only kernel for it then lacks the type.
    "w4a8": ("W4A8Fp8", None),
    "w4a8 --group-size 64": (None, None),
    "fp8": ("W8A8Fp8", "W8A8Fp8"),
    "fp8 --scale-per tensor": ("W8A8Fp8", "W8A8Fp8"),
    "fp8 --scale-per block": ("W8A8Fp8", "W8A8Fp8"),
    "fp8 --group-size 128": (None, None),
    "fp8a16": ("W8A16Fp8", "W8A16Fp8"),
    "fp8a16 --scale-per tensor": ("W8A16Fp8", "W8A16Fp8"),
    "fp8a16 --scale-per block": ("W8A16Fp8", None),
    "nvfp4a16": ("W4A4Fp4", "W4A16Fp4"),
    "mxfp4a16": ("W4A4Mxfp4", "W4A16Mxfp4"),
}


@pytest.fixture
def vllm_scheme(monkeypatch):
    """vLLM's choice for a layer on Hopper. No kernel is looked for, since that needs the GPU."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors, schemes
    from vllm.platforms.interface import DeviceCapability

    monkeypatch.setattr(
        compressed_tensors.current_platform, "get_device_capability", lambda *_: DeviceCapability(9, 0)
    )
    monkeypatch.setattr(schemes.compressed_tensors_w4a4_nvfp4, "init_nvfp4_linear_kernel", lambda **_: None)
    monkeypatch.setattr(schemes.compressed_tensors_w4a4_mxfp4, "init_mxfp4_linear_kernel", lambda **_: None)
    engine = VllmConfig()

    def choose(settings, layer):
        config = compressed_tensors.CompressedTensorsConfig.from_config(settings)
        config.packed_modules_mapping = JOINED
        with set_current_vllm_config(engine), monkeypatch.context() as patch:
            patch.setattr(engine, "model_config", SimpleNamespace(dtype=torch.bfloat16))
            return config.get_scheme(torch.nn.Linear(1, 1), layer)

    return choose


@pytest.fixture
def sglang_scheme(monkeypatch):
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors

    monkeypatch.setattr(compressed_tensors, "_is_cpu", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))

    def choose(settings, layer):
        config = compressed_tensors.CompressedTensorsConfig.from_config(settings)
        return config.get_linear_scheme(torch.nn.Linear(1, 1), layer)

    return choose


def written(garfish, tmp_path, model, *options):
    garfish("quantize", model.write(tmp_path / "dense"), "-o", tmp_path / "out", *model.options, *options)
    return json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("name", MODELS)
def test_servers_find_every_layer_by_their_own_names(garfish, tmp_path, vllm_scheme, sglang_scheme, name):
    model = MODELS[name]
    settings = written(garfish, tmp_path, model)
    for choose in (vllm_scheme, sglang_scheme):
        for layer in model.quantized + model.dense:
            assert (choose(settings, layer) is not None) == (layer in model.quantized), layer


@pytest.mark.parametrize("scheme", SCHEMES)
def test_servers_take_the_schemes_that_the_docs_list(garfish, tmp_path, vllm_scheme, sglang_scheme, scheme):
    settings = written(garfish, tmp_path, MODELS["llama"], "--scheme", *scheme.split())

    def outcome(choose):
        try:
            chosen = choose(settings, "model.layers.0.self_attn.qkv_proj")
        except (NotImplementedError, ValueError):
            return None
        return type(chosen).__name__.removeprefix("CompressedTensors")

    assert (outcome(vllm_scheme), outcome(sglang_scheme)) == SCHEMES[scheme]


def test_servers_refuse_a_joined_layer_that_is_partly_dense(garfish, tmp_path, vllm_scheme, sglang_scheme):
    settings = written(garfish, tmp_path, MODELS["llama"], "--skip", "v_proj")
    for choose in (vllm_scheme, sglang_scheme):
        with pytest.raises(ValueError, match="qkv_proj"):
            choose(settings, "model.layers.0.self_attn.qkv_proj")
