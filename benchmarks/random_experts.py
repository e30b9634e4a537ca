"""The layers of experts that experts.py times: their shapes, weights, routes and right results."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from garfish import Scheme


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    width: int
    four_bits: str = "int4"


MODELS = {
    "qwen3-30b-a3b": Shape(128, 8, 2048, 768),
    "gpt-oss-120b": Shape(128, 4, 2880, 2880, "mxfp4"),
    "mixtral-8x7b": Shape(8, 2, 4096, 14336),
    "deepseek-v3-tp8": Shape(256, 8, 7168, 256),
}


@dataclass(frozen=True)
class Format:
    scheme: Scheme
    levels: tuple[float, ...]
    """What each code stands for."""
    deviation: float
    """That of the levels which rounding gives to Gaussian weights."""
    scale_dtype: torch.dtype

    @property
    def bits(self) -> int:
        return round(math.log2(len(self.levels)))

    @property
    def bytes_per_weight(self) -> float:
        scale_bytes: int = self.scale_dtype.itemsize
        return self.bits / 8 + scale_bytes / (self.scheme.group_size * self.scheme.group_outputs)

    def divides(self, shape: Shape) -> bool:
        return shape.hidden % self.scheme.group_size == shape.width % self.scheme.group_size == 0


E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
E4M3 = tuple(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).tolist())
FP8_BLOCKS = Scheme("fp8", group_size=128, group_outputs=128, input_rounding="fp8_per_group")
FORMATS = {
    "int4": Format(Scheme("w4a16"), tuple(range(-8, 8)), 2.7, torch.bfloat16),
    "mxfp4": Format(Scheme("mxfp4a16"), (*E2M1, *(-level for level in E2M1)), 2.4, torch.float8_e8m0fnu),
    "fp8": Format(FP8_BLOCKS, E4M3, 110, torch.float32),
}


class Stack(NamedTuple):
    """One projection of every expert."""

    codes: torch.Tensor
    """[E,N,bytes], with the first of two codes in the low half of a byte."""
    scales: torch.Tensor


class Routing(NamedTuple):
    ids: torch.Tensor
    weights: torch.Tensor


class Layer:
    """SwiGLU experts with no biases, whose weights are the same in every process."""

    def __init__(self, shape: Shape, format_name: str, device: str) -> None:
        self.shape, self.format_name, self.format = shape, format_name, FORMATS[format_name]
        self.device, self._levels = device, torch.tensor(self.format.levels, device=device).float()
        torch.manual_seed(1)
        self.up = self._random_stack(2 * shape.width, shape.hidden)
        self.down = self._random_stack(shape.hidden, shape.width)

    def _random_stack(self, outputs: int, inputs: int) -> Stack:
        form, count = self.format, self.shape.experts
        levels, codes_of_levels = self._levels.sort()
        finite = sum(map(math.isfinite, form.levels))  # NaN is sorted last.
        midpoints = (levels[: finite - 1] + levels[1:finite]) / 2
        stack = torch.empty(count, outputs, inputs * form.bits // 8, dtype=torch.uint8, device=self.device)
        for expert in stack:
            values = form.deviation * torch.randn(outputs, inputs, device=self.device)
            codes = codes_of_levels.byte()[torch.bucketize(values, midpoints, out_int32=True)]
            expert.copy_(codes if form.bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4)
        groups = (count, outputs // form.scheme.group_outputs, inputs // form.scheme.group_size)
        scales = (0.7 + torch.rand(groups, device=self.device)) / form.deviation / inputs**0.5
        return Stack(stack, scales.to(form.scale_dtype))

    def _values(self, stack: Stack, index: int) -> torch.Tensor:
        codes, scales = stack.codes[index], stack.scales[index].float()
        if self.format.bits == 4:
            codes = torch.stack((codes & 15, codes >> 4), -1).flatten(1)
        groups = self._levels[codes.int()].view(
            len(scales), -1, scales.shape[1], self.format.scheme.group_size
        )
        return (groups * scales[:, None, :, None]).view(codes.shape)

    def expected(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        """In f32. Every row goes through every expert, so that the host need not wait for the routing."""
        x, y = x.float(), torch.zeros_like(x, dtype=torch.float32)
        for index in range(self.shape.experts):
            gate, up = (x @ self._values(self.up, index).T).chunk(2, 1)
            shares = (routing.weights * (routing.ids == index)).sum(1, keepdim=True)
            y += shares * (torch.nn.functional.silu(gate) * up) @ self._values(self.down, index).T
        return y


def random_routing(shape: Shape, tokens: int, generator: torch.Generator) -> Routing:
    """On the CPU. All experts are equally likely."""
    ids = torch.rand(tokens, shape.experts, generator=generator).topk(shape.top_k).indices.int()
    return Routing(ids, torch.randn(ids.shape, generator=generator).softmax(1))
