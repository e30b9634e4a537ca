"""Garfish as the method of vLLM's routed experts. vLLM still adds the shared ones, and sums over ranks."""

import math
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts

from garfish import Expert, ExpertsSpec, Gate, LayerSpec, Mixture
from garfish.torch import ExpertsOperator
from garfish.vllm import _internals, _policy, _storage
from garfish.vllm._expert_formats import DOWN, UP, Format, format_of

_GPT_OSS_GATE = Gate(limit=7, slope=1.702, up_offset=1)


class GarfishExpertsMethod(FusedMoEMethodBase):
    """Has vLLM's own method create the parameters, so that its loaders fill and shard them."""

    def __init__(self, stock: FusedMoEMethodBase, layer: RoutedExperts) -> None:
        """Raises a ValueError that says why, unless Garfish computes what `stock` would."""
        super().__init__(stock.moe)
        self._stock, self._format = stock, format_of(stock)
        self._planned = _spec_of(layer, self._format)
        if reason := _policy.experts_objection(self._planned, self.moe.in_dtype):
            raise ValueError(reason)
        self.weight_dtype = getattr(stock, "weight_dtype", "")  # gpt-oss's loader asks.

    def maybe_roundup_sizes(self, *_: object, **__: object) -> tuple[int, int]:
        return self._planned.hidden_size, self._planned.intermediate_size

    def create_weights(self, layer: RoutedExperts, **arguments: object) -> None:
        self._stock.create_weights(layer=layer, **arguments)
        _internals.count_shared_loads(layer)
        _storage.reserve(layer, self._format.parameter_names(), self._planned.packed_size)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        planned, names = self._planned, self._format.parameter_names()

        def read(index: int) -> Expert:
            up = self._format.read(layer, UP, index, planned.hidden_size).with_gate(planned.up.gate)
            return Expert(up, self._format.read(layer, DOWN, index, planned.intermediate_size))

        first = read(0)  # Only now is it known whether the checkpoint has biases.
        spec = ExpertsSpec(
            planned.mixture, LayerSpec.of(first.up, planned.dtype), LayerSpec.of(first.down, planned.dtype)
        )
        operator = ExpertsOperator(spec, batch_invariant=envs.VLLM_BATCH_INVARIANT)
        packed = _storage.new_memory(layer, names, spec.packed_size)
        for index in range(spec.mixture.experts):
            operator.pack(read(index), index, packed)
        _storage.keep(layer, names, packed)
        self._packed_name, self._operator = names[0], operator
        _internals.add_to_compile_key(f"{layer.layer_name} {operator.description}")
        _policy.report_taken(layer.layer_name, spec)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels need one."""

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: object = None,
        shared_experts_input: object = None,
    ) -> torch.Tensor:
        return self._operator(x, topk_ids, topk_weights, getattr(layer, self._packed_name))


def method_for(layer: RoutedExperts) -> GarfishExpertsMethod | None:
    """None leaves the layer to vLLM."""
    try:
        if reason := _policy.experts_obstacle(layer):
            raise ValueError(reason)
        return GarfishExpertsMethod(_internals.method_without_kernel(layer), layer)
    except ValueError as reason:
        _policy.report_left("experts", str(reason))
        return None


def _spec_of(layer: RoutedExperts, stored: Format) -> ExpertsSpec:
    moe, scheme = layer.moe_config, stored.scheme
    if (dtype := _policy.DTYPE_NAMES.get(moe.in_dtype)) is None:
        raise ValueError(f"it takes no activations of {moe.in_dtype}")
    gate, activation = _formula(moe, stored)
    share, remainder = divmod(moe.num_experts, moe.ep_size)
    mixture = Mixture(
        moe.num_local_experts,
        moe.experts_per_token,
        activation=activation,
        weights_on_input=layer.apply_router_weight_on_input,
        first_expert=moe.ep_rank * share + min(moe.ep_rank, remainder),
        all_experts=moe.num_experts if moe.ep_size > 1 else 0,
    )
    hidden, width = moe.hidden_dim, moe.intermediate_size_per_partition
    if stored.is_gpt_oss:
        width += -width % scheme.group_size
    parts: dict[str, Any] = {"has_bias": moe.has_bias, "scale_dtype": "f32" if scheme.name == "fp8" else None}
    up = LayerSpec(scheme, moe.w13_num_shards * width, hidden, dtype, gate=gate, **parts)
    return ExpertsSpec(mixture, up, LayerSpec(scheme, hidden, width, dtype, **parts))


def _formula(moe: FusedMoEConfig, stored: Format) -> tuple[Gate | None, str]:
    """The gate, or else the activation. vLLM's kernels differ over any settings that this refuses."""
    name, limit, slope, offset = moe.activation.value, moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    if (name == "swigluoai") != stored.is_gpt_oss:
        raise ValueError("it knows the order of the rows of gpt-oss's experts only in that model's own MXFP4")
    if name == "swigluoai":
        return _GPT_OSS_GATE, "none"
    has_limit = limit is not None and 0 < limit < math.inf
    if name == "swigluoai_uninterleave" and has_limit:
        return Gate(limit=limit, slope=1 if slope is None else slope, up_offset=offset or 0), "none"
    if name == "silu" and has_limit and slope in (None, 1) and not offset:
        return Gate(limit=limit), "none"
    if (limit, slope, offset) == (None, None, None):
        if name in ("silu", "gelu", "gelu_tanh"):
            return Gate(name), "none"
        if name in ("silu_no_mul", "gelu_no_mul", "gelu_tanh_no_mul", "relu2_no_mul"):
            return None, name.removesuffix("_no_mul")
    raise ValueError(
        f"it lacks the activation {name} with the limit {limit}, alpha {slope} and beta {offset}"
    )
