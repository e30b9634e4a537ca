"""Which layers the plugin leaves to vLLM. Weight-only FP8 serves here, since vLLM runs it on any device."""

import dataclasses
import re

import pytest
import torch
from checkpoint_formats import FORMATS, compressed_integers
from loaded_models import DEVICE, Rank

from garfish import Scheme
from garfish.vllm import _policy

DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def model(tmp_path):
    FORMATS["ct-fp8a16-tensor"].write(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.skipif(DEVICE.type != "cpu", reason="this needs vLLM on a CPU")
def test_a_cpu_is_left_alone_by_default(model, monkeypatch, log):
    monkeypatch.delenv("GARFISH_VLLM")
    assert not Rank(model).runs_on_garfish(DOWN)
    (line,) = log
    assert "leaves layers of Scheme('fp8a16') to vLLM: it is not known to be faster on this device" in line


@pytest.mark.skipif(
    DEVICE.type == "cpu" or not re.search("H[12]00", torch.cuda.get_device_name()),
    reason="this needs an H100 or an H200",
)
def test_a_measured_gpu_needs_no_setting(tmp_path, monkeypatch):
    monkeypatch.delenv("GARFISH_VLLM")
    for name, is_taken in {"ct-w4a16": True, "awq": True, "ct-nvfp4": True, "ct-fp8-output": False}.items():
        FORMATS[name].write(tmp_path / name)
        assert Rank(tmp_path / name).runs_on_garfish(DOWN) == is_taken


def test_an_explicit_back_end_wins(model, log):
    assert not Rank(model, linear_backend="marlin").runs_on_garfish(DOWN)
    assert log == {"Garfish leaves w8a16_fp8 layers to vLLM: --linear-backend is marlin"}


@pytest.mark.parametrize(
    ("gpu", "scheme", "is_taken"),
    [
        ("NVIDIA H100 80GB HBM3", Scheme("w4a16"), True),
        ("NVIDIA H200", Scheme("w4a16", zero_kind="point"), True),
        ("NVIDIA H200", Scheme("w4a8-fast"), True),
        ("NVIDIA H200", Scheme("w4a8"), False),
        ("NVIDIA H20", Scheme("w4a16"), False),
        ("NVIDIA B200", Scheme("w4a16"), False),
        (
            "NVIDIA H200",
            Scheme("fp8", group_size=128, group_outputs=128, input_rounding="fp8_per_group"),
            False,
        ),
    ],
)
def test_the_default_takes_what_has_been_measured(model, monkeypatch, gpu, scheme, is_taken):
    rank = Rank(model)
    monkeypatch.delenv("GARFISH_VLLM")
    for name, value in {"is_cpu": False, "is_cuda": True, "get_device_name": gpu}.items():
        monkeypatch.setattr(_policy.current_platform, name, lambda value=value: value)
    monkeypatch.setattr(_policy, "_device", lambda: str(DEVICE))
    with rank.current():
        assert (_policy.objection(scheme, torch.bfloat16) is None) == is_taken
        rank.config.offload_config.prefetch.offload_group_size = 2
        assert _policy.objection(scheme, torch.bfloat16) is not None
        monkeypatch.setattr(_policy, "_device", lambda: "cuda:99")
        assert "cuda:99" in _policy.obstacle(scheme, torch.bfloat16)


@pytest.mark.skipif(
    DEVICE.type != "cpu", reason="this needs vLLM on a CPU: its GPU kernels refuse some of these"
)
@pytest.mark.parametrize(
    ("checkpoint_format", "reason"),
    [
        (
            compressed_integers(inputs={"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True}),
            "rounds activations to integers",
        ),
        (compressed_integers(group=512), "group"),
        (
            dataclasses.replace(FORMATS["ct-w4a16"], dtype=torch.float32),
            "takes no activations of torch.float32",
        ),
    ],
)
def test_layers_that_garfish_would_get_wrong_are_left(tmp_path, log, checkpoint_format, reason):
    checkpoint_format.write(tmp_path / "model")
    layer = Rank(tmp_path / "model", dtype=checkpoint_format.dtype).layers[DOWN]
    assert "Garfish" not in type(layer.scheme.kernel).__name__
    assert any("leaves" in line and reason in line for line in log)
