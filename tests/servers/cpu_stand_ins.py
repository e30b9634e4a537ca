"""A plugin with slow versions of the operators that vLLM's CUDA wheel lacks on a CPU.

Loading, the choice of kernels, scheduling and sampling stay vLLM's. A cache is [block, head, slot, channel].
"""

import functools
import os
from types import SimpleNamespace

import torch


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    for token, slot in enumerate(slot_mapping.tolist()):
        if slot >= 0:
            block, place = divmod(slot, key_cache.shape[2])
            key_cache[block, :, place], value_cache[block, :, place] = key[token], value[token]


def attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    starts, block_size = query_start_loc.tolist(), key_cache.shape[2]
    for request, length in enumerate(seq_lens.tolist()):
        tokens, positions = slice(starts[request], starts[request + 1]), torch.arange(length)
        blocks = block_table[request, positions // block_size].long()
        keys, values = (
            cache[blocks, :, positions % block_size]
            .float()
            .repeat_interleave(query.shape[1] // cache.shape[1], 1)
            for cache in (key_cache, value_cache)
        )
        scores = scale * torch.einsum("qhc,khc->hqk", query[tokens].float(), keys)
        is_later = positions > positions[length - scores.shape[1] :, None]
        output[tokens] = torch.einsum(
            "hqk,khc->qhc", scores.masked_fill(is_later, -torch.inf).softmax(-1), values
        )


def round_to_fp8(output, x, scale, group_shape):
    output.copy_((x.float() / scale).clamp(-448, 448))


OPERATORS = {
    "init_cpu_memory_env": ("int[] nodes", lambda nodes: None),
    "static_scaled_fp8_quant": ("Tensor! y, Tensor x, Tensor scale, int[]? group", round_to_fp8),
    # Only the warm-up calls this, since the tests sample greedily.
    "cpu_topk_topp_exact": ("Tensor! logits, Tensor? k, Tensor? p", lambda logits, k, p: None),
}


@functools.cache
def register():
    from vllm import _cpu_ops
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    for name, (schema, function) in OPERATORS.items():
        torch.library.define(f"_C::{name}", f"({schema}) -> ()")
        torch.library.impl(f"_C::{name}", "CompositeExplicitAutograd", function)
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: torch.empty(0)
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attention
    if os.environ.get("CPU_STAND_INS_COMPILE") == "1":
        compile_as_on_a_gpu()


def route_as_on_a_gpu(assign=setattr):
    """On a CPU, vLLM has one router for all models, which Garfish leaves alone."""
    from vllm.model_executor.layers.fused_moe.router import router_factory

    assign(router_factory, "current_platform", SimpleNamespace(is_cpu=lambda: False))


def compile_as_on_a_gpu():
    """On a CPU, vLLM would turn its own passes off, and with them Garfish's."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationMode
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def update_but_keep_passes(config):
        update(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.ir_enable_torch_wrap = True
        config.compilation_config.compile_sizes = []

    CpuPlatform.check_and_update_config = staticmethod(update_but_keep_passes)
    FixFunctionalizationPass.__call__ = lambda *_: None  # It only saves copies, and names CUDA operators.
    MoERunner._select_forward = lambda _: torch.ops.vllm.moe_forward
    route_as_on_a_gpu()
