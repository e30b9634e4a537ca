"""GPTQ layers that vLLM's own method cannot load: with act-order, zero points, or a group that is cut."""

import math
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.parameter import (
    BasevLLMParameter,
    ChannelQuantScaleParameter,
    PackedColumnParameter,
    PackedvLLMParameter,
)

from garfish import Scheme
from garfish.vllm import _policy
from garfish.vllm._storage import store, unpack_fields, weights_from

_LEAST_GROUP_SIZE = 16
_NOT_LOADED = -1


@register_weight_loader_v2_supported_method
class GarfishGptqMethod(LinearMethodBase):
    """Each rank loads its inputs' codes, and the scales of all groups, since those inputs may be in any."""

    def __init__(self, quant_config: Any) -> None:  # noqa: ANN401
        self.quant_config = quant_config

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: object,
    ) -> None:
        config, inputs, outputs = self.quant_config, input_size_per_partition, sum(output_partition_sizes)
        self._dtype, self._inputs = params_dtype, inputs
        self._first_input = 0 if inputs == input_size else layer.tp_rank * inputs
        self._is_shard = inputs != input_size
        self._group_size = input_size if config.group_size == -1 else config.group_size
        if reason := _policy.obstacle(self._scheme(max(config.group_size, 0)), params_dtype):
            raise ValueError(f"vLLM cannot run this GPTQ checkpoint, and neither can Garfish: {reason}")

        per_word, groups = config.pack_factor, -(-input_size // self._group_size)
        common = {"output_dim": 1, "weight_loader": attributes["weight_loader"]}
        layer.qweight = PackedvLLMParameter(
            data=torch.empty(inputs // per_word, outputs, dtype=torch.int32),
            **common | {"input_dim": 0, "packed_dim": 0, "packed_factor": per_word},
        )
        layer.scales = ChannelQuantScaleParameter(
            data=torch.empty(groups, outputs, dtype=params_dtype), **common
        )
        layer.qzeros = PackedColumnParameter(
            data=torch.zeros(groups, outputs // per_word, dtype=torch.int32),
            **common | {"packed_dim": 1, "packed_factor": per_word},
        )
        if config.has_act_order:
            group_of = torch.full((len(output_partition_sizes), inputs), _NOT_LOADED, dtype=torch.int32)
            if get_current_vllm_config().load_config.load_format == "dummy":
                group_of[:] = self._groups_in_order(group_of.device)
            layer.g_idx = BasevLLMParameter(data=group_of, weight_loader=self._load_groups)

    def _load_groups(
        self,
        param: torch.Tensor,
        loaded_weight: torch.Tensor,
        shard_id: str | int | tuple[int, ...] | None = None,
    ) -> None:
        """Keeps a row for each of the layers that vLLM has joined, so that they can be compared."""
        rows = (
            range(len(param)) if shard_id is None else shard_id if isinstance(shard_id, tuple) else [shard_id]
        )
        for row in rows:
            place = "qkv".index(row) if isinstance(row, str) else row
            param.data[place].copy_(loaded_weight[self._first_input : self._first_input + self._inputs])

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        config, parts = self.quant_config, {}
        group_size = math.gcd(self._group_size, self._inputs) if self._is_shard else self._group_size
        if config.group_size == -1:
            group_size, groups = 0, torch.zeros(1, dtype=torch.int64, device=layer.qweight.device)
        elif config.has_act_order or group_size < _LEAST_GROUP_SIZE:
            group_size = _LEAST_GROUP_SIZE if self._is_shard else self._group_size
            parts["input_order"], groups = self._order(
                self._checked_groups(layer), len(layer.scales), group_size
            )
        else:
            groups = self._groups_in_order(layer.qweight.device)[::group_size]
        parts["scales"] = layer.scales.data[groups].T
        if not config.is_sym:
            parts["zeros"] = self._zero_points(layer)[groups].T
        weights = weights_from(self._scheme(group_size), layer.qweight.data.T, self._inputs, 1, **parts)
        self._operator = store(layer, weights, self._dtype, ["qweight", "scales", "qzeros"])

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return self._operator(x, layer.qweight, bias, ungated=self._operator.is_gated)

    def _scheme(self, group_size: int) -> Scheme:
        zero_kind = "symmetric" if self.quant_config.is_sym else "point"
        return Scheme(f"w{self.quant_config.weight_bits}a16", group_size=group_size, zero_kind=zero_kind)

    def _groups_in_order(self, device: torch.device) -> torch.Tensor:
        return (self._first_input + torch.arange(self._inputs, device=device)) // self._group_size

    def _checked_groups(self, layer: torch.nn.Module) -> torch.Tensor:
        """The group of each input."""
        if not self.quant_config.has_act_order:
            return self._groups_in_order(layer.qweight.device)
        rows = layer.g_idx.data.cpu().long()
        if rows.min() < 0 or rows.max() >= len(layer.scales):
            raise ValueError(f"the g_idx of {layer.prefix} is missing, or names a group that has no scales")
        if (rows != rows[0]).any():
            raise ValueError(f"the layers that vLLM joins into {layer.prefix} differ in their g_idx")
        if rows[0].bincount().max() > self._group_size:
            raise ValueError(f"the g_idx of {layer.prefix} has a group of over {self._group_size} inputs")
        return layer.g_idx.data[0].long()

    def _order(self, group_of: torch.Tensor, groups: int, run: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Sorts the inputs by group, into runs that -1 pads, and returns them with the group of each run.

        There are as many runs as any `group_of` could need, so that other weights reload in place.
        """
        runs = min((self._inputs + groups * (run - 1)) // run, groups * (self._group_size // run))
        sorted_groups, inputs = group_of.sort(stable=True)
        counts = group_of.new_zeros(groups).index_add_(0, group_of, torch.ones_like(group_of))
        padding = -counts % run
        places = (
            torch.arange(self._inputs, device=inputs.device) + (padding.cumsum(0) - padding)[sorted_groups]
        )
        order = inputs.new_full((runs * run,), -1).scatter_(0, places, inputs)
        return order.int(), inputs.new_zeros(runs).scatter_(0, places // run, sorted_groups)

    def _zero_points(self, layer: torch.nn.Module) -> torch.Tensor:
        settings, bits = self.quant_config.full_config, self.quant_config.weight_bits
        words, outputs = layer.qzeros.data, layer.scales.shape[1]
        if str(settings.get("checkpoint_format") or settings.get("format")).lower() == "gptq_v2":
            return unpack_fields(words, bits, outputs)
        # Version 1 subtracts 1. For a zero point of 0, GPTQModel borrows from the next field, which adding to
        # whole words undoes, but AutoGPTQ overwrites the fields above it.
        borrows = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer"))
        if not borrows and (unpack_fields(words, bits, outputs) == 2**bits - 1).any():
            raise ValueError(
                f"{layer.prefix} has a zero point of 0, for which its producer may have overwritten others;"
                " quantize the model again, symmetrically or with a current GPTQModel"
            )
        return unpack_fields(words + (0x11111111 if bits == 4 else 0x01010101), bits, outputs)
