"""vLLM's quantization configs, extended to the layers that they would refuse. Other layers pass through."""

import copy
import math
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import CompressedTensorsWNA16
from vllm.model_executor.layers.quantization.utils.gptq_utils import (
    get_dynamic_override,
    get_linear_quant_method,
)
from vllm.model_executor.layers.quantization.utils.marlin_utils import check_marlin_supported
from vllm.model_executor.models.utils import WeightsMapper
from vllm.scalar_type import scalar_types

from garfish.vllm import _internals, _policy
from garfish.vllm._gptq import GarfishGptqMethod

_LEAST_GROUP_SIZE = 32  # vLLM checks a layer against Marlin's limits before it asks any kernel.


def _whole_group_size(layer: torch.nn.Module, group_size: int) -> int:
    """The largest size of groups that this rank's share of the inputs does not cut."""
    inputs = getattr(layer, "input_size_per_partition", None)
    if group_size <= 0 or inputs is None or inputs == getattr(layer, "input_size", inputs):
        return group_size
    return math.gcd(group_size, inputs)


def _refine_groups(layer: torch.nn.Module, group_size: int) -> int:
    """Where a shard cuts a group, loads the layer as one of smaller groups that repeat their scales."""
    finer = _whole_group_size(layer, group_size)
    if finer == group_size or finer < _LEAST_GROUP_SIZE:
        return group_size

    def repeat(parameter: Any, loaded: torch.Tensor) -> torch.Tensor:  # noqa: ANN401
        axis = getattr(parameter, "input_dim", None)
        if axis is None or parameter.shape[axis] * finer != layer.input_size_per_partition:
            return loaded
        return loaded.repeat_interleave(group_size // finer, dim=axis)

    _internals.transform_loaded(layer, repeat)
    return finer


class GarfishCompressedTensorsConfig(CompressedTensorsConfig):
    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        method = super().get_quant_method(layer, prefix)
        if isinstance(scheme := getattr(layer, "scheme", None), CompressedTensorsWNA16):
            scheme.group_size = _refine_groups(layer, scheme.group_size)
        return method


class GarfishAwqConfig(AutoAWQConfig):
    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        config = self
        if (group_size := _refine_groups(layer, self.group_size)) != self.group_size:
            config = copy.copy(self)
            config.group_size = group_size
        return AutoAWQConfig.get_quant_method(config, layer, prefix)


class GarfishGptqConfig(AutoGPTQConfig):
    """Adds act-order and zero points."""

    TYPE_MAP = AutoGPTQConfig.TYPE_MAP | {(4, False): scalar_types.uint4, (8, False): scalar_types.uint8}

    has_act_order = False
    is_refused_by_vllm = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GarfishGptqConfig":
        rules = {pattern: rule or {} for pattern, rule in (config.get("dynamic") or {}).items()}
        unordered = {pattern: rule | {"desc_act": False} for pattern, rule in rules.items()}
        self: GarfishGptqConfig = super().from_config(config | {"desc_act": False, "dynamic": unordered})
        self.full_config = config
        variants = [
            config,
            *(config | rule for pattern, rule in rules.items() if not pattern.startswith("-:")),
        ]
        self.has_act_order = any(each.get("desc_act") and each["group_size"] != -1 for each in variants)
        self.is_refused_by_vllm = self.has_act_order or not all(each["sym"] for each in variants)
        return self

    def get_checkpoint_weight_mapper(self) -> WeightsMapper:
        """vLLM's drops `g_idx`."""
        return WeightsMapper() if self.has_act_order else super().get_checkpoint_weight_mapper()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if isinstance(layer, RoutedExperts):
            if self.is_refused_by_vllm:
                raise ValueError(
                    "vLLM cannot load GPTQ experts with act-order or zero points, even for Garfish"
                )
            return super().get_quant_method(layer, prefix)
        if self._needs_garfish(layer, prefix):
            return get_linear_quant_method(self, layer, prefix, GarfishGptqMethod)
        return super().get_quant_method(layer, prefix)

    def _needs_garfish(self, layer: torch.nn.Module, prefix: str) -> bool:
        bits = get_dynamic_override(self, prefix, "bits", self.weight_bits)
        group_size = get_dynamic_override(self, prefix, "group_size", self.group_size)
        if self.is_refused_by_vllm or _whole_group_size(layer, group_size) != group_size:
            return True
        if envs.VLLM_BATCH_INVARIANT:  # vLLM's method then asks no kernel, and has no limits.
            return _policy.takes_all()
        return (bits, True) in self.TYPE_MAP and not check_marlin_supported(
            self.TYPE_MAP[bits, True], group_size
        )


def register() -> None:
    for config, names in {
        GarfishCompressedTensorsConfig: ["compressed-tensors"],
        GarfishAwqConfig: ["awq", "auto_awq", "awq_marlin"],
        GarfishGptqConfig: ["gptq", "auto_gptq", "gptq_marlin"],
    }.items():
        for name in names:
            register_quantization_config(name)(config)
