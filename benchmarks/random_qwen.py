"""Some blocks of a model with the shape of Qwen3-30B-A3B and random weights, as a 4-bit checkpoint."""

from pathlib import Path

import torch
from random_llama import DEVIATION, uniform_layers, uniform_quantization, write_model

HIDDEN, WIDTH, EXPERTS, HEADS, KEY_HEADS, HEAD_SIZE = 2048, 768, 128, 32, 4, 128


def write_mixture(folder: Path, blocks: int) -> None:
    config = {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "hidden_size": HIDDEN,
        "moe_intermediate_size": WIDTH,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": blocks,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
        "head_dim": HEAD_SIZE,
        "vocab_size": 151936,
        "max_position_embeddings": 8192,
        "eos_token_id": None,
        "dtype": "bfloat16",
        "quantization_config": uniform_quantization(r"re:.*mlp\.gate$"),
    }
    shapes = {
        "self_attn.q_proj": (HEADS * HEAD_SIZE, HIDDEN),
        "self_attn.k_proj": (KEY_HEADS * HEAD_SIZE, HIDDEN),
        "self_attn.v_proj": (KEY_HEADS * HEAD_SIZE, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HEADS * HEAD_SIZE),
    }
    expert = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
    for index in range(EXPERTS):
        shapes |= {f"mlp.experts.{index}.{name}": shape for name, shape in expert.items()}
    layers = uniform_layers(shapes) | {
        "mlp.gate.weight": (DEVIATION * torch.randn(EXPERTS, HIDDEN)).bfloat16(),
        "self_attn.q_norm.weight": torch.ones(HEAD_SIZE, dtype=torch.bfloat16),
        "self_attn.k_norm.weight": torch.ones(HEAD_SIZE, dtype=torch.bfloat16),
    }
    # Embeddings that outweigh what the blocks add keep the tokens apart, and so each takes its own experts.
    write_model(config, layers, folder, embedding_deviation=1)
