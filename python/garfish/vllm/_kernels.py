"""Garfish as kernel classes of vLLM, whose own methods have loaded and sharded a layer's parameters."""

from collections.abc import Sequence

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels.linear import (
    CutlassW4A8LinearKernel,
    Fp8LinearLayerConfig,
    MPLinearKernel,
    MPLinearLayerConfig,
    MxFp4LinearKernel,
    MxFp4LinearLayerConfig,
    NvFp4LinearKernel,
    NvFp4LinearLayerConfig,
)
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    QuantKey,
    kFp8DynamicTensorSym,
    kFp8DynamicTokenSym,
)
from vllm.scalar_type import scalar_types

from garfish import Scheme, Weights
from garfish.torch import Operator
from garfish.vllm import _internals, _policy
from garfish.vllm._storage import fp8_group_rounding, store, unpack_fields, weights_from

Verdict = tuple[bool, str | None]


def _verdict(layers: object, reason: str | None) -> Verdict:
    if reason is not None:
        _policy.report_left(f"layers of {layers}", reason)
    return reason is None, reason


def _judge(scheme: Scheme, dtype: torch.dtype) -> Verdict:
    return _verdict(scheme, _policy.objection(scheme, dtype))


def _model_dtype() -> torch.dtype:
    return get_current_vllm_config().model_config.dtype


def _vllm_rounds_weights(config: MPLinearLayerConfig) -> bool:
    """Whether vLLM alone would run CUTLASS's W4A8, which rounds all that w4a8-fast does, and scales too."""
    kernel = CutlassW4A8LinearKernel
    return kernel.__name__ not in envs.VLLM_DISABLED_KERNELS and bool(kernel.can_implement(config)[0])


