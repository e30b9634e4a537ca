"""What the arguments of transformers' `from_pretrained` mean to Garfish. It imports transformers."""

import copy
import functools
import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import meta_device_safe_creation_ops
from transformers.integrations.peft import maybe_load_adapters

from garfish import _core

# Each `quant_method` that Garfish reads, and the file in which older tools kept its settings.
_METHODS = {
    "auto-round": None,
    "awq": "quant_config.json",
    "compressed-tensors": None,
    "fp8": None,
    "gptq": "quantize_config.json",
    "modelopt": "hf_quant_config.json",
    "mxfp4": None,
}
_OF_THE_HUB = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_PASSED_ON = (
    "allow_all_kernels",
    "attn_implementation",
    "experts_implementation",
    "generation_config",
    "kernel_config",
    "kernels_mode",
    "key_mapping",
    "use_kernels",
)
_READ_HERE = (
    *_OF_THE_HUB,
    "adapter_kwargs",
    "adapter_name",
    "config",
    "device_map",
    "dtype",
    "output_loading_info",
    "quantization_config",
    "subfolder",
    "torch_dtype",
    "trust_remote_code",
)
# None of these changes a model that is read from safetensors onto one device.
_WITHOUT_EFFECT = (
    "_commit_hash",
    "_from_auto",
    "_from_pipeline",
    "code_revision",
    "disable_mmap",
    "low_cpu_mem_usage",
    "name_or_path",
    "offload_buffers",
    "offload_folder",
    "offload_state_dict",
    "tqdm_class",
    "use_safetensors",
    "weights_only",
)
_ONE_DEVICE = "Garfish puts the whole model on one device"
_REFUSED = {
    **dict.fromkeys(("device_mesh", "distributed_config", "max_memory", "tp_plan", "tp_size"), _ONE_DEVICE),
    **dict.fromkeys(("gguf_file", "state_dict", "variant"), "Garfish reads the model's usual safetensors"),
    "fusion_config": "Garfish fuses layers itself",
    "ignore_mismatched_sizes": "Garfish leaves no layer random",
    "proxies": "set HTTPS_PROXY instead",
}


def is_read_by_garfish(settings: Mapping[str, object]) -> bool:
    """Older files of ModelOpt and of compressed-tensors name no method."""
    if method := settings.get("quant_method") or settings.get("method"):
        return str(method).lower() in _METHODS or str(method).lower().startswith("modelopt_")
    return "quant_algo" in settings or "config_groups" in settings


def expand_user(name: str | os.PathLike[str]) -> str:
    """Not through `Path`, which would make "./name" look like a name on the hub."""
    return os.path.expanduser(name)  # noqa: PTH111


class _Location:
    """Where a model's files are. The name may be that of a PEFT adapter, which then names the model."""

    def __init__(self, name: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        self.hub = {key: options[key] for key in _OF_THE_HUB if options.get(key) is not None}
        self.subfolder = options.get("subfolder") or ""
        self.adapter_options = dict(options.get("adapter_kwargs") or {})
        # An `Auto` class that has found an adapter passes it so, with the name of its model.
        self.adapter, self.name = self.adapter_options.pop("_adapter_model_path", None), os.fspath(name)
        if self.adapter is None:
            self.adapter, self.name, _ = maybe_load_adapters(self.name, self.file_options)
            self.adapter_options = self.file_options | self.adapter_options
        if self.name != os.fspath(name):  # The revision was the adapter's.
            self.hub.pop("revision", None)

    @property
    def file_options(self) -> dict[str, Any]:
        return self.hub | {"subfolder": self.subfolder}

    def has_file(self, file: str) -> bool:
        try:
            return transformers.utils.cached_file(self.name, file, **self.file_options) is not None
        except OSError:
            return False

    def folder(self) -> Path:
        """Downloads the configs and tensors, if the name is one on the hub."""
        if Path(self.name).exists() or self.name.startswith(("/", ".")):
            return Path(self.name, self.subfolder)
        start = f"{self.subfolder.strip('/')}/" if self.subfolder else ""
        patterns = {
            "allow_patterns": [f"{start}*.json", f"{start}*.safetensors"],
            "ignore_patterns": [f"{start}*/*"],
        }
        return Path(huggingface_hub.snapshot_download(self.name, **patterns, **self.hub), self.subfolder)


def class_named_by_config(name: str, options: Mapping[str, Any]) -> type[PreTrainedModel]:
    location = _Location(name, options)
    stored, _ = PreTrainedConfig.get_config_dict(location.name, **location.file_options)
    if not stored:
        raise FileNotFoundError(f"{location.name!r} has no config.json")
    architecture = next(iter(stored.get("architectures") or []), "")
    found = getattr(transformers, architecture, None)
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel)):
        raise ValueError(
            f"the config's architecture {architecture!r} is no model of transformers; correct it in"
            " config.json, or give garfish.torch.from_pretrained a model_class"
        )
    return found


