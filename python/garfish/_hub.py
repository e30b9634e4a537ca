"""Finds a model that is named by its path, or by its name on the Hugging Face hub."""

import os
import re

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)

# Other copies of the weights, which may be several times their size.
_NEEDLESS_FILES = [
    *(f"{stem}*" for stem in ("pytorch_model", "consolidated", "openvino", "onnx", "checkpoint-")),
    *(f"{folder}/*" for folder in ("coreml", "metal", "original", "runs")),
    *(f"*.{suffix}" for suffix in ("gguf", "h5", "msgpack", "nemo", "onnx", "onnx_data", "ot", "tflite")),
]


def local_path(model: str | os.PathLike[str]) -> str:
    """Downloads the model unless it is a path. Whatever exists, or cannot be a name on the hub, is one."""
    is_name = isinstance(model, str) and _HUB_NAME.fullmatch(model) and not model.endswith(".safetensors")
    if not is_name or os.path.lexists(model):
        return os.path.expanduser(model)  # noqa: PTH111 (`Path` would take "" for the current folder.)
    import huggingface_hub  # It takes longer to import than most commands take to run.

    try:
        return str(huggingface_hub.snapshot_download(model, ignore_patterns=_NEEDLESS_FILES))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"there is no folder {model!r}, and no model of that name came from the hub: {error}"
        ) from error
