"""These tests need vLLM, SGLang and an installed Garfish, which scripts/test-servers provides.

They run on the CPU, unless GARFISH_REQUIRE_GPU is 1.
"""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

os.environ.update(
    VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1"
)
if os.environ.get("GARFISH_REQUIRE_GPU") != "1":
    os.environ.update(
        VLLM_TARGET_DEVICE="cpu",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        TRITON_INTERPRET="1",
        CUDA_VISIBLE_DEVICES="",
    )
sys.path.append(str(Path(__file__).parents[1] / "cli"))  # For its writers of models.
pytest.register_assert_rewrite("engines", "loaded_models")


@pytest.fixture(scope="session", autouse=True)
def vllm_environment(tmp_path_factory):
    """A cache of vLLM's own, and on a CPU the plugin that lets its CUDA wheel run there."""
    folder = tmp_path_factory.mktemp("vllm")
    if os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
        package = folder / "cpu_stand_ins-0.dist-info"
        package.mkdir()
        (package / "METADATA").write_text("Name: cpu_stand_ins\nVersion: 0\n")
        (package / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu = cpu_stand_ins:register\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", os.environ.get("VLLM_CACHE_ROOT", str(folder / "cache")))
        patch.setenv("PYTHONPATH", f"{folder}:{Path(__file__).parent}", prepend=":")
        patch.syspath_prepend(folder)
        yield


@pytest.fixture(autouse=True)
def garfish_takes_all(monkeypatch):
    monkeypatch.setenv("GARFISH_VLLM", "1")


@pytest.fixture
def log(monkeypatch):
    """vLLM's own logger says each line once in a process, which may have been in an earlier test."""
    lines = set()
    logger = SimpleNamespace(info_once=lambda message, *arguments: lines.add(message % arguments))
    monkeypatch.setattr("garfish.vllm._policy._logger", logger)
    return lines
