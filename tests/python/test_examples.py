"""The Python examples in the documents run as they stand."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def run_examples(document, folder):
    examples = re.findall(
        r"^```python\n(.*?)^```", (CHECKOUT / document).read_text(), re.DOTALL | re.MULTILINE
    )
    assert examples
    result = subprocess.run(
        [sys.executable, "-c", "\n".join(examples)], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(autouse=True)
def _needs_transformers():
    pytest.importorskip("transformers")


def test_readme(real_checkpoint):
    assert re.match(r"The garfish is( \S+){3}", run_examples("README.md", real_checkpoint.parent))


def test_manual(real_checkpoint, monkeypatch):
    """The variables are torchrun's, for one rank on a free port."""
    for name, value in {
        "RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert run_examples("docs/python.md", real_checkpoint.parent).startswith("(8, 512)")
