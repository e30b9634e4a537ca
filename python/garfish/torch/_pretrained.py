"""The ways to load a model of transformers onto Garfish. They import transformers only when called."""

import os
from typing import TYPE_CHECKING, Any

import torch

from garfish import _core

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from garfish.torch._quantizer import GarfishConfig


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    model_class: type[Any] | None = None,
    weight_only: bool = False,
    fast_w4a8: bool = False,
    fuse: bool = True,
    batch_invariant: bool = False,
    quantization_config: "GarfishConfig | None" = None,
    **options: Any,  # noqa: ANN401
) -> "PreTrainedModel":
    """Loads a quantized checkpoint from a folder or the Hugging Face hub, and never holds its layers dense.

    By default the model is on the first usable GPU, or else the CPU, and of the class that its config names.
    `model_class` is another class, or an `Auto` one. `weight_only`, `fast_w4a8`, `fuse` and `batch_invariant`
    are as in `GarfishConfig`, and `options` are those of transformers' `from_pretrained`, such as `dtype`.
    """
    from garfish.torch._arguments import class_named_by_config, expand_user
    from garfish.torch._quantizer import GarfishConfig

    settings = GarfishConfig(
        weight_only=weight_only, fast_w4a8=fast_w4a8, fuse=fuse, batch_invariant=batch_invariant
    )
    if quantization_config is not None:
        if not isinstance(quantization_config, GarfishConfig):
            raise ValueError(f"quantization_config is a {type(quantization_config).__name__}, not Garfish's")
        if settings != GarfishConfig():
            raise ValueError(
                "give weight_only, fast_w4a8, fuse and batch_invariant to the quantization_config"
            )
        settings = quantization_config
    if options.get("device_map") is None:
        options["device_map"] = _core.preferred_device() if device is None else device
    elif device is not None:
        raise ValueError("pass device or device_map, not both")
    options.setdefault("trust_remote_code", False)
    name = expand_user(name_or_path)
    model_class = model_class or class_named_by_config(name, options)
    return model_class.from_pretrained(name, quantization_config=settings, **options)


def patch_transformers(
    *, weight_only: bool = False, fast_w4a8: bool = False, fuse: bool = True, batch_invariant: bool = False
) -> None:
    """From now on, transformers' own `from_pretrained` loads quantized checkpoints onto Garfish.

    So does whatever calls it, such as `pipeline`. Dense models, and formats that Garfish does not read, load
    as before. The arguments are as in `GarfishConfig`.
    """
    from garfish.torch._quantizer import GarfishConfig

    GarfishConfig.default = GarfishConfig(
        weight_only=weight_only, fast_w4a8=fast_w4a8, fuse=fuse, batch_invariant=batch_invariant
    )
