"""All that depends on vLLM's private names. Read it against each release before the plugin accepts that."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from vllm import envs
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config import VllmConfig
from vllm.model_executor.kernels import linear as selection
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization.base_config import resolve_quant_method
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

import garfish
from garfish.vllm import _fusion, _policy

_layers_in_graphs: set[str] = set()


def offer_kernels(kernels: Mapping[str, type]) -> None:
    """Makes vLLM ask the kernel for a kind of layer before its own.

    The public `register_linear_kernel` appends, behind kernels that accept every layer, and does not reach
    weight-only FP8 or NVFP4.
    """
    resolve, backend_for = selection._resolve_backend_kernels, selection._get_linear_backend
    prefers_humming = selection.prefers_humming

    def resolve_with_garfish(*arguments: object, quantization: str, **options: object) -> list[type]:
        stock: list[type] = resolve(*arguments, quantization=quantization, **options)
        if quantization not in kernels:
            _policy.report_left(f"{quantization} layers", "it has no such scheme")
            return stock
        if (backend := backend_for(quantization=quantization)) != "auto":
            _policy.report_left(f"{quantization} layers", f"--linear-backend is {backend}")
            return stock
        return [kernels[quantization], *stock]

    selection._resolve_backend_kernels = resolve_with_garfish
    # Where this is false, weight-only NVFP4 goes to Marlin and no other kernel is asked.
    selection.prefers_humming = lambda *capability: _policy.takes_all() or prefers_humming(*capability)


def offer_experts(
    method_for: Callable[[RoutedExperts], FusedMoEMethodBase | None], adopt: Callable[[MoERunner], None]
) -> None:
    """Asks for a method for each quantized layer of experts, and then shows the whole block to `adopt`.

    vLLM takes kernels for experts only from a platform, and only for FP8.
    """
    stock_method, construct = RoutedExperts._get_quant_method, MoERunner.__init__

    def method_with_garfish(layer: RoutedExperts, *arguments: object) -> FusedMoEMethodBase:
        return (layer.quant_config is not None and method_for(layer)) or stock_method(layer, *arguments)

    @functools.wraps(construct)
    def construct_with_garfish(runner: MoERunner, *arguments: object, **options: object) -> None:
        construct(runner, *arguments, **options)
        adopt(runner)

    RoutedExperts._get_quant_method, MoERunner.__init__ = method_with_garfish, construct_with_garfish


def method_without_kernel(layer: RoutedExperts) -> FusedMoEMethodBase:
    """vLLM's own method for these experts, fit only to create their parameters."""
    try:
        with skip_checkpoint_backend_selection():
            method = resolve_quant_method(layer.quant_config, layer, layer.layer_name)
    except Exception as error:  # If the checkpoint is at fault, vLLM raises it again for its own kernel.
        raise ValueError("vLLM loads this scheme only for a kernel of its own") from error
    if method is None:
        raise ValueError("they are not quantized")
    return method


def has_expert_bias(layer: RoutedExperts, name: str) -> bool:
    """GPTQ's method creates biases for any model."""
    return hasattr(layer, name) and bool(layer.moe_config.has_bias or name in layer._loaded_expert_biases)


def count_shared_loads(layer: RoutedExperts) -> None:
    """The gate and the up projection both write these, which vLLM's layerwise reload does not expect.

    It counts the elements that arrive, and would close the layer before its last tensors and drop them.
    """
    for name in ("w13_input_scale", "w13_weight_shape"):
        if (parameter := getattr(layer, name, None)) is not None:
            parameter.weight_loader_numel = layer.moe_config.w13_num_shards * parameter.numel()


def is_plain_top_k(router: Any) -> bool:  # noqa: ANN401
    """Whether it takes the highest scores of softmax or sigmoid among all experts, perhaps after a bias."""
    if type(router) is FusedTopKBiasRouter:
        is_plain = router._hash_indices_table is None and router.bias_vl is None
    elif type(router) is GroupedTopKRouter:
        is_plain = router.num_expert_group == router.topk_group == 1 < router.global_num_experts
    else:
        is_plain = type(router) is FusedTopKRouter
    return bool(is_plain and router.scoring_func in ("softmax", "sigmoid"))


def replace_routing(
    router: torch.nn.Module, choose: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
) -> None:
    """`choose` gives ids and weights for logits. What vLLM does with them, such as recording them, stays."""
    router._compute_routing = lambda _, logits, *__, **___: choose(logits)[::-1]


def keep_dense_weight(layer: torch.nn.Module) -> None:
    """On a CPU, vLLM would rearrange it for its own kernel and drop it."""
    layer._cpu_skip_gemm_dispatch = True


class _FusionPass(InductorPass):
    def __call__(self, graph: torch.fx.Graph) -> None:
        _policy.report_fused(_fusion.fuse(graph))

    def uuid(self) -> str:
        return f"Garfish {garfish.__version__}"


def offer_fusion() -> None:
    """Runs Garfish's pass after vLLM's own fusions, while each norm is still one node.

    The public `post_grad_custom_post_pass` holds only one pass, which may be the user's.
    """
    configure = PostGradPassManager.configure

    def configure_with_garfish(manager: PostGradPassManager, config: VllmConfig) -> None:
        configure(manager, config)
        if _layers_in_graphs and _policy.fuses(config):
            manager.add(_FusionPass())

    PostGradPassManager.configure = configure_with_garfish


def add_to_compile_key(layer: str) -> None:
    """vLLM's cache of compiled graphs is keyed by its settings, and would not notice another kernel."""
    _layers_in_graphs.add(layer)
    envs.environment_variables["GARFISH_LAYERS"] = lambda: hashlib.sha256(
        "\n".join(sorted(_layers_in_graphs)).encode()
    ).hexdigest()


def declare_repacked(layer: torch.nn.Module) -> None:
    """MLA reads the `weight` of an FP8 layer as a matrix, unless this says that a kernel has repacked it."""
    layer.quant_method.use_deep_gemm = True


def is_absorbed_by_mla(layer: torch.nn.Module) -> bool:
    """MLA gets such a layer's weights by applying it to the identity, which must not be rounded."""
    return bool(getattr(layer, "is_mla_kv_b_proj", False))


def transform_loaded(layer: torch.nn.Module, transform: Callable[[Any, torch.Tensor], torch.Tensor]) -> None:
    """Has `transform(parameter, tensor)` change each tensor of a row-parallel layer before it is sharded."""
    load = layer.weight_loader_v2

    @functools.wraps(load)
    def load_transformed(param: torch.Tensor, loaded_weight: torch.Tensor) -> None:
        load(param, transform(param, loaded_weight))

    layer.weight_loader_v2 = load_transformed
