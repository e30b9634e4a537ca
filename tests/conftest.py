"""What all Python tests share. GARFISH_CLI names the garfish command."""

import os
import re
import subprocess
from pathlib import Path

import pytest

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
REAL_MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
]


def _fail_unexcused_skip(report):
    """Where GARFISH_EXCUSED_SKIPS is set, only a reason that it matches lets a test or a file be skipped."""
    excuses = os.environ.get("GARFISH_EXCUSED_SKIPS")
    if excuses and report.skipped and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        if not re.search(excuses, reason):
            report.outcome, report.longrepr = "failed", f"This test should have run. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_unexcused_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_unexcused_skip((yield))


class Garfish:
    def __init__(self, program, device="cpu"):
        self.program = program
        self.device = device

    def command(self, *arguments):
        device = ["--device", self.device] if self.device else []
        return [str(part) for part in (self.program, *arguments, *device)]

    def attempt(self, *arguments, **options):
        return subprocess.run(self.command(*arguments), capture_output=True, text=True, **options)

    def __call__(self, *arguments):
        """Runs a command that must succeed, and returns its standard output."""
        result = self.attempt(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def error(self, *arguments, **options):
        """Runs a command that must fail with one line besides its progress, and returns that line."""
        result = self.attempt(*arguments, **options)
        assert result.returncode in (1, 2), result.stderr
        (line,) = [line for line in result.stderr.splitlines() if not line.startswith("[")]
        assert line.startswith("garfish: ")
        assert line.isprintable()
        return line

    def on(self, device):
        return Garfish(self.program, device)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test has a tuning cache of its own, and none touches the user's."""
    file = tmp_path_factory.mktemp("cache") / "tuning.json"
    monkeypatch.setenv("GARFISH_CACHE", str(file))
    return file


@pytest.fixture(scope="session")
def garfish():
    program = Path(os.environ.get("GARFISH_CLI", Path(__file__).parents[1] / "build" / "garfish")).resolve()
    assert program.is_file(), f"{program} does not exist; build it, or set GARFISH_CLI"
    return Garfish(program)


@pytest.fixture(scope="session")
def on_gpu(garfish):
    result = garfish.on("cuda").attempt("info")
    if result.returncode != 0:
        (pytest.fail if os.environ.get("GARFISH_REQUIRE_GPU") == "1" else pytest.skip)(result.stderr.strip())
    return garfish.on("cuda")


@pytest.fixture(params=["Cpu", "Gpu"])
def on_each_device(request):
    return request.getfixturevalue("on_gpu" if request.param == "Gpu" else "garfish")


def download(model):
    hub = pytest.importorskip("huggingface_hub")
    try:
        # By name, since not every mirror of the hub lists a model's files.
        files = [hub.hf_hub_download(model, name) for name in REAL_MODEL_FILES]
    except OSError as error:
        pytest.skip(f"cannot get {model}: {error}")
    return str(Path(files[0]).parent)


@pytest.fixture(scope="session")
def real_model():
    return download(REAL_MODEL)


@pytest.fixture(scope="session")
def real_mixture():
    return download(REAL_MIXTURE)
