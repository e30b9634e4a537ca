"""The peers that sweep.py times, each made from the same dense bf16 weights."""

import functools
import importlib.util
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from contenders import (
    DEVICE,
    FP8,
    GROUP_SIZE,
    MOST_FP8_WEIGHTS_ERROR,
    Contender,
    Library,
    Parts,
    Problem,
    Variant,
    as_fp8,
    on_fp8_grid,
    unit_scales,
)
from sweep_report import launched

HUMMING_INT4 = {"dtype": "int4", "group_size": GROUP_SIZE}
HUMMING_WEIGHTS: dict[str, dict[str, object]] = {
    "w4a16": HUMMING_INT4,
    "w4a8": HUMMING_INT4,
    "w4a8-fast": HUMMING_INT4,
    "fp8": {"dtype": "float8e4m3"},
    "mxfp4a16": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}


def _humming_schemas(problem: Problem) -> list[object]:
    """Those of the weights and of the input."""
    from humming.schema import BaseInputSchema, BaseWeightSchema

    scheme, method = problem.scheme, {"quant_method": "humming"}
    if scheme.group_outputs != 1:
        raise ValueError("it is timed only on scales that outputs do not share")
    zero_points = {"has_zero_point": scheme.zero_kind == "point"}
    input_type = {"dtype": "bfloat16" if scheme.input_rounding == "none" else "float8e4m3"}
    return [
        BaseWeightSchema.from_config(HUMMING_WEIGHTS[scheme.name] | zero_points | method),
        BaseInputSchema.from_config(input_type | method),
    ]


def _humming_tile(config: object, tokens: int, is_chained: bool) -> dict[str, Any]:
    """What a layer of Humming's chooses when left to itself."""
    from humming.tune import get_heuristics_config

    tile: dict[str, Any] = next(tile for _, last, tile in get_heuristics_config(config) if tokens <= last)
    return tile | {"use_pdl": is_chained}


def _compile_humming(problem: Problem) -> None:
    from humming.kernel.humming import HummingKernel
    from humming.transform import prepare_layer_config

    os.environ["HUMMING_MAX_PARALLEL_BUILD_WORKERS"] = "2"  # There is a process for every two cores.
    shape = (problem.outputs, problem.inputs)
    config = prepare_layer_config(*shape, *_humming_schemas(problem), torch_dtype=torch.bfloat16)
    ranges = [
        (tokens - 1, tokens, _humming_tile(config, tokens, is_chained))
        for tokens in problem.token_counts
        for is_chained in problem.chainings
    ]
    HummingKernel.prepare_kernels(config.to_str(), None, json.dumps(ranges))


def _humming(problem: Problem, dense: torch.Tensor) -> Contender:
    from humming.forward import humming_forward
    from humming.layer import HummingLayer

    with torch.device(DEVICE):
        layer = HummingLayer(*dense.shape, *_humming_schemas(problem), torch_dtype=dense.dtype)
    layer.load_from_unquantized(dense)
    weights = layer.weight_schema.dequant_tensors(layer.state_dict()).float()
    layer.transform()
    names = ("weight", "weight_scale", "weight_scale_2", "zero_point")
    named = {name: part.data for name in names if (part := getattr(layer, name, None)) is not None}

    def variant(x: torch.Tensor, is_chained: bool) -> Variant:
        tile = _humming_tile(layer.humming_config, len(x), is_chained)
        forward = partial(
            humming_forward,
            layer.humming_config,
            inputs=x,
            locks=layer.locks,
            tuning_config=json.dumps([[0, 2**30, tile]]),
            use_pdl=is_chained,
        )
        tactic = "x".join(map(str, tile["block_shape"]))
        return Variant(lambda parts: forward(**dict(zip(named, parts, strict=True))), tactic)

    return Contender(
        weights,
        list(named.values()),
        lambda x: {launched("Humming", each): variant(x, each) for each in problem.chainings},
        torch.Tensor.bfloat16 if problem.scheme.input_rounding == "none" else on_fp8_grid,
    )


def _cublas(_: Problem, dense: torch.Tensor) -> Contender:
    return Contender(
        dense.float(), [dense], lambda x: {"cuBLASLt bf16": Variant(lambda parts: x @ parts[0].T)}
    )


def _quantize_to_fp8(dense: torch.Tensor, rows: int, columns: int) -> tuple[torch.Tensor, Parts]:
    """What the weights become, and their codes and the scales of blocks of that size."""
    blocks = dense.float().unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = as_fp8(blocks / scales)
    return (codes.float() * scales).view_as(dense), [codes.view_as(dense), scales[:, 0, :, 0].contiguous()]


def _cublas_fp8(problem: Problem, dense: torch.Tensor) -> Contender:
    """On input that is FP8 already, with f32 sums."""
    rounding = problem.scheme.input_rounding
    blocks = {"fp8_per_token": (1, problem.inputs), "fp8_per_group": (GROUP_SIZE, GROUP_SIZE)}
    if problem.scheme.name != "fp8":
        raise ValueError("it is timed only on FP8 weights")
    product = partial(torch._scaled_mm, out_dtype=dense.dtype, use_fast_accum=False)

    def variants(x: torch.Tensor) -> dict[str, Variant]:
        if rounding == "fp8_per_group" and len(x) % 4 != 0:
            return {}  # cuBLASLt refuses those.
        scales = unit_scales(x, rounding)
        return {"cuBLASLt FP8": Variant(lambda parts: product(x, parts[0].T, scales, parts[1].T))}

    return Contender(*_quantize_to_fp8(dense, *blocks[rounding]), variants, as_fp8)


