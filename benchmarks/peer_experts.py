"""Garfish and the peers that experts.py times. A peer's kernels are launched in the order that vLLM uses."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peer_layers import HUMMING_WEIGHTS
from random_experts import Layer, Routing, Stack
from torch.utils.dlpack import to_dlpack

import garfish

Parts = Sequence[torch.Tensor]
Forward = Callable[[Parts, torch.Tensor, Routing], torch.Tensor]
"""Takes a copy of the parts, x and the routing, and gives y."""


@dataclass
class Peer:
    parts: Parts
    variants: Callable[[int], dict[str, Forward]]
    """Its ways to run so many tokens, by name."""


def garfish_experts(layer: Layer, _: Sequence[int], has_zero_points: bool = False) -> Peer:
    """Untuned. Its first kernel waits for the call before to end, as it would for an ordinary kernel."""

    def weights(stack: Stack, index: int) -> garfish.Weights:
        scales = stack.scales[index]
        scales = scales.view(torch.uint8) if scales.itemsize == 1 else scales
        if has_zero_points:  # They are the middle code, so the weights stay those of the peers.
            scheme, zeros = garfish.Scheme("w4a16", zero_kind="point"), torch.full_like(scales, 8).byte()
            return garfish.Weights(scheme, stack.codes[index], scales=scales, zeros=zeros)
        return garfish.Weights(layer.format.scheme, stack.codes[index], scales=scales, stream=0)

    experts = [
        garfish.Expert(weights(layer.up, index).with_gate(garfish.Gate()), weights(layer.down, index))
        for index in range(layer.shape.experts)
    ]
    mixture = garfish.Mixture(layer.shape.experts, layer.shape.top_k)
    spec = garfish.ExpertsSpec.of(garfish.ExpertWeights(mixture, experts), "bf16")
    packed = torch.empty(spec.packed_size, dtype=torch.uint8, device=layer.device)
    for index, expert in enumerate(experts):
        garfish.pack_expert(expert, spec, index, packed)
    plan = garfish.Experts.of_spec(spec, layer.device, dependent_launch=False)

    def forward(parts: Parts, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        y, workspace = torch.empty_like(x), x.new_empty(plan.workspace_size(len(x)), dtype=torch.uint8)
        plan.with_buffer(to_dlpack(parts[0]))(
            *map(to_dlpack, (x, *routing)),
            out=to_dlpack(y),
            workspace=to_dlpack(workspace),
            stream=torch.cuda.current_stream().cuda_stream,
        )
        return y

    return Peer([packed], lambda _: {"": forward})


def triton(layer: Layer, _: Sequence[int]) -> Peer:
    """vLLM's kernel, with the tiles of its rule of thumb, and of each table that it has for a Hopper GPU."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers import fused_moe
    from vllm.model_executor.layers.fused_moe.fused_moe import (
        _prepare_expert_assignment,
        get_default_config,
        invoke_fused_moe_triton_kernel,
    )
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
    from vllm.triton_utils import tl

    count, top_k, hidden, width, _name = layer.shape
    block, fp8 = [128, 128], torch.float8_e4m3fn
    types = {"use_int8_w8a8": False, "use_int8_w8a16": False, "use_int4_w4a16": False, "use_fp8_w8a8": True}

    def forward(tiles: dict[str, int], parts: Parts, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        def product(rows: Parts, codes: torch.Tensor, scales: torch.Tensor, is_down: bool) -> torch.Tensor:
            result = x.new_empty(len(x), top_k, codes.shape[1])
            invoke_fused_moe_triton_kernel(
                *(rows[0], codes.view(fp8), result, rows[1], scales, routing.weights, *blocks),
                mul_routed_weight=is_down,
                top_k=1 if is_down else top_k,
                config=tiles,
                compute_type=tl.bfloat16,
                per_channel_quant=False,
                block_shape=block,
                **types,
            )
            return result

        rounded, y = per_token_group_quant_fp8(x, 128, use_ue8m0=False), torch.empty_like(x)
        blocks = _prepare_expert_assignment(routing.ids, tiles, len(x), top_k, count, None, block_shape=block)
        inner = product(rounded, parts[0], parts[1], is_down=False).flatten(0, 1)
        rounded = ops.silu_and_mul_per_block_quant(inner, group_size=128, quant_dtype=fp8)
        ops.moe_sum(product(rounded, parts[2], parts[3], is_down=True), y)
        return y

    pattern = f"E={count},N={width},device_name=NVIDIA_H[12]00*,dtype=fp8_w8a8,block_shape=?128,128?.json"
    files = sorted(Path(fused_moe.__file__).with_name("configs").glob(pattern))
    tables = {file.name.split(",")[2].split("=")[1]: json.loads(file.read_text()) for file in files}

    def variants(tokens: int) -> dict[str, Forward]:
        choices = {"default": get_default_config(tokens, count, width, hidden, top_k, "fp8_w8a8", block)}
        for gpu, table in tables.items():
            choices[gpu] = table[min(filter(str.isdigit, table), key=lambda size: abs(int(size) - tokens))]
        return {name: partial(forward, tiles) for name, tiles in choices.items()}

    return Peer([*layer.up, *layer.down], variants)


class _HummingProduct:
    """One projection of every expert."""

    def __init__(self, layer: Layer, stack: Stack) -> None:
        from humming.layer import HummingLayer

        fp8 = {"dtype": "float8e4m3", "group_size": 128}
        is_fp8, (count, outputs, row_bytes) = layer.format_name == "fp8", stack.codes.shape
        with torch.device(layer.device):
            module = HummingLayer(
                outputs,
                row_bytes * 8 // layer.format.bits,
                fp8 | {"group_size_n": 128} if is_fp8 else dict(HUMMING_WEIGHTS[layer.format.scheme.name]),
                fp8 if is_fp8 else None,
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
                num_experts=count,
                torch_dtype=torch.bfloat16,
            )
        module.weight.data = stack.codes.view(torch.int32)
        module.weight_scale.data = stack.scales.view(module.weight_scale.dtype)
        module.transform()
        names = ("weight", "weight_scale", "weight_scale_2")
        self.parts = {name: part.data for name in names if (part := getattr(module, name, None)) is not None}
        self.config, self.locks, self.outputs = module.humming_config, module.locks, outputs

    def settings(self, routes: int, kind: str, is_chained: bool) -> tuple[int, dict[str, str]]:
        """The rows of the tile that its own heuristic chooses, and the arguments that ask for that tile."""
        from humming.tune import get_heuristics_config

        tile = dict(get_heuristics_config(self.config, shape_m=routes, gemm_type=kind))
        tile |= {"use_pdl": True} if is_chained else {}
        compute = {"gemm_type": kind, "use_f16_accum": False, "use_batch_invariant": False}
        texts = {"compute_config": json.dumps(compute), "tuning_config": json.dumps([[0, 2**30, tile]])}
        return tile["block_shape"][0], texts

    def __call__(
        self, parts: Parts, x: torch.Tensor, routes: int, before: dict[str, Any], **arguments: object
    ) -> torch.Tensor:
        """`before` is for the kernel that rounds, activates or reorders x, which only runs if needed."""
        from humming.forward import humming_forward, may_process_input

        rows, group_scales, _ = may_process_input(self.config, x, **before)
        return humming_forward(
            self.config,
            inputs=rows,
            input_scale=group_scales,
            outputs=x.new_empty(routes, self.outputs),
            locks=self.locks,
            valid_shape_m=routes,
            **dict(zip(self.parts, parts, strict=True)) | arguments,
        )


def humming(layer: Layer, token_counts: Sequence[int]) -> Peer:
    """Indexed, as vLLM calls it on one GPU; the same with dependent launch; and on rows copied into order."""
    from humming.kernel.humming import HummingKernel
    from humming.ops.utils import init_humming_launcher
    from vllm.model_executor.layers.fused_moe import moe_permute_unpermute as permuting
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum
    from vllm.model_executor.layers.quantization.utils.humming.activation import get_humming_activation

    up, down = _HummingProduct(layer, layer.up), _HummingProduct(layer, layer.down)
    count, top_k, split = layer.shape.experts, layer.shape.top_k, len(up.parts)
    swiglu = get_humming_activation(MoEActivation.SILU)
    row_dtype = torch.float8_e4m3fn if layer.format_name == "fp8" else torch.bfloat16
    scratch = permuting.MoEPermuteScratch(count, count, torch.device(layer.device))
    scratch.reserve(max(token_counts) * top_k)

    def indexed(is_chained: bool, parts: Parts, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        routes, before = routing.ids.numel(), {"use_pdl": is_chained or None}
        (up_rows, for_up), (down_rows, for_down) = (
            each.settings(routes, "indexed", is_chained) for each in (up, down)
        )
        names = ("sorted_ids", "expert_ids", "num_tokens_padded")
        blocks = {
            rows: dict(zip(names, moe_align_block_size(routing.ids, rows, count), strict=True))
            for rows in {up_rows, down_rows}
        }
        inner = up(parts[:split], x, routes, before, top_k=top_k, **for_up | blocks[up_rows])
        rows = down(parts[split:], inner, routes, before | swiglu, top_k=1, **for_down | blocks[down_rows])
        y = torch.empty_like(x)
        moe_fused_mul_sum(rows.view(len(x), top_k, -1), routing.weights, y, topk_ids=routing.ids)
        return y

    def grouped(parts: Parts, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        routes, y = routing.ids.numel(), torch.empty_like(x)
        for_up, for_down = (each.settings(routes, "grouped_contiguous", True)[1] for each in (up, down))
        starts, places = permuting.moe_prepare_scatter(routing.ids, None, scratch)
        before = {"use_pdl": True, "num_valid_tokens": starts[-1:]}
        ordered = x.new_empty(routes, x.shape[1], dtype=row_dtype)
        scatter = {"layout": "scatter", "scatter_idx": places, "outputs": ordered}
        inner = up(parts[:split], x, routes, before | scatter, expert_layout=starts, **for_up)
        rows = down(parts[split:], inner, routes, before | swiglu, expert_layout=starts, **for_down)
        permuting.moe_unpermute(y, rows, routing.weights, places.flatten(), starts)
        return y

    def ways(tokens: int) -> dict[str, tuple[str, bool]]:
        """Sorting the rows takes too many launches for few tokens."""
        few = {"indexed": ("indexed", False), "indexed, chained": ("indexed", True)}
        return few | ({"grouped, chained": ("grouped_contiguous", True)} if tokens >= 64 else {})

    def variants(tokens: int) -> dict[str, Forward]:
        return {
            name: partial(indexed, is_chained) if kind == "indexed" else grouped
            for name, (kind, is_chained) in ways(tokens).items()
        }

    init_humming_launcher()
    kernels = {
        (product.config.to_str(), *product.settings(tokens * top_k, *way)[1].values())
        for tokens in token_counts
        for way in ways(tokens).values()
        for product in (up, down)
    }
    with ThreadPoolExecutor(4) as threads:  # A kernel that fails to compile fails again in its first call.
        for texts in kernels:
            threads.submit(partial(HummingKernel.prepare_kernels, *texts, 0))
    return Peer([*up.parts.values(), *down.parts.values()], variants)


MakePeer = Callable[[Layer, Sequence[int]], Peer]

# Each with the formats that it takes.
PEERS: dict[str, tuple[MakePeer, set[str]]] = {
    "garfish": (garfish_experts, {"int4", "mxfp4", "fp8"}),
    "garfish-zero-points": (partial(garfish_experts, has_zero_points=True), {"int4"}),
    "humming": (humming, {"int4", "mxfp4", "fp8"}),
    "triton": (triton, {"fp8"}),
}
