"""The plugin that runs vLLM's quantized layers and experts on Garfish. Each of vLLM's processes loads it."""

import functools
import importlib.metadata
import logging
import os

_TESTED_RELEASE = "0.36"

# Loggers under this name print through vLLM's handlers.
_logger = logging.getLogger("vllm.garfish")


@functools.cache
def register() -> None:
    """The entry point. Whatever goes wrong here, vLLM starts as it would without Garfish."""
    mode = os.environ.get("GARFISH_VLLM", "")
    if mode == "0":
        return
    if mode not in ("", "1"):
        _logger.warning("Garfish stays out: GARFISH_VLLM is %r but must be 0, 1 or unset", mode)
        return
    try:
        version = importlib.metadata.version("vllm")
        if version.split(".")[:2] != _TESTED_RELEASE.split("."):
            _logger.warning("Garfish stays out: it is tested with vLLM %s, not %s", _TESTED_RELEASE, version)
            return
        from garfish.vllm import _configs, _experts, _internals, _kernels, _router

        _internals.offer_kernels(_kernels.KERNELS)
        _internals.offer_experts(_experts.method_for, _router.adopt)
        _internals.offer_fusion()
        _configs.register()
    except Exception as error:
        _logger.warning("Garfish stays out: this vLLM is not as it expects (%r)", error)