def _deep_gemm_variant(x: torch.Tensor, outputs: int, is_chained: bool) -> Variant:
    import deep_gemm

    scales, y = unit_scales(x, "fp8_per_group"), x.new_empty(len(x), outputs, dtype=torch.bfloat16)

    def multiply(parts: Parts) -> torch.Tensor:
        deep_gemm.set_pdl(is_chained)
        deep_gemm.fp8_gemm_nt((x, scales), parts, y, disable_ue8m0_cast=True)
        return y

    return Variant(multiply)


def _compile_deep_gemm(problem: Problem) -> None:
    """It compiles a kernel only when it is to run it."""
    outputs, inputs = problem.outputs, problem.inputs
    codes = torch.empty(outputs, inputs, dtype=FP8, device=DEVICE)
    scales = torch.empty(outputs // GROUP_SIZE, inputs // GROUP_SIZE, device=DEVICE)
    for tokens in problem.token_counts:
        _deep_gemm_variant(codes.new_empty(tokens, inputs), outputs, False).multiply([codes, scales])
    torch.cuda.synchronize()


def _deep_gemm(problem: Problem, dense: torch.Tensor) -> Contender:
    def variants(x: torch.Tensor) -> dict[str, Variant]:
        return {
            launched("DeepGEMM", each): _deep_gemm_variant(x, len(dense), each) for each in problem.chainings
        }

    return Contender(*_quantize_to_fp8(dense, GROUP_SIZE, GROUP_SIZE), variants, as_fp8)


def _quantize_to_int4(dense: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Levels from -8 to 7 as [N,G,128], and scales of bf16 as [N,G]."""
    groups = dense.float().unflatten(1, (-1, GROUP_SIZE))
    scales = (groups.abs().amax(2) / 7.5).bfloat16()
    return (groups / scales[..., None]).round().clamp(-8, 7).to(torch.int8), scales


def _dequantize(levels: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (levels * scales.float()[..., None]).flatten(1)


def _pack_words(codes: torch.Tensor) -> torch.Tensor:
    """[K/8,N] of int32, column-major, with the first code in the lowest bits."""
    low, high = codes[..., ::2], codes[..., 1::2]
    return ((low & 15) | (high << 4)).flatten(1).view(torch.uint8).view(torch.int32).T


@functools.cache
def _load_vllm_kernels() -> None:
    """Into `torch.ops._C`. Importing vLLM would do that too, but takes longer than timing them."""
    package = importlib.util.find_spec("vllm")
    if package is None or package.origin is None:
        raise ImportError("vLLM is not installed")
    torch.ops.load_library(Path(package.origin).with_name("_C_stable_libtorch.abi3.so"))


def _marlin(problem: Problem, dense: torch.Tensor) -> Contender:
    """With vLLM's defaults: partial sums are added in f32, without atomics."""
    _load_vllm_kernels()
    uint4b8 = 1125899907892224  # vLLM's number for codes of 4 bits whose zero is 8.
    outputs, inputs = problem.outputs, problem.inputs
    levels, scales = _quantize_to_int4(dense)
    packed = torch.ops._C.gptq_marlin_repack(_pack_words(levels + 8).contiguous(), inputs, outputs, 4)
    permuted_scales = scales.T.reshape(-1, 8, 8).mT.reshape(-1, outputs)
    locks = dense.new_zeros(4096, dtype=torch.int32)

    def multiply(x: torch.Tensor, parts: Parts) -> torch.Tensor:
        operands = (x, None, parts[0], None, parts[1], None, None, locks, uint4b8, len(x), outputs, inputs)
        return torch.ops._C.marlin_gemm(
            *operands, use_atomic_add=False, use_fp32_reduce=True, is_zp_float=False
        )

    parts = [packed, permuted_scales]
    return Contender(_dequantize(levels, scales), parts, lambda x: {"Marlin": Variant(partial(multiply, x))})


def _cutlass_w4a8(_: Problem, dense: torch.Tensor) -> Contender:
    """vLLM's, after its kernel that rounds each token. A scale is a group's FP8 factor times an output's."""
    _load_vllm_kernels()
    kernels = torch.ops._C
    levels, scales = _quantize_to_int4(dense)
    output_scales = scales.float().amax(1, keepdim=True) * 8 / 448  # Then the level -8 just fits FP8.
    group_scales = as_fp8(scales / output_scales)
    parts = [
        kernels.cutlass_encode_and_reorder_int4b(_pack_words(levels)),
        kernels.cutlass_pack_scale_fp8(group_scales.T.contiguous()),
        output_scales,
    ]

    def variants(x: torch.Tensor) -> dict[str, Variant]:
        rounded, token_scales = torch.empty_like(x, dtype=FP8), x.new_empty(len(x), 1, dtype=torch.float32)

        def multiply(parts: Parts) -> torch.Tensor:
            kernels.dynamic_per_token_scaled_fp8_quant(rounded, x, token_scales, None)
            return kernels.cutlass_w4a8_mm(
                rounded, *parts[:2], GROUP_SIZE, parts[2], token_scales, None, None
            )

        return {"CUTLASS W4A8": Variant(multiply)}

    weights = _dequantize(levels, group_scales.float() * output_scales)
    return Contender(weights, parts, variants, on_fp8_grid, MOST_FP8_WEIGHTS_ERROR)


PEERS = {
    "humming": Library(_humming, _compile_humming),
    "cublas": Library(_cublas),
    "cublas-fp8": Library(_cublas_fp8),
    "deep-gemm": Library(_deep_gemm, _compile_deep_gemm),
    "marlin": Library(_marlin),
    "cutlass-w4a8": Library(_cutlass_w4a8),
}
