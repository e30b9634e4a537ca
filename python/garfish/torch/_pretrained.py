"""Loads a quantized checkpoint as a model of transformers, which is imported only then.

Garfish reads the files, and transformers loads the other tensors from memory. For a quantized layer or a
stack of experts it gets a stand-in: one number, expanded to the dense shape. So transformers checks every
name and shape by its own rules, and the layer's place in the model is wherever the stand-in ends up. No
stand-in remains.
"""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from garfish import _core
from garfish._core import Checkpoint, Weights
from garfish.torch._blocks import fuse_blocks
from garfish.torch._conversion import install_experts, naming, replace_layers
from garfish.torch._linear import Linear
from garfish.torch._stacks import dense_experts
from garfish.torch._stored_experts import StoredExperts, stored_experts, tensor_prefixes
from garfish.torch._tensors import copy_of, stand_in

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    model_class: "type[PreTrainedModel] | None" = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    weight_only: bool = False,
    fuse: bool = True,
    batch_invariant: bool = False,
) -> "PreTrainedModel":
    """Loads a quantized checkpoint from a folder or the Hugging Face hub, and never holds its layers dense.

    By default the model is on the first usable GPU, or else the CPU; of the class that its config names; and
    in torch.float16 if its config says so, or else in torch.bfloat16. `weight_only` keeps activations in 16
    bits whatever the checkpoint asks. With `fuse`, projections that share an input become one layer where
    that is exact, and blocks of a known form apply their gates, norms and residuals inside the layers' calls.
    A missing or unused tensor is an error.
    """
    import transformers

    path = _local_path(name_or_path, revision)
    checkpoint = Checkpoint(path, weight_only=weight_only)
    if not _is_quantized(checkpoint):
        raise NotImplementedError(f"{os.fspath(path)!r} is not quantized; quantize it first")
    folder = path if path.is_dir() else path.parent
    config = _dense_config(folder)
    dtype = dtype or (torch.float16 if config.dtype == torch.float16 else torch.bfloat16)
    device = torch.device(_core.preferred_device() if device is None else device)

    shapes = _core.layer_shapes(path)
    stand_ins = {layer: stand_in(shapes[layer], dtype) for layer in checkpoint.layers}
    model_class = model_class or _model_class(config)
    experts = stored_experts(checkpoint, model_class, config, dtype)
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=_other_tensors(checkpoint)
        | {f"{layer}.weight": each for layer, each in stand_ins.items()}
        | {name: each for layer in experts.values() for name, each in layer.stand_ins.items()},
        dtype=dtype,
        attn_implementation=attn_implementation,
        ignore_mismatched_sizes=True,  # They are errors below, where the message can name them.
        output_loading_info=True,
    )
    _check_report(report, model, checkpoint)
    places = _find_places(model, stand_ins, checkpoint)
    places_of_experts = _find_experts(model, experts)

    def make(_: str, weights: Weights) -> Linear:
        return Linear(weights, dtype, device, batch_invariant=batch_invariant)

    replace_layers(model, places, lambda name: checkpoint.weights(places[name]), make, fuse)
    for layer, name in places_of_experts.items():
        with naming([layer]):
            install_experts(model, {name: experts[layer].pack(model, name, device, batch_invariant)})
    _refuse(_copies_of_stand_ins(model), "transformers computes tensors from quantized layers")
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    fuse_blocks(model.to(device))
    return model


def _local_path(name_or_path: str | os.PathLike[str], revision: str | None) -> Path:
    import huggingface_hub

    path = Path(name_or_path)
    if not isinstance(name_or_path, str) or path.exists() or name_or_path.startswith(("/", ".", "~")):
        return path.expanduser()
    patterns = {"allow_patterns": ["*.json", "*.safetensors"], "ignore_patterns": ["*/*"]}
    return Path(huggingface_hub.snapshot_download(name_or_path, revision=revision, **patterns))


def _is_quantized(checkpoint: Checkpoint) -> bool:
    experts = (checkpoint.experts(layer).expert(0) for layer in checkpoint.expert_layers)
    projections = (weights for expert in experts for weights in (expert.up, expert.down))
    return bool(checkpoint.layers) or not all(weights.scheme.is_dense for weights in projections)


