"""Small mixtures of experts with random codes, and what their layers should give."""

import json
from dataclasses import dataclass

import torch
from checkpoint_formats import fp4
from safetensors.torch import save_file
from torch.nn.functional import silu

BLOCK, HIDDEN, VOCABULARY = "model.layers.0", 256, 256
CONFIG = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}


def swiglu(gate, up):
    return silu(gate) * up


def gpt_oss_gate(gate, up):
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


@dataclass
class Mlp:
    inner: list
    """The gate, if there is one, and the up projection."""
    down: torch.Tensor
    biases: tuple = (0, 0, 0)

    def __call__(self, x, formula=swiglu, round_input=torch.Tensor.double):
        outputs = [round_input(x) @ matrix.T + bias for matrix, bias in zip(self.inner, self.biases)]  # noqa: B905
        return round_input(formula(*outputs).to(x.dtype)) @ self.down.T + self.biases[-1]

    def shard(self, rank, ranks):
        return Mlp([matrix.chunk(ranks)[rank] for matrix in self.inner], self.down.chunk(ranks, 1)[rank])


def random_mlp(checkpoint_format, prefix, width, tensors, inner=("gate", "up")):
    """Adds its tensors to `tensors`."""
    matrices = []
    for name, shape in (dict.fromkeys(inner, (width, HIDDEN)) | {"down": (HIDDEN, width)}).items():
        parts, weights = checkpoint_format.layer(*shape, checkpoint_format.dtype)
        tensors |= {f"{prefix}.{name}_proj.{part}": tensor.contiguous() for part, tensor in parts.items()}
        matrices.append(weights)
    return Mlp(matrices[:-1], matrices[-1])


def mixed(experts, x, ids, weights, *arguments):
    """`experts` is by id, and those that it lacks add nothing."""
    x, ids, weights = x.cpu(), ids.cpu(), weights.cpu().double()
    return sum(
        (weights * (ids == index)).sum(1, keepdim=True) * expert(x, *arguments)
        for index, expert in experts.items()
    )


def _write(folder, config, tensors, dtype):
    norms = ("model.norm", f"{BLOCK}.input_layernorm", f"{BLOCK}.post_attention_layernorm")
    tensors |= {f"{name}.weight": torch.ones(HIDDEN, dtype=dtype) for name in norms}
    tensors["model.embed_tokens.weight"] = torch.randn(VOCABULARY, HIDDEN).to(dtype)
    tensors["lm_head.weight"] = (torch.randn(VOCABULARY, HIDDEN) / 8).to(dtype)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | config | {"dtype": str(dtype).split(".")[1]}))
    save_file(tensors, folder / "model.safetensors")


class Qwen:
    """Writes Qwen3-MoE with one block. vLLM's code for it also takes a shared expert."""

    def __init__(self, folder, checkpoint_format, seed=0, top_k=2, width=256, has_shared=False):
        torch.manual_seed(seed)
        dtype, tensors, count, mlp = checkpoint_format.dtype, {}, 5, f"{BLOCK}.mlp"
        self.experts = {
            index: random_mlp(checkpoint_format, f"{mlp}.experts.{index}", width, tensors)
            for index in range(count)
        }
        self.router = tensors[f"{mlp}.gate.weight"] = (torch.randn(count, HIDDEN) / 16).to(dtype)
        if has_shared:
            self.shared = random_mlp(checkpoint_format, f"{mlp}.shared_expert", width, tensors)
            tensors[f"{mlp}.shared_expert_gate.weight"] = torch.zeros(1, HIDDEN, dtype=dtype)
        self.dense = {
            f"{mlp}.experts.gate_up_proj": torch.stack([torch.cat(e.inner) for e in self.experts.values()]),
            f"{mlp}.experts.down_proj": torch.stack([each.down for each in self.experts.values()]),
        }
        for name in (f"{BLOCK}.self_attn.{letter}_proj" for letter in "qkvo"):
            parts, self.dense[f"{name}.weight"] = checkpoint_format.layer(HIDDEN, HIDDEN, dtype)
            tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in parts.items()}
        tensors |= {f"{BLOCK}.self_attn.{name}_norm.weight": torch.ones(128, dtype=dtype) for name in "qk"}
        excluded = {
            "ignore": ["lm_head", f"{mlp}.gate"],
            "ignored_layers": [f"{mlp}.gate"],
            "modules_to_not_convert": [f"{mlp}.gate"],
        }
        config = {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "num_experts": count,
            "num_experts_per_tok": top_k,
            "moe_intermediate_size": width,
            "shared_expert_intermediate_size": width * has_shared,
            "norm_topk_prob": True,
            "quantization_config": checkpoint_format.settings | excluded,
        }
        _write(folder, config, tensors, dtype)


class GptOss:
    """Writes one block of it. Two ranks cannot share its groups evenly, and its biases reach the clamps."""

    def __init__(self, folder, seed=0):
        torch.manual_seed(seed)
        dtype, count, width, tensors, values = torch.bfloat16, 4, 160, {}, []
        for name, (n, k) in {"gate_up_proj": (2 * width, HIDDEN), "down_proj": (HIDDEN, width)}.items():
            parts, weights = fp4(count * n, k, dtype, "mx")
            bias = (torch.randn(count, n) * (6 if name == "gate_up_proj" else 1)).to(dtype)
            tensors |= {
                f"{BLOCK}.mlp.experts.{name}_blocks": parts["weight_packed"].view(count, n, -1, 16),
                f"{BLOCK}.mlp.experts.{name}_scales": parts["weight_scale"].view(count, n, -1),
                f"{BLOCK}.mlp.experts.{name}_bias": bias,
            }
            values += [weights.view(count, n, k), bias.double()]
        self.experts = {
            index: Mlp([both[0::2], both[1::2]], down, (biases[0::2], biases[1::2], down_bias))
            for index, (both, biases, down, down_bias) in enumerate(zip(*values, strict=True))
        }
        dense = {f"self_attn.{letter}_proj": HIDDEN for letter in "qkvo"} | {"mlp.router": count}
        for name, outputs in dense.items():
            tensors[f"{BLOCK}.{name}.weight"] = (torch.randn(outputs, HIDDEN) / 16).to(dtype)
            tensors[f"{BLOCK}.{name}.bias"] = torch.randn(outputs).to(dtype)
        tensors[f"{BLOCK}.self_attn.sinks"] = torch.zeros(2, dtype=dtype)
        config = {
            "architectures": ["GptOssForCausalLM"],
            "model_type": "gpt_oss",
            "num_local_experts": count,
            "num_experts_per_tok": 2,
            "intermediate_size": width,
            "quantization_config": {"quant_method": "mxfp4"},
        }
        _write(folder, config, tensors, dtype)
