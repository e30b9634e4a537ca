"""A model with the shape of Llama 3 8B and random weights, as a 4-bit checkpoint."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

GROUP_SIZE = 128
DEVIATION = 0.02  # As transformers initializes dense weights.


def llama_config(shrink: int) -> dict[str, Any]:
    """`shrink` divides every size."""
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": 4096 // shrink,
        "intermediate_size": 14336 // shrink,
        "num_hidden_layers": 32 // shrink,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256 // shrink,
        "max_position_embeddings": 8192,
        "eos_token_id": None,
        "dtype": "bfloat16",
    }


def quantized_block(hidden: int, intermediate: int) -> dict[str, torch.Tensor]:
    shapes = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (hidden // 4, hidden),
        "self_attn.v_proj": (hidden // 4, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }
    norms = ("input_layernorm", "post_attention_layernorm")
    tensors = {f"{name}.weight": torch.ones(hidden, dtype=torch.bfloat16) for name in norms}
    for name, (outputs, inputs) in shapes.items():
        signs = 2 * torch.randint(2, (outputs, inputs // GROUP_SIZE)) - 1  # The codes' mean is not 0.
        codes = torch.randint(-(2**31), 2**31, (outputs, inputs // 8), dtype=torch.int32)
        tensors[f"{name}.weight_packed"] = codes
        tensors[f"{name}.weight_scale"] = (signs * DEVIATION / 4.6).bfloat16()  # Their deviation is 4.6.
        tensors[f"{name}.weight_shape"] = torch.tensor([outputs, inputs])
    return tensors


def write_checkpoint(shrink: int, folder: Path) -> None:
    """Writes symmetric compressed-tensors. To save time, blocks and rows of the vocabulary repeat."""
    config = llama_config(shrink)
    hidden = config["hidden_size"]
    block = quantized_block(hidden, config["intermediate_size"])
    shards = [
        {f"model.layers.{index}.{name}": tensor for name, tensor in block.items()}
        for index in range(config["num_hidden_layers"])
    ]
    rows = (torch.randn(4096, hidden) * DEVIATION).bfloat16()
    table = rows[torch.arange(config["vocab_size"]) % len(rows)]
    norm = torch.ones(hidden, dtype=torch.bfloat16)
    shards += [{"model.embed_tokens.weight": table, "model.norm.weight": norm}, {"lm_head.weight": table}]

    files: dict[str, str] = {}
    for index, shard in enumerate(shards):
        save_file(shard, folder / f"{index}.safetensors")
        files |= dict.fromkeys(shard, f"{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": GROUP_SIZE}
    quantization = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
