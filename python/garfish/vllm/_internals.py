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
