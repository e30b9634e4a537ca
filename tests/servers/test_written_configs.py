"""Puts the configs that Garfish writes through the servers' own code for matching layers to schemes."""

import importlib
import json
from types import SimpleNamespace

import pytest
import torch
from expert_files import USUAL_NAMES
from mixture_models import FAMILIES, write_family
from model_files import load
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

# The method that vLLM chooses for experts, or None where it refuses the scheme.
EXPERT_SCHEMES = {
    "w4a16": "WNA16",
    "w8a16": "WNA16",
    "w4a8": "W4A8Fp8",
    "fp8": "W8A8Fp8",
    "fp8 --scale-per tensor": "W8A8Fp8",
    "fp8 --scale-per block": "W8A8Fp8",
    "fp8a16": None,
    "nvfp4a16": "W4A4Nvfp4",
    "mxfp4a16": "PackedMxfp4",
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
def vllm_method(vllm_scheme, monkeypatch):
    """The same for a module of experts. Making the method would look for its kernel, so it is left empty."""
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.quantization import mxfp4
    from vllm.model_executor.layers.quantization.compressed_tensors import (
        compressed_tensors,
        compressed_tensors_moe,
    )

    base = compressed_tensors_moe.compressed_tensors_moe.CompressedTensorsMoEMethod
    for name in ("wna16", "w4a8_fp8", "w8a8_fp8", "w4a4_nvfp4"):
        importlib.import_module(f"{compressed_tensors_moe.__name__}.compressed_tensors_moe_{name}")
    for method in (*base.__subclasses__(), mxfp4.PackedMxfp4MoEMethod, UnquantizedFusedMoEMethod):
        monkeypatch.setattr(method, "__init__", lambda *_, **__: None)

    def choose(settings, module, names):
        config = compressed_tensors.CompressedTensorsConfig.from_config(settings)
        config.packed_modules_mapping = JOINED
        keys = ("ckpt_gate_proj_name", "ckpt_up_proj_name", "ckpt_down_proj_name")
        layer = SimpleNamespace(moe_config=None, **dict(zip(keys, names, strict=True)))
        chosen = type(base.get_moe_method(config, layer, module)).__name__
        return chosen.removeprefix("CompressedTensors").removesuffix("MoEMethod")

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


def written_mixture(garfish, tmp_path, model_type, *options):
    write_family(tmp_path / "dense", model_type, hidden=256, width=256)
    garfish("quantize", tmp_path / "dense", "-o", tmp_path / "out", *options)
    return json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]


def test_vllm_refuses_gpt_oss_in_a_format_whose_experts_it_would_skip(garfish, tmp_path, vllm_scheme):
    with pytest.raises(ValueError, match="quantize it to mxfp4a16"):
        vllm_scheme(written_mixture(garfish, tmp_path, "gpt_oss"), "lm_head")


@pytest.mark.parametrize("model_type", [name for name in FAMILIES if name != "gpt_oss"])
def test_vllm_finds_the_experts_of_each_family(garfish, tmp_path, vllm_scheme, vllm_method, model_type):
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    family, settings = FAMILIES[model_type], written_mixture(garfish, tmp_path, model_type)
    # For experts with no gate, vLLM gives the up projection the gate's place.
    gate, up, down = ("up_proj", None, "down_proj") if model_type == "nemotron_h" else family.names
    module = family.written_module()
    for name in (module, module.replace(family.block, "language_model.model.layers.0")):
        assert vllm_method(settings, name, (gate, up, down)) == "WNA16"
    quantized = family.layers(family.quantized)
    for layer in quantized + family.layers(family.dense):
        assert (vllm_scheme(settings, layer) is not None) == (layer in quantized), layer

    wanted = {entry[1] for entry in RoutedExperts.build_expert_params_mapping(gate, down, up, 3)}
    stored = [name for name in load(tmp_path / "out" / "model.safetensors") if name.startswith(module)]
    assert {"experts" + name.removeprefix(module).rpartition(".")[0] + "." for name in stored} == wanted


@pytest.mark.parametrize("scheme", EXPERT_SCHEMES)
def test_vllm_takes_the_schemes_of_experts_that_the_docs_list(garfish, tmp_path, vllm_method, scheme):
    settings = written_mixture(garfish, tmp_path, "qwen2_moe", "--scheme", *scheme.split())
    try:
        method = vllm_method(settings, FAMILIES["qwen2_moe"].written_module(), USUAL_NAMES)
    except (RuntimeError, ValueError):
        method = None
    assert method == EXPERT_SCHEMES[scheme]


def test_vllm_leaves_skipped_experts_dense(garfish, tmp_path, vllm_method):
    settings = written_mixture(garfish, tmp_path, "granitemoe", "--skip", "experts")
    assert vllm_method(settings, FAMILIES["granitemoe"].written_module(), USUAL_NAMES) == "UnquantizedFused"


def test_servers_pass_over_the_group_of_no_layers(garfish, tmp_path, vllm_scheme, sglang_scheme, vllm_method):
    family, settings = (
        FAMILIES["qwen2_moe"],
        written_mixture(garfish, tmp_path, "qwen2_moe", "--skip", "experts"),
    )
    assert "no_layers" in settings["config_groups"]
    assert vllm_method(settings, family.written_module(), USUAL_NAMES) == "UnquantizedFused"
    for choose in (vllm_scheme, sglang_scheme):
        assert {type(choose(settings, layer)).__name__ for layer in family.layers(family.quantized)} == {
            "CompressedTensorsWNA16"
        }


def test_vllm_refuses_experts_that_are_partly_dense(garfish, tmp_path, vllm_method):
    settings = written_mixture(garfish, tmp_path, "qwen2_moe", "--skip", "down_proj")
    with pytest.raises(ValueError, match="same quantization scheme"):
        vllm_method(settings, FAMILIES["qwen2_moe"].written_module(), USUAL_NAMES)
