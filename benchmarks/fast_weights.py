"""Lets any device multiply the weights that Hopper's kernel for w4a8-fast does, though with exact sums."""

from pathlib import Path

import torch

import garfish.torch


def rounded_layer(layer: garfish.torch.Linear) -> garfish.torch.Linear:
    """The layer as one of FP8, with its weights rounded as docs/numerics.md says for bf16 activations."""
    weights = layer.weights()
    largest = torch.from_dlpack(weights.scales).float().abs().amax(1, keepdim=True)
    units = torch.ldexp(torch.ones_like(largest), torch.frexp(largest).exponent - 4)
    codes = (torch.from_dlpack(weights.dequantize()) / units).half().to(torch.float8_e4m3fn)
    rounded = garfish.Weights("fp8", codes.view(torch.uint8), scales=units.bfloat16(), bias=weights.bias)
    return garfish.torch.Linear(rounded, torch.bfloat16)


def round_weights(checkpoint: Path, output: Path) -> None:
    """Writes a w4a8 checkpoint of bf16 again, with every layer rounded, whatever the size of its groups."""
    model = garfish.torch.from_pretrained(checkpoint, device="cpu", fuse=False)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, garfish.torch.Linear):
            model.set_submodule(name, rounded_layer(layer))
    model.save_pretrained(output)
