"""Decides which layers Garfish takes, and says so in the log."""

import os
import re
from collections.abc import Collection

import torch
from vllm import envs
from vllm.config import CompilationMode, VllmConfig, get_current_vllm_config, get_current_vllm_config_or_none
from vllm.config.quantization import user_activation_override
from vllm.logger import init_logger
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts
from vllm.platforms import current_platform

import garfish
from garfish import ExpertsSpec, LayerSpec, Scheme

DTYPE_NAMES = {torch.float16: "f16", torch.bfloat16: "bf16"}

# The others hand their kernels further tensors, or their models read the weights themselves.
_METHODS = re.compile(
    r"compressed-tensors|(auto_)?(gptq|awq)(_marlin)?|inc|fp8|gpt_oss_mxfp4|online|modelopt.*"
)
# These load tensors that another process has arranged for its own kernels.
_ARRANGED_LOAD_FORMATS = {
    "ipc_cache",
    "model_share",
    "modelexpress",
    "runai_streamer_sharded",
    "sharded_state",
    "tensorizer",
}

# Many of the other models read their experts' parameters themselves, and would find packed bytes there.
_MODELS_WITH_PLAIN_EXPERTS = re.compile(
    r"vllm\.(model_executor\.models|models\.(deepseek_v32|mistral|nemotron_h|qwen3_5))\b"
)
_PLAIN_EXPERTS = {"RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts"}

# Where Garfish is at least as fast as vLLM's choice for any number of tokens; see docs/performance.md.
_MEASURED_GPUS = re.compile(r"\bH[12]00\b")
_MEASURED_LAYERS = {
    (Scheme(name, group_size=group_size, zero_kind=zero_kind), dtype)
    for name, zero_kind, group_sizes in (
        ("w4a16", "symmetric", (64, 128, 0)),
        ("w4a16", "point", (64, 128)),
        ("w8a16", "symmetric", (128, 0)),
    )
    for group_size in group_sizes
    for dtype in DTYPE_NAMES
} | {
    (Scheme("w4a8-fast"), torch.bfloat16),
    (Scheme("nvfp4a16"), torch.bfloat16),
    (Scheme("w4a16", group_size=32, zero_kind="point"), torch.bfloat16),
}
_MEASURED_EXPERTS = {
    (scheme, torch.bfloat16)
    for scheme in (Scheme("w4a16"), Scheme("w4a16", zero_kind="point"), Scheme("mxfp4a16"))
}

# Encoders and shared experts have layers of that name too, but run outside of the compiled graph.
_GATE_AND_UP = re.compile(r"(?!.*(vis|audio|shared)).*\.gate_up_proj")

_logger = init_logger("vllm.garfish")


def takes_all() -> bool:
    return os.environ.get("GARFISH_VLLM") == "1"


def fuses(engine: VllmConfig | None) -> bool:
    """Whether the pass will run over this engine's graphs."""
    if engine is None or os.environ.get("GARFISH_VLLM_FUSION") == "0":
        return False
    compilation = engine.compilation_config
    return bool(compilation.mode == CompilationMode.VLLM_COMPILE and compilation.backend == "inductor")


def expects_gate(layer: torch.nn.Module) -> bool:
    """Whether the pass is likely to find a gate behind the layer.

    Only a layer that is packed for a gate can apply one. It also runs without, but then stores more slowly.
    """
    engine = get_current_vllm_config_or_none()
    sizes: list[int] = getattr(layer, "output_partition_sizes", [])
    if (
        engine is None
        or not fuses(engine)
        or engine.lora_config is not None
        or getattr(layer, "bias", None) is not None
    ):
        return False
    # On the code of transformers, a layer that the checkpoint stores whole has one part, as in Phi-3.
    is_whole = len(sizes) == 1 and sizes[0] == layer.output_size and sizes[0] % 2 == 0
    has_halves = is_whole or (len(sizes) == 2 and sizes[0] == sizes[1])
    uses_own_kernels = SiluAndMul.enabled() or GeluAndMul.enabled()
    return bool(has_halves and _GATE_AND_UP.fullmatch(layer.prefix) and not uses_own_kernels)


def objection(scheme: Scheme, dtype: torch.dtype) -> str | None:
    """Why a layer of the model that is being built should stay with vLLM's kernels."""
    return _lack_of_evidence((scheme, dtype) in _MEASURED_LAYERS) or obstacle(scheme, dtype)


def experts_objection(spec: ExpertsSpec, dtype: torch.dtype) -> str | None:
    """The same for experts that `experts_obstacle` has let through."""
    scheme = spec.up.scheme
    if reason := _lack_of_evidence((scheme, dtype) in _MEASURED_EXPERTS) or obstacle(scheme, dtype):
        return reason
    try:
        garfish.Experts.of_spec(spec, _device(), batch_invariant=envs.VLLM_BATCH_INVARIANT)
    except (ValueError, RuntimeError) as error:
        return str(error)
    return None


