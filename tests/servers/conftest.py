"""These tests need vLLM and SGLang, which scripts/test-servers installs. They run on the CPU."""

import os
import sys
from pathlib import Path

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
)
sys.path.append(str(Path(__file__).parents[1] / "cli"))  # For its writers of models.