class Request:
    """One call of a model class's `from_pretrained`."""

    def __init__(
        self,
        model_class: type[PreTrainedModel],
        name: str | os.PathLike[str] | None,
        arguments: Sequence[object],
        options: Mapping[str, Any],
    ) -> None:
        if name is None:
            raise ValueError("Garfish loads a folder or a name on the hub; for a state_dict, use quantize_")
        self.model_class, self.arguments, self.options = model_class, arguments, options
        self.location = _Location(name, options)

    def is_for_garfish(self) -> bool:
        """Whether the checkpoint is quantized, in one of the formats that Garfish reads."""
        location = self.location
        if self.options.get("gguf_file") or not location.has_file("config.json"):
            return False
        stored, _ = PreTrainedConfig.get_config_dict(location.name, **location.file_options)
        for section in (stored, stored.get("text_config") or {}):
            if settings := section.get("quantization_config") or section.get("compression_config"):
                return is_read_by_garfish(settings)
        return any(location.has_file(file) for file in _METHODS.values() if file)

    @functools.cached_property
    def folder(self) -> Path:
        return self.location.folder()

    def device(self) -> torch.device:
        wanted = self.options.get("device_map")
        if wanted is None:
            return torch.get_default_device()
        if wanted in ("auto", "balanced", "balanced_low_0", "sequential"):
            return torch.device(_core.preferred_device())
        places = list(wanted.values()) if isinstance(wanted, Mapping) else [wanted]
        if "disk" in places or len(devices := set(map(torch.device, places))) != 1:
            raise ValueError(f"device_map is {wanted!r}, but {_ONE_DEVICE}")
        return torch.empty(0, device=devices.pop()).device  # "cuda" gets its index.

    def dtype(self, config: PreTrainedConfig) -> torch.dtype:
        wanted = self.options.get("dtype") or self.options.get("torch_dtype") or "auto"
        if wanted == "auto":
            return torch.float16 if config.dtype == torch.float16 else torch.bfloat16
        dtype = getattr(torch, wanted, None) if isinstance(wanted, str) else wanted
        if dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(
                f"dtype is {wanted!r}, but quantized layers take torch.bfloat16 or torch.float16"
            )
        return dtype

    def config(self) -> tuple[PreTrainedConfig, dict[str, Any]]:
        """The config as the options change it, and the other options that the model's constructor takes.

        It lacks its quantization, for which transformers would want another package.
        """
        for key, reason in _REFUSED.items():
            if self.options.get(key):
                raise ValueError(f"{key} cannot be honoured: {reason}")
        known = (*_PASSED_ON, *_READ_HERE, *_WITHOUT_EFFECT, *_REFUSED)
        rest = {key: value for key, value in self.options.items() if key not in known}
        config = copy.deepcopy(self.options.get("config"))
        if not isinstance(config, PreTrainedConfig):
            read = self.model_class.config_class.from_pretrained
            config, rest = read(config or self.folder, return_unused_kwargs=True, **rest)
        for section in (config, config.get_text_config(decoder=True)):
            vars(section).pop("quantization_config", None)
        rest = {key: value for key, value in rest.items() if key not in known}
        try:
            inspect.signature(self.model_class.__init__).bind(None, config, *self.arguments, **rest)
        except TypeError as error:
            raise ValueError(f"from_pretrained of {self.model_class.__name__} {error}") from None
        return config, rest

    def skeleton(self, config: PreTrainedConfig, model_options: Mapping[str, Any]) -> PreTrainedModel:
        """The model's modules, with no memory for their tensors."""
        with torch.device("meta"), meta_device_safe_creation_ops():
            return self.model_class(copy.deepcopy(config), *self.arguments, **model_options)

    def passed_on(self) -> dict[str, Any]:
        return {key: self.options[key] for key in _PASSED_ON if key in self.options}

    def finish(self, model: PreTrainedModel) -> None:
        """What transformers does with a model's name once it has the tensors."""
        model.name_or_path = model.config.name_or_path = self.location.name
        if model.can_generate() and self.options.get("generation_config") is None:
            has_own_file = (self.folder / "generation_config.json").exists()
            source = {} if has_own_file else {"config_file_name": "config.json", "_from_model_config": True}
            model.generation_config = transformers.GenerationConfig.from_pretrained(self.folder, **source)
        if (adapter := self.location.adapter) is not None:
            name = self.options.get("adapter_name")
            model.load_adapter(adapter, name, adapter_kwargs=self.location.adapter_options)