def experts_obstacle(layer: RoutedExperts) -> str | None:
    """Why these experts must stay with vLLM, whatever their scheme."""
    engine, moe = get_current_vllm_config(), layer.moe_config
    obstacles = {
        f"--moe-backend is {moe.moe_backend}": moe.moe_backend != "auto",
        "LoRA adapters may change them": moe.is_lora_enabled,
        "the load balancer moves them among ranks": moe.moe_parallel_config.enable_eplb,
        "ranks exchange their tokens": moe.dp_size > 1 or moe.pcp_size > 1 or moe.is_sequence_parallel,
        "a rank's experts are not consecutive": moe.ep_size > 1
        and layer.expert_placement_strategy != "linear",
        "shared experts are stored among them": layer.expert_map_manager.num_fused_shared_experts > 0,
        "the model or a setting chooses the format of their activations": moe.qat_activation_key is not None
        or user_activation_override("moe", engine)[1],
        "the model has code of its own for them": type(layer).__name__ not in _PLAIN_EXPERTS
        or type(moe) is not FusedMoEConfig
        or not _MODELS_WITH_PLAIN_EXPERTS.match(_model_module(engine)),
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _model_module(engine: VllmConfig) -> str:
    if (model := engine.model_config) is None:
        return ""
    return str(model.registry.resolve_model_cls(model.architectures, model_config=model)[0].__module__)


def obstacle(scheme: Scheme, dtype: torch.dtype) -> str | None:
    """Why Garfish cannot run such a layer here."""
    if not current_platform.is_cpu() and not current_platform.is_cuda():
        return "it runs on NVIDIA's GPUs and on CPUs"
    if dtype not in DTYPE_NAMES:
        return f"it takes no activations of {dtype}"
    try:
        # This fails for a scheme that does not exist, a build without CUDA, and an old GPU or driver.
        garfish.Linear.of_spec(LayerSpec(scheme, 128, 128, DTYPE_NAMES[dtype]), _device())
    except (ValueError, RuntimeError) as error:
        return str(error)
    engine = get_current_vllm_config_or_none()
    if engine is None or engine.quant_config is None:
        return "the model has no quantization config"
    if not _METHODS.fullmatch(method := engine.quant_config.get_name()):
        return f"it does not serve the quantization method {method}"
    if (load_format := engine.load_config.load_format) in _ARRANGED_LOAD_FORMATS:
        return f"--load-format {load_format} brings weights that are arranged for another kernel"
    if engine.model_share_config is not None:
        return "other engines share this model's weights, as vLLM's kernels arrange them"
    # vLLM chooses a kernel for that head anew at each update, and needs the same answer.
    has_draft_head = getattr(engine.speculative_config, "draft_lm_head_quantization", None)
    if has_draft_head and scheme.name in ("fp8", "fp8a16", "nvfp4a16"):
        return "draft_lm_head_quantization is set"
    # vLLM describes such layers to a kernel as if their activations had 16 bits.
    groups = getattr(engine.quant_config, "target_scheme_map", {}).values()
    if any(getattr(group.get("input_activations"), "type", None) == "int" for group in groups):
        return "the checkpoint rounds activations to integers"
    return None


def _device() -> str:
    return "cpu" if current_platform.is_cpu() else f"cuda:{torch.cuda.current_device()}"


def _lack_of_evidence(is_measured: bool) -> str | None:
    if takes_all():
        return None
    offload = getattr(get_current_vllm_config_or_none(), "offload_config", None)
    if not current_platform.is_cuda() or not _MEASURED_GPUS.search(current_platform.get_device_name()):
        where = "on this device"
    elif offload is not None and (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size):
        where = "with offloaded weights"
    elif envs.VLLM_BATCH_INVARIANT:
        where = "in batch-invariant mode"
    elif not is_measured:
        where = "in this scheme"
    else:
        return None
    return f"it is not known to be faster {where}, which GARFISH_VLLM=1 overrides"


def report_left(layers: str, reason: str) -> None:
    _logger.info_once("Garfish leaves %s to vLLM: %s", layers, reason)


def report_fused(kinds: Collection[str]) -> None:
    for kind in sorted(kinds):
        _logger.info_once("Garfish fuses %s into its layers", kind)


def report_taken(name: str, spec: LayerSpec | ExpertsSpec) -> None:
    """One line stands for that layer in every block."""
    names = re.sub(r"\b\d+\b", "*", name)
    layer = spec.up if isinstance(spec, ExpertsSpec) else spec
    shape = f"{layer.outputs}x{layer.inputs}"
    if isinstance(spec, ExpertsSpec):
        shape = f"{spec.mixture.experts} of {shape} and back, top {spec.mixture.top_k}"
    if layer.scheme.name == "w4a8-fast":
        _logger.info_once(
            "Garfish may round the scaled weights of w4a8-fast layers to FP8, as vLLM's own kernel would"
        )
    _logger.info_once(
        "Garfish %s runs %s: %s, %s, %s", garfish.__version__, names, shape, layer.scheme, layer.dtype
    )
