"""The peers that peers.py times, each made from the same dense bf16 weights."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

GROUP_SIZE = 128

Call = Callable[[], torch.Tensor]


@dataclass
class Peer:
    weights: torch.Tensor
    """What its parts stand for, in f32."""
    parts: list[torch.Tensor]
    bind: Callable[[torch.Tensor, list[torch.Tensor]], Call]
    """Makes a call from an input and a copy of the parts."""
    round_input: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.bfloat16
    takes: Callable[[int], bool] = lambda _: True
    """Whether it is timed on so many tokens."""


HUMMING_INT4 = {"dtype": "int4", "group_size": GROUP_SIZE}
HUMMING_FP4 = {"dtype": "float4e2m1"}
HUMMING_WEIGHTS: dict[str, dict[str, object]] = {
    "w4a16": HUMMING_INT4,
    "w4a8": HUMMING_INT4,
    "fp8": {"dtype": "float8e4m3"},
    "nvfp4a16": HUMMING_FP4 | {"group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "mxfp4a16": HUMMING_FP4 | {"group_size": 32, "scale_dtype": "float8e8m0"},
}


def on_fp8_grid(x: torch.Tensor) -> torch.Tensor:
    """Values in bf16 that scaling each token to FP8 leaves as they are."""
    return (x * 448 / x.abs().amax(1, keepdim=True)).to(torch.float8_e4m3fn).bfloat16()


def humming(dense: torch.Tensor, token_counts: list[int], *, scheme: str, chained: bool) -> Peer:
    """With the tiles that its own heuristic chooses."""
    from humming.forward import humming_forward
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    rounds = not scheme.endswith("a16")
    layer = HummingLayer(
        *dense.shape,
        weight_config=dict(HUMMING_WEIGHTS[scheme]),
        input_config={"dtype": "float8e4m3"} if rounds else None,
        torch_dtype=dense.dtype,
    ).cuda()
    layer.load_from_unquantized(dense)
    weights = layer.weight_schema.dequant_tensors(layer.state_dict()).float()
    layer.transform()
    # It compiles a kernel for each range that it is given.
    ranges = [
        (first, last, settings | {"use_pdl": chained})
        for first, last, settings in get_heuristics_config(layer.humming_config)
        if any(first <= tokens <= last for tokens in token_counts)
    ]
    forward = partial(
        humming_forward,
        layer.humming_config,
        locks=layer.locks,
        tuning_config=json.dumps(ranges),
        use_pdl=chained,
    )
    names = [
        name
        for name in ("weight", "weight_scale", "weight_scale_2")
        if getattr(layer, name, None) is not None
    ]
    return Peer(
        weights,
        [getattr(layer, name).data for name in names],
        lambda x, parts: partial(forward, inputs=x, **dict(zip(names, parts, strict=True))),
        round_input=on_fp8_grid if rounds else torch.Tensor.bfloat16,
    )


def pytorch_int4(dense: torch.Tensor, _: list[int]) -> Peer:
    """`_weight_int4pack_mm`. Its time grows with every eight tokens, so it is timed on few."""
    groups = dense.float().unflatten(1, (-1, GROUP_SIZE))
    scales = (groups.abs().amax(2, keepdim=True) / 7).bfloat16()
    levels = (groups / scales).round().clamp(-8, 7)
    codes = (levels + 8).flatten(1).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).contiguous(), 8)
    scales_and_offsets = torch.cat([scales, torch.zeros_like(scales)], 2).transpose(0, 1).contiguous()
    return Peer(
        (levels * scales).flatten(1),
        [packed, scales_and_offsets],
        lambda x, parts: partial(torch._weight_int4pack_mm, x, parts[0], GROUP_SIZE, parts[1]),
        takes=lambda tokens: tokens <= 128,
    )


def cublas_fp8(dense: torch.Tensor, _: list[int], *, scale_per: str, fast_accumulation: bool = False) -> Peer:
    """On input that is already FP8, with a scale for all of it, for each token, or for each group of one."""
    n, k = dense.shape
    rows, columns = {"tensor": (n, k), "output": (1, k), "block": (GROUP_SIZE, GROUP_SIZE)}[scale_per]
    blocks = dense.float().reshape(n // rows, rows, k // columns, columns)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    multiply = partial(torch._scaled_mm, out_dtype=dense.dtype, use_fast_accum=fast_accumulation)

    def bind(x: torch.Tensor, parts: list[torch.Tensor]) -> Call:
        ones = torch.ones(k // columns, 1 if scale_per == "tensor" else len(x), device=x.device)
        return partial(multiply, x, parts[0].T, ones.T, parts[1].T)

    return Peer(
        (codes.float() * scales).reshape(n, k),
        [codes.reshape(n, k), scales.reshape(n // rows, k // columns)],
        bind,
        round_input=lambda x: x.to(torch.float8_e4m3fn),
        takes=lambda tokens: scale_per != "block" or tokens % 4 == 0,  # cuBLASLt takes no others.
    )


MakePeer = Callable[[torch.Tensor, list[int]], Peer]


def peers_of(scheme: str, scale_per: str) -> dict[str, MakePeer]:
    peers: dict[str, MakePeer] = {}
    if scale_per == "output":  # HUMMING_WEIGHTS has no other FP8 scales.
        peers["Humming"] = partial(humming, scheme=scheme, chained=False)
        peers["Humming, chained"] = partial(humming, scheme=scheme, chained=True)
    if scheme == "w4a16":
        peers["PyTorch int4"] = pytorch_int4
        peers["cuBLASLt FP8"] = partial(cublas_fp8, scale_per="tensor", fast_accumulation=True)
    if scheme == "fp8":
        peers["cuBLASLt FP8"] = partial(cublas_fp8, scale_per=scale_per)
    return peers
