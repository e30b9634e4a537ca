"""The first call runs on a host with no compiler, no network and nowhere to write."""

import os
import shutil
import subprocess

import pytest

# What finds the libraries and the GPU. Everything else is taken away.
KEPT_VARIABLES = ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES")


@pytest.fixture(params=["with_network", "without_network"])
def isolation(request):
    if request.param == "with_network":
        return []
    unshare = shutil.which("unshare")
    command = [unshare, "--map-root-user", "--net"]
    if not unshare or subprocess.run([*command, "true"], capture_output=True).returncode != 0:
        pytest.skip("unshare cannot take the network away from a process here")
    return command


def test_the_first_call_runs(on_each_device, checkpoint, tmp_path, isolation):
    # Root ignores permissions, but nobody can write below a file.
    unwritable = tmp_path / "file"
    unwritable.touch()
    environment = {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
    environment |= dict.fromkeys(("HOME", "TMPDIR", "PATH"), str(unwritable))
    before = set(tmp_path.rglob("*"))
    command = [*isolation, *on_each_device.command("verify", checkpoint)]
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "warning" not in result.stderr
    assert set(tmp_path.rglob("*")) == before
