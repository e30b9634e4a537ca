"""The models whose stored forms are in tests/released/. They must keep their layers."""

import torch
import transformers

import garfish
import garfish.torch

SCHEMES = {
    "points": garfish.Scheme("w4a16", group_size=32, zero_kind="point"),
    "symmetric": garfish.Scheme("w4a16"),
    "offsets": garfish.Scheme("w8a16", group_size=0, zero_kind="offset"),
    "w4a8": garfish.Scheme("w4a8"),
    "blocks": garfish.Scheme("fp8", group_size=128, group_outputs=128, input_rounding="fp8_per_group"),
    "mxfp4": garfish.Scheme("mxfp4a16"),
    "dense": garfish.Scheme("bf16"),
}


def layers():
    """With random weights. Every layer takes 160 inputs, and the two in `mlp` are fused."""

    def dense(inputs=160):
        return torch.nn.Linear(inputs, 8, dtype=torch.bfloat16)

    model = torch.nn.Module()
    model.mlp = torch.nn.ModuleDict({"gate_proj": dense(), "up_proj": dense()})
    garfish.torch.quantize_(model)
    for name, scheme in SCHEMES.items():
        model.add_module(name, garfish.torch.Linear.from_linear(dense(), scheme))
    static = garfish.quantize(dense().weight.detach(), "nvfp4", input_scale=0.01)
    model.nvfp4 = garfish.torch.Linear(static, torch.bfloat16)
    ordered = garfish.quantize(dense(256).weight.detach(), SCHEMES["points"]).slice("inputs", 5, 165)
    model.ordered = garfish.torch.Linear(ordered, torch.bfloat16)
    return model


def llama():
    """With random weights."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 16}
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.1, **sizes)
    model = transformers.LlamaForCausalLM(config).bfloat16().eval()
    garfish.torch.quantize_(model)
    return model
