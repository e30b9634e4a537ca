"""Judges the tensors that transformers reports as missing from a checkpoint, or as unused by the model."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Attention and its cache stay in 16 bits, and so does the input of a layer that is not quantized.
_NEEDLESS_SCALES = (
    *(f"{tensor}_{part}" for tensor in ("q", "k", "v", "kv") for part in ("scale", "zero_point")),
    "k_bias",
    "v_bias",
    "prob_scale",
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "output_scale",
    "_amax",
)
# Older versions of transformers stored these buffers, which the model computes from its config.
_COMPUTED = ("causal_mask", "inv_freq", "masked_bias", "position_ids")
_DRAFT_BLOCK_SETTINGS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def check_report(report: Mapping[str, Any], model: "PreTrainedModel", factors: Collection[str] = ()) -> None:
    """`factors` are the last parts of names that would otherwise pass for needless scales."""
    check_nothing_is_random(report["missing_keys"], report["mismatched_keys"], model)
    unused = [name for name in report["unexpected_keys"] if would_change_the_result(name, model, factors)]
    refuse(unused, f"the checkpoint has tensors that {type(model).__name__} does not use")


def check_nothing_is_random(
    missing: Collection[str], mismatched: Collection[tuple[str, object, object]], model: "PreTrainedModel"
) -> None:
    """transformers initializes these tensors anew. Each mismatched one comes with its two shapes."""
    needed = [name for name in missing if not _is_of_a_new_head(name, model)]
    refuse(needed, f"the checkpoint lacks tensors that {type(model).__name__} needs")
    refuse([name for name, *_ in mismatched], "the config gives other shapes to tensors")


def would_change_the_result(name: str, model: "PreTrainedModel", factors: Collection[str] = ()) -> bool:
    """Whether an unused tensor is of a layer or a block that the model runs, or of a further block.

    Any other is of a part that the class leaves out, such as another head, a tower or a draft model.
    """
    *path, last = name.split(".")
    if last in (*_NEEDLESS_SCALES, *_COMPUTED) and last not in factors:
        return False
    modules, rest = _follow(path, model)
    innermost = modules[-1]
    if not rest and isinstance(getattr(innermost, "weight", None), torch.Tensor):
        return True
    if not rest and last == "bias" and "Attention" in type(innermost).__name__:  # A causal mask.
        return False
    if rest and rest[0].isdigit() and isinstance(innermost, torch.nn.ModuleList):
        config = model.config.get_text_config(decoder=True)
        drafts = max(getattr(config, setting, None) or 0 for setting in _DRAFT_BLOCK_SETTINGS)
        return int(rest[0]) >= len(innermost) + drafts
    if rest and getattr(innermost, "is_kv_shared_layer", False):
        return rest[0] not in ("k_proj", "v_proj", "k_norm", "v_norm")
    return any(isinstance(module, torch.nn.ModuleList) for module in modules)


def _follow(path: list[str], model: "PreTrainedModel") -> tuple[list[torch.nn.Module], list[str]]:
    """The modules along a path as far as the model has them, and the rest of the path.

    The checkpoint may be of a base model while the class has a head, or the other way round.
    """
    if path[:1] == [model.base_model_prefix]:
        modules, path = [model.base_model], path[1:]
    else:
        modules = [model if not path or path[0] in model._modules else model.base_model]
    while path and (child := modules[-1]._modules.get(path[0])) is not None:
        modules.append(child)
        path = path[1:]
    return modules, path


def _is_of_a_new_head(name: str, model: "PreTrainedModel") -> bool:
    """A class for another task than the checkpoint's has one, for an adapter to fill. transformers warns."""
    if type(model).__name__ in (model.config.architectures or [type(model).__name__]):
        return False
    owner = model.get_submodule(name.rpartition(".")[0])
    is_in_base = any(owner is module for module in model.base_model.modules())
    return "pooler" in name.split(".") or not (is_in_base or owner is model.get_output_embeddings())


def refuse(names: Collection[str], problem: str) -> None:
    if names:
        shown = ", ".join(map(repr, sorted(names)[:3]))
        raise ValueError(f"{problem}: {shown}" + (f" and {len(names) - 3} more" if len(names) > 3 else ""))
