"""Reads one expert from the parameters in which vLLM's own methods have loaded and sharded them all."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQMoEMethod
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQMoEMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4,
    compressed_tensors_moe_w8a8_fp8,
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod, PackedMxfp4MoEMethod

from garfish import Scheme, Weights
from garfish.vllm import _internals
from garfish.vllm._storage import fp8_group_rounding, unpack_fields, weights_from

UP, DOWN = "w13", "w2"

_FP8_BLOCK = 128
_AWQ_FIELD_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]

Parts = dict[str, torch.Tensor]


class Format(NamedTuple):
    scheme: Scheme
    suffixes: tuple[str, ...]
    """Those of the names of a projection's large parameters, with the codes first."""
    arrange: Callable[..., Parts]
    """Takes the scheme and an expert's part of each, and gives the arrays of `Weights`."""
    is_gpt_oss: bool = False
    """Its rows alternate between the gate and the up projection, and its shards are whole groups."""

    def parameter_names(self) -> list[str]:
        return [f"{side}_{suffix}" for side in (UP, DOWN) for suffix in self.suffixes]

    def read(self, layer: torch.nn.Module, side: str, index: int, inputs: int) -> Weights:
        def own(suffix: str) -> torch.Tensor:
            return getattr(layer, f"{side}_{suffix}").data[index]

        parts = self.arrange(self.scheme, *map(own, self.suffixes))
        if _internals.has_expert_bias(layer, f"{side}_bias"):
            parts["bias"] = own("bias")
        if self.is_gpt_oss and side == UP:
            parts = {name: torch.cat((part[0::2], part[1::2])) for name, part in parts.items()}
        # The sign of a scale cancels, and vLLM's dummy weights have either.
        input_scale = abs(own("input_scale").item()) if self.scheme.input_rounding == "fp8_static" else 1
        return weights_from(self.scheme, parts.pop("codes"), inputs, input_scale, **parts)


def format_of(method: Any) -> Format:  # noqa: ANN401
    """Raises a ValueError that says why, if Garfish cannot read what this method of vLLM's loads."""
    if (describe := _DESCRIBERS.get(type(method))) is None:
        raise ValueError(f"it does not read the weights of {type(method).__name__}")
    return describe(method)


def _by_output(scheme: Scheme, codes: torch.Tensor, scales: torch.Tensor, *zeros: torch.Tensor) -> Parts:
    parts = {"codes": codes, "scales": scales}
    for words in zeros:  # Each holds the zero points of consecutive outputs.
        parts["zeros"] = unpack_fields(words.T, 8 if scheme.name == "w8a16" else 4, len(codes)).T
    return parts


def _by_input(scheme: Scheme, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> Parts:
    return {"codes": codes.T, "scales": scales.T}  # GPTQ stores the zero points of symmetric weights too.


def _from_awq(scheme: Scheme, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> Parts:
    def rows_of_outputs(words: torch.Tensor) -> torch.Tensor:
        fields = unpack_fields(words, 4, scales.shape[1]).unflatten(1, (-1, 8))
        return fields[..., _AWQ_FIELD_OF_OUTPUT].flatten(1).T

    fields = rows_of_outputs(codes)
    pairs = fields[:, 0::2] | fields[:, 1::2] << 4
    return {"codes": pairs, "scales": scales.T, "zeros": rows_of_outputs(zeros)}


def _with_scale_for_each_output(scheme: Scheme, codes: torch.Tensor, scales: torch.Tensor) -> Parts:
    """The gate and the up projection may have one scale each, which this keeps without rounding again."""
    return {
        "codes": codes,
        "scales": scales.reshape(-1, 1).repeat_interleave(len(codes) // scales.numel(), 0),
    }


def _integers(bits: int, group_size: int, has_zeros: bool) -> Scheme:
    if bits not in (4, 8):
        raise ValueError(f"it has no scheme of {bits} bits")
    return Scheme(
        f"w{bits}a16", group_size=max(group_size, 0), zero_kind="point" if has_zeros else "symmetric"
    )


def _compressed_integers(method: Any) -> Format:  # noqa: ANN401
    zeros = () if method.symmetric else ("weight_zero_point",)
    scheme = _integers(method.num_bits, method.group_size, not method.symmetric)
    return Format(scheme, ("weight_packed", "weight_scale", *zeros), _by_output)


def _gptq(method: Any) -> Format:  # noqa: ANN401
    config = method.quant_config
    if not config.is_sym:
        raise ValueError("GPTQ's zero points depend on a version that vLLM does not pass on")
    scheme = _integers(config.weight_bits, config.group_size, has_zeros=False)
    return Format(scheme, ("qweight", "scales", "qzeros"), _by_input)


def _awq(method: Any) -> Format:  # noqa: ANN401
    config = method.quant_config
    if not config.zero_point:
        raise ValueError("it reads AWQ only with zero points")
    return Format(_integers(4, config.group_size, has_zeros=True), ("qweight", "scales", "qzeros"), _from_awq)


def _fp8(method: Any, scales: str, is_static: bool) -> Format:  # noqa: ANN401
    if (block := method.weight_block_size) is None:
        rounding = "fp8_static" if is_static else "fp8_per_token"
        scheme = Scheme("fp8", input_rounding=rounding, group_size=0, group_outputs=1)
        return Format(scheme, ("weight", scales), _with_scale_for_each_output)
    if tuple(block) != (_FP8_BLOCK, _FP8_BLOCK) or is_static:
        raise ValueError("it takes blocks of 128 by 128, with activations that are scaled as they come")
    if method.moe.intermediate_size_per_partition % _FP8_BLOCK:
        raise ValueError("an expert's width on this rank cuts a block")
    scheme = Scheme(
        "fp8", input_rounding=fp8_group_rounding(), group_size=_FP8_BLOCK, group_outputs=_FP8_BLOCK
    )
    return Format(scheme, ("weight", scales), _by_output)


def _compressed_mxfp4(method: Any) -> Format:  # noqa: ANN401
    """Activations stay in 16 bits whatever the checkpoint asks, as in the linear layers."""
    scheme = Scheme("mxfp4a16")
    if method.moe.intermediate_size_per_partition % scheme.group_size:
        raise ValueError("an expert's width on this rank cuts a group")
    return Format(scheme, ("weight_packed", "weight_scale"), _by_output)


_DESCRIBERS: dict[type, Callable[[Any], Format]] = {
    compressed_tensors_moe_wna16.CompressedTensorsWNA16MoEMethod: _compressed_integers,
    AutoGPTQMoEMethod: _gptq,
    AutoAWQMoEMethod: _awq,
    Fp8MoEMethod: lambda method: _fp8(
        method, method.weight_scale_name, method.quant_config.activation_scheme == "static"
    ),
    compressed_tensors_moe_w8a8_fp8.CompressedTensorsW8A8Fp8MoEMethod: lambda method: _fp8(
        method, "weight_scale", method.static_input_scales
    ),
    PackedMxfp4MoEMethod: _compressed_mxfp4,
    compressed_tensors_moe_w4a4_mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod: _compressed_mxfp4,
    GptOssMxfp4MoEMethod: lambda _: Format(
        Scheme("mxfp4a16"), ("weight", "weight_scale"), _by_output, is_gpt_oss=True
    ),
}
