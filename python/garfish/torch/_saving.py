"""Takes over `save_pretrained` for a model that holds a Garfish layer.

It would write the layer's tensors beside a config that says nothing of them, and the model would load with
random weights. A model of transformers gets a checkpoint instead, and any other is refused. A layer does not
know its parents, so the check goes into the classes that have that method.
"""

import functools
import inspect
import sys
from typing import Any

import torch

_SAVERS = (
    ("transformers.modeling_utils", "PreTrainedModel"),
    ("diffusers.models.modeling_utils", "ModelMixin"),
    ("huggingface_hub.hub_mixin", "PyTorchModelHubMixin"),
)


def take_over_saving(layer_class: type) -> None:
    _guard_imported_savers(layer_class)
    _guard_later_savers(layer_class)


@functools.cache
def _guard_later_savers(layer_class: type) -> None:
    """Those packages take seconds to import. One that is imported later is noticed when it builds a model."""
    hooks = torch.nn.modules.module
    hooks.register_module_module_registration_hook(lambda *_: _guard_imported_savers(layer_class))


def _guard_imported_savers(layer_class: type) -> None:
    if torch.compiler.is_compiling():  # Slicing a ModuleList calls the hook, which a graph must not hold.
        return
    for module, name in _SAVERS:
        if saver := getattr(sys.modules.get(module), name, None):
            _guard(saver, layer_class)


@functools.cache
def _guard(saver: Any, layer_class: type) -> None:  # noqa: ANN401
    save = saver.save_pretrained

    @functools.wraps(save)
    def save_pretrained(model: torch.nn.Module, *arguments: object, **options: object) -> object:
        saves_only_adapters = getattr(model, "_hf_peft_config_loaded", False)
        layers = (name for name, module in model.named_modules() if isinstance(module, layer_class))
        if saves_only_adapters or (layer := next(layers, None)) is None:
            return save(model, *arguments, **options)
        if saver.__name__ != "PreTrainedModel":
            raise ValueError(
                f"save_pretrained cannot store the Garfish layer {layer!r}, and the model would load with"
                " random weights; save the state_dict"
            )
        from garfish.torch._export import save_checkpoint  # It imports transformers.

        save_checkpoint(model, inspect.signature(save).bind(model, *arguments, **options).arguments)
        return None

    saver.save_pretrained = save_pretrained
