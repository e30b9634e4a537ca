"""The plugin's entry point, beside a vLLM that it must leave alone. tests/servers has the real one."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("version", "mode", "message"),
    [
        ("0.37.0", "1", "it is tested with vLLM 0.36, not 0.37.0"),
        ("0.3.6", "", "it is tested with vLLM 0.36, not 0.3.6"),
        ("0.36.1", "", "this vLLM is not as it expects"),
        ("0.36.0", "off", "GARFISH_VLLM is 'off' but must be 0, 1 or unset"),
        ("0.36.0", "0", None),
    ],
)
def test_it_stays_out_with_one_line(tmp_path, version, mode, message):
    (tmp_path / "vllm.py").touch()
    (tmp_path / f"vllm-{version}.dist-info").mkdir()
    (tmp_path / f"vllm-{version}.dist-info" / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    program = "from garfish.vllm import register; register(); register()"
    environment = os.environ | {"GARFISH_VLLM": mode}
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0
    assert [f"Garfish stays out: {message}" in line for line in result.stderr.splitlines()] == [True] * bool(
        message
    )
