"""A model with the shape of Llama 3 8B and random weights, as a quantized checkpoint."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file

GROUP_SIZE = 128
DEVIATION = 0.02  # As transformers initializes dense weights.


def llama_config() -> dict[str, Any]:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 8192,
        "eos_token_id": None,
        "dtype": "bfloat16",
    }


def layer_shapes(hidden: int, intermediate: int) -> dict[str, tuple[int, int]]:
    return {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (hidden // 4, hidden),
        "self_attn.v_proj": (hidden // 4, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }


def uniform_layers(shapes: dict[str, tuple[int, int]]) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, (outputs, inputs) in shapes.items():
        signs = 2 * torch.randint(2, (outputs, inputs // GROUP_SIZE)) - 1  # The codes' mean is not 0.
        codes = torch.randint(-(2**31), 2**31, (outputs, inputs // 8), dtype=torch.int32)
        tensors[f"{name}.weight_packed"] = codes
        tensors[f"{name}.weight_scale"] = (signs * DEVIATION / 4.6).bfloat16()  # Their deviation is 4.6.
        tensors[f"{name}.weight_shape"] = torch.tensor([outputs, inputs])
    return tensors


def gaussian_block(dtype: torch.dtype, scheme: str) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """One block as `garfish quantize` writes it, and its quantization config. `scheme` may have options."""
    config, prefix = llama_config(), "model.layers.0."
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dense = {
        f"{prefix}{name}.weight": (DEVIATION * torch.randn(shape, device=device)).to("cpu", dtype)
        for name, shape in layer_shapes(config["hidden_size"], config["intermediate_size"]).items()
    }
    with tempfile.TemporaryDirectory() as work:
        output = Path(work, "quantized")
        Path(work, "config.json").write_text(json.dumps(config))
        save_file(dense, Path(work, "model.safetensors"))
        command = [sys.executable, "-m", "garfish", "quantize", work, "-o", str(output), "--scheme"]
        subprocess.run([*command, *scheme.split()], check=True, capture_output=True)
        tensors = load((output / "model.safetensors").read_bytes())
        quantization = json.loads((output / "config.json").read_text())["quantization_config"]
    (group,) = quantization["config_groups"].values()
    group["targets"], quantization["ignore"] = ["Linear"], ["lm_head"]
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}, quantization


def write_model(
    config: dict[str, Any],
    layers: dict[str, torch.Tensor],
    folder: Path,
    embedding_deviation: float = DEVIATION,
) -> None:
    """To save time, the blocks all have these layers, and rows of the vocabulary repeat."""
    hidden, dtype = config["hidden_size"], getattr(torch, config["dtype"])
    norms = ("input_layernorm", "post_attention_layernorm")
    block = layers | {f"{name}.weight": torch.ones(hidden, dtype=dtype) for name in norms}
    shards = [
        {f"model.layers.{index}.{name}": tensor for name, tensor in block.items()}
        for index in range(config["num_hidden_layers"])
    ]
    rows = (torch.randn(4096, hidden) * embedding_deviation).to(dtype)
    table = rows[torch.arange(config["vocab_size"]) % len(rows)]
    norm = torch.ones(hidden, dtype=dtype)
    shards += [{"model.embed_tokens.weight": table, "model.norm.weight": norm}, {"lm_head.weight": table}]

    files: dict[str, str] = {}
    for index, shard in enumerate(shards):
        save_file(shard, folder / f"{index}.safetensors")
        files |= dict.fromkeys(shard, f"{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))


def uniform_quantization(*ignored: str) -> dict[str, Any]:
    """The config of `uniform_layers`."""
    weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": GROUP_SIZE}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", *ignored],
    }


def write_gaussian(folder: Path, scheme: str, **settings: object) -> None:
    """Writes a model of Gaussian weights in any scheme. `settings` replace those of its config."""
    config: dict[str, Any] = llama_config() | settings
    layers, quantization = gaussian_block(getattr(torch, config["dtype"]), scheme)
    write_model(config | {"quantization_config": quantization}, layers, folder)