class _Kernel:
    """What the kernels of all formats share."""

    _packed_name: str
    _operator: Operator

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return True, None  # The device is judged with each layer, so that the log can name both.

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def apply_weights(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return self._operator(x, getattr(layer, self._packed_name), bias, ungated=self._operator.is_gated)

    def _store(self, layer: torch.nn.Module, weights: Weights, dtype: torch.dtype, *names: str) -> None:
        self._packed_name, self._operator = names[0], store(layer, weights, dtype, names)


class GarfishIntegerKernel(_Kernel, MPLinearKernel):
    """The W4A16, W8A16 and W4A8 layers of compressed-tensors, GPTQ, AWQ, AutoRound and ModelOpt."""

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def _scheme(config: MPLinearLayerConfig) -> Scheme | None:
        group_size = 0 if config.group_size in (-1, config.full_weight_shape[0]) else config.group_size
        if config.act_type == torch.float8_e4m3fn:
            # The type is signed, but the stored codes are not.
            names = {(scalar_types.int4, False): "w4a8-fast" if _vllm_rounds_weights(config) else "w4a8"}
        else:
            names = {
                (scalar_types.uint4b8, False): "w4a16",
                (scalar_types.uint4, True): "w4a16",
                (scalar_types.uint8b128, False): "w8a16",
                (scalar_types.uint8, True): "w8a16",
            }
        if (name := names.get((config.weight_type, config.zero_points))) is None:
            return None
        return Scheme(name, group_size=group_size, zero_kind="point" if config.zero_points else "symmetric")

    @classmethod
    def can_implement(cls, config: MPLinearLayerConfig) -> Verdict:
        if (scheme := cls._scheme(config)) is None:
            return _verdict(config.weight_type, "it has no such scheme")
        if scheme.group_size and config.partition_weight_shape[0] % scheme.group_size:
            return _verdict(scheme, "vLLM loads no scales for the part of a group that ends a row")
        return _judge(scheme, config.out_type or config.act_type)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        def by_output(name: str) -> torch.Tensor:
            parameter = getattr(layer, name)
            return parameter.data if parameter.output_dim == 0 else parameter.data.T

        config, names = self.config, [self.w_q_name, self.w_s_name]
        inputs, outputs = config.partition_weight_shape
        parts = {"scales": by_output(self.w_s_name)}
        if config.zero_points:
            names.append(self.w_zp_name)
            words = by_output(self.w_zp_name).T  # Each holds the zero points of consecutive outputs.
            parts["zeros"] = unpack_fields(words, config.weight_type.size_bits, outputs).T
        scheme = self._scheme(config)
        assert scheme is not None
        weights = weights_from(scheme, by_output(self.w_q_name), inputs, **parts)
        self._store(layer, weights, config.out_type or config.act_type, *names)


class GarfishFp8Kernel(_Kernel, LinearKernel):
    """FP8 weights with a scale for the tensor, each output or each block, and FP8 activations."""

    _rounds_activations = True

    def __init__(self, config: Fp8LinearLayerConfig, layer_param_names: Sequence[str] = ()) -> None:
        super().__init__(config)
        self._rounding = self._rounding_of(config)

    @classmethod
    def _rounding_of(cls, config: Fp8LinearLayerConfig) -> str:
        scale = config.activation_quant_key.scale
        if not cls._rounds_activations:
            return "none"
        if scale.static:
            return "fp8_static"
        return fp8_group_rounding() if scale.group_shape.is_per_group() else "fp8_per_token"

    @staticmethod
    def _block(config: Fp8LinearLayerConfig) -> tuple[int, int] | None:
        rows, columns = config.weight_quant_key.scale.group_shape
        return (rows, columns) if columns > 1 else None

    @classmethod
    def executed_activation_key(cls, activation_quant_key: QuantKey | None) -> QuantKey | None:
        return kFp8DynamicTokenSym if activation_quant_key == kFp8DynamicTensorSym else activation_quant_key

    @classmethod
    def can_implement(cls, config: Fp8LinearLayerConfig) -> Verdict:
        scheme, block = Scheme("fp8", input_rounding=cls._rounding_of(config)), cls._block(config)
        if block not in (None, (128, 128)):
            return _verdict(scheme, f"its blocks are 128 by 128, not {block}")
        if block is not None:
            scheme = Scheme("fp8", input_rounding=scheme.input_rounding, group_size=128, group_outputs=128)
        elif envs.VLLM_BATCH_INVARIANT and cls._rounds_activations:
            return _verdict(scheme, "in batch-invariant mode vLLM reads such weights itself")
        return _judge(scheme, config.input_dtype)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if self._block(self.config) is None:
            codes, scales = layer.weight.data.T, layer.weight_scale.data.reshape(-1, 1)
            groups = {"group_size": 0, "group_outputs": 0 if len(scales) == 1 else 1}
        else:
            inverse = getattr(layer, "weight_scale_inv", None)  # Despite its name, it multiplies too.
            codes, scales = layer.weight.data, (layer.weight_scale if inverse is None else inverse).data
            groups = {"group_size": 128, "group_outputs": 128}
        rounding = "none" if _internals.is_absorbed_by_mla(layer) else self._rounding
        scheme = Scheme("fp8", input_rounding=rounding, zero_kind=None, **groups)
        # The sign of a scale cancels, and vLLM's dummy weights have either.
        input_scale = abs(layer.input_scale.item()) if rounding == "fp8_static" else 1
        weights = weights_from(scheme, codes, codes.shape[1], input_scale, scales=scales.float())
        self._store(layer, weights, self.config.input_dtype, "weight")
        _internals.declare_repacked(layer)


class GarfishWeightOnlyFp8Kernel(GarfishFp8Kernel):
    _rounds_activations = False


class _Fp4Kernel(_Kernel):
    """Activations stay in 16 bits whatever the checkpoint asks, as in vLLM's own kernels before Blackwell."""

    _scheme: Scheme

    @classmethod
    def executed_activation_key(cls, activation_quant_key: QuantKey | None) -> None:
        return None

    @classmethod
    def can_implement(cls, config: NvFp4LinearLayerConfig | MxFp4LinearLayerConfig) -> Verdict:
        return _judge(cls._scheme, getattr(config, "act_dtype", None) or _model_dtype())

    def _store_fp4(self, layer: torch.nn.Module, **parts: torch.Tensor) -> None:
        codes, scales = layer.weight.data, layer.weight_scale.data.view(torch.uint8)
        weights = weights_from(self._scheme, codes, 2 * codes.shape[1], scales=scales, **parts)
        self._store(layer, weights, layer.params_dtype, "weight", "weight_scale")


class GarfishNvFp4Kernel(_Fp4Kernel, NvFp4LinearKernel):
    _scheme = Scheme("nvfp4a16")

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self._store_fp4(layer, channel_scale=layer.weight_global_scale.data.expand(len(layer.weight)))


class GarfishMxFp4Kernel(_Fp4Kernel, MxFp4LinearKernel):
    _scheme = Scheme("mxfp4a16")

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self._store_fp4(layer)


# By vLLM's names for the kinds of layer, which `--linear-backend` also uses.
KERNELS: dict[str, type] = {
    "mixed_precision": GarfishIntegerKernel,
    "fp8_w8a8": GarfishFp8Kernel,
    "fp8_block_w8a8": GarfishFp8Kernel,
    "w8a16_fp8": GarfishWeightOnlyFp8Kernel,
    "nvfp4_w4a4": GarfishNvFp4Kernel,
    "nvfp4_w4a16": GarfishNvFp4Kernel,
    "mxfp4": GarfishMxFp4Kernel,
}