def _dense_config(folder: Path) -> "PreTrainedConfig":
    """The config without its quantization, for which transformers would want another package."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for section in (config, config.get_text_config(decoder=True)):
        vars(section).pop("quantization_config", None)
    return config


def _model_class(config: "PreTrainedConfig") -> "type[PreTrainedModel]":
    import transformers

    name = next(iter(config.architectures or []), "")
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise ValueError(f"the config's architecture {name!r} is no model of transformers; pass model_class")
    return found


def _other_tensors(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """All but the quantized weights. Old models stored their `position_ids`, which transformers ignores."""
    layers, experts = set(checkpoint.layers), tensor_prefixes(checkpoint)
    parts = (name.rpartition(".") for name in checkpoint.tensor_names if not name.startswith(experts))
    names = (
        parent + dot + last
        for parent, dot, last in parts
        if (parent not in layers or last == "bias") and last != "position_ids"
    )
    # DeepSeek-V4 routes its first blocks by a table from tokens to experts.
    return {
        name: copy_of(
            checkpoint.integer_tensor(name) if name.endswith(".tid2eid") else checkpoint.tensor(name)
        )
        for name in names
    }


def _check_report(report: dict[str, Any], model: "PreTrainedModel", checkpoint: Checkpoint) -> None:
    unused = [name for name in report["unexpected_keys"] if not _is_needless(name, checkpoint)]
    model_name = type(model).__name__
    _refuse(report["missing_keys"], f"the checkpoint lacks tensors that {model_name} needs")
    _refuse(unused, f"the checkpoint has tensors that {model_name} does not use")
    _refuse([name for name, *_ in report["mismatched_keys"]], "the config gives other shapes to tensors")


def _is_needless(name: str, checkpoint: Checkpoint) -> bool:
    """The key-value cache stays in 16 bits, and AutoGPTQ gave a bias of zeros to layers that have none."""
    layer, _, last = name.rpartition(".")
    if last == "bias" and layer in checkpoint.layers:
        return not copy_of(checkpoint.tensor(name)).any()
    return last in ("k_scale", "v_scale", "kv_scale", "k_bias", "v_bias")


def _find_places(
    model: "PreTrainedModel", stand_ins: dict[str, torch.Tensor], checkpoint: Checkpoint
) -> dict[str, str]:
    """The checkpoint's name for each linear layer that is to be replaced, by its name in the model.

    An embedding is no product, so its stand-in gets the weights' values here, as does a tied head.
    """
    layers = {tensor.data_ptr(): layer for layer, tensor in stand_ins.items()}
    users: dict[str, dict[str, torch.nn.Module]] = {layer: {} for layer in stand_ins}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding) and module.weight.data_ptr() in layers:
            users[layers[module.weight.data_ptr()]][name] = module
    lost = [
        layer for layer, modules in users.items() if not modules and not _is_ignored(model, f"{layer}.weight")
    ]
    _refuse(lost, f"{type(model).__name__} has no torch.nn.Linear of {model.dtype} for quantized layers")

    places: dict[str, str] = {}
    for layer, modules in users.items():
        if all(_is_plain_linear(module) for module in modules.values()):
            places |= dict.fromkeys(modules, layer)
            continue
        values = _values_of(checkpoint.weights(layer)).to(stand_ins[layer].dtype)
        for module in modules.values():
            module.weight.data = values
    return places


def _find_experts(model: "PreTrainedModel", experts: dict[str, StoredExperts]) -> dict[str, str]:
    """The model's name for each module of experts, by its name in the checkpoint."""
    holders = {
        frozenset(parameter.data_ptr() for parameter in module.parameters()): name
        for name, module in dense_experts(model).items()
    }
    places, lost = {}, []
    for layer, stored in experts.items():
        if name := holders.get(frozenset(each.data_ptr() for each in stored.stand_ins.values())):
            places[layer] = name
        elif not all(_is_ignored(model, key) for key in stored.stand_ins):
            lost.append(layer)
    _refuse(lost, f"{type(model).__name__} has no stacks of {model.dtype} for experts")
    return places


def _is_ignored(model: "PreTrainedModel", name: str) -> bool:
    """Whether the model's class says that it has no use for such a tensor, as of layers that draft tokens."""
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def _is_plain_linear(module: torch.nn.Module) -> bool:
    """A subclass with a `forward` of its own may compute anything. Falcon's only spells the product out."""
    return type(module).forward is torch.nn.Linear.forward or type(module).__name__ == "FalconLinear"


def _values_of(weights: Weights) -> torch.Tensor:
    values = torch.from_dlpack(weights.dequantize())
    return values if weights.pre_scale is None else values.mul_(copy_of(weights.pre_scale))


def _copies_of_stand_ins(model: "PreTrainedModel") -> list[str]:
    """All of such a tensor is NaN, so its first element tells."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    return [
        name
        for name, tensor in tensors
        if tensor.is_floating_point() and tensor.numel() and tensor[(0,) * tensor.ndim].isnan()
    ]


def _refuse(names: Collection[str], problem: str) -> None:
    if names:
        shown = ", ".join(map(repr, sorted(names)[:3]))
        raise ValueError(f"{problem}: {shown}" + (f" and {len(names) - 3} more" if len(names) > 3 else ""))
