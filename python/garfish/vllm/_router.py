"""Routes tokens for Garfish's experts, so that dependent launches run from the router's product to their sum.

Any of vLLM's kernels in between would wait for the one before it to end, and hold back the one after it.
"""

import functools
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.utils import refill_derived

from garfish import LayerSpec, Mixture, Scheme, Weights
from garfish.torch import Operator, choose_experts
from garfish.vllm import _internals, _policy
from garfish.vllm._experts import GarfishExpertsMethod


class GarfishGateLinear(GateLinear):
    """Multiplies by a packed copy. The weights are small, so they stay for whatever else reads them."""

    def process_weights_after_loading(self) -> None:
        """vLLM calls this after every load. The copy keeps its address, which CUDA graphs hold."""
        weight, dtype = self.weight.data, _policy.DTYPE_NAMES[self.weight.dtype]
        weights = Weights(Scheme(dtype), weight)
        spec = LayerSpec.of(weights, dtype)
        self._operator = Operator(spec, batch_invariant=envs.VLLM_BATCH_INVARIANT, settled=True)
        packed = weight.new_empty(spec.packed_size, dtype=torch.uint8)
        self._operator.pack(weights, packed)
        refill_derived(self, "_packed", packed)
        _internals.add_to_compile_key(f"{self.prefix} {self._operator.description}")
        _policy.report_taken(self.prefix, spec)

    def forward(self, x: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, None]:
        logits = self._operator(x, self._packed, out_dtype=self.out_dtype)
        return (logits, None) if self.return_bias else logits


def adopt(runner: MoERunner) -> None:
    """Takes over what it can of the routing of Garfish's experts."""
    if not isinstance(runner.routed_experts.quant_method, GarfishExpertsMethod):
        return
    router = runner.router
    if not _internals.is_plain_top_k(router) or router.global_num_experts > Mixture.max_experts:
        _policy.report_left("the routing of experts", "it is not softmax or sigmoid and then top k")
        return
    _internals.replace_routing(router, functools.partial(_choose, router))
    if _has_plain_gate(runner):
        runner.gate.__class__ = GarfishGateLinear  # The model holds it too, so the object must stay.
        _internals.keep_dense_weight(runner.gate)


def _has_plain_gate(runner: MoERunner) -> bool:
    gate, dtype = runner.gate, runner.moe_config.in_dtype
    return bool(
        type(gate) is GateLinear
        and gate.is_unquantized
        and gate.bias is None
        and gate.weight.dtype == dtype
        and gate.out_dtype in (None, dtype, torch.float32)
        and get_current_vllm_config().lora_config is None
    )


def _choose(router: Any, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:  # noqa: ANN401
    bias = getattr(router, "e_score_correction_bias", None)
    return choose_experts(
        logits,
        router.top_k,
        scoring=router.scoring_func,
        renormalize=router.renormalize,
        scale=getattr(router, "routed_scaling_factor", 1.0),
        choice_bias=None if bias is None else bias.data,
    )
