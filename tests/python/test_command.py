"""What the command that pip installs adds to the compiled program, apart from PyTorch."""

import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="module")
def hub(command, tmp_path_factory):
    """A cache of the hub that holds owner/dense and owner/quantized."""
    cache = tmp_path_factory.mktemp("hub")
    folders = {}
    for name in ("dense", "quantized"):
        repository, commit = cache / f"models--owner--{name}", "0" * 40
        (repository / "refs").mkdir(parents=True)
        (repository / "refs" / "main").write_text(commit)
        folders[name] = repository / "snapshots" / commit
    command("sample-model", "-o", folders["dense"], "--hidden-size", 128, "--blocks", 1)
    command("quantize", folders["dense"], "-o", folders["quantized"])
    return cache


@pytest.fixture
def run(hub, tmp_path):
    def run(*arguments, python=("-m", "garfish")):
        environment = os.environ | {"HF_HUB_CACHE": str(hub), "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, *python, *arguments, "--device", "cpu"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, errors="replace")

    return run


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("inspect owner/quantized", "7 quantized layers"),
        ("verify owner/quantized --m 1", "Device: cpu"),
        ("dequantize owner/quantized -o x.safetensors", "as f32 to x.safetensors"),
        ("bench --model owner/quantized --m 1 --only plain", "w4a16 g128 zp"),
    ],
)
def test_commands_take_names_on_the_hub(run, arguments, words):
    result = run(*arguments.split())
    assert result.returncode == 0, result.stderr
    assert words in result.stdout


def test_only_a_model_is_looked_up_and_a_folder_comes_first(run, tmp_path):
    result = run(
        "quantize",
        "owner/dense",
        "-o",
        "owner/quantized",
        "--scheme",
        "fp8",
        python=("-X", "importtime", "-m", "garfish"),
    )
    assert result.stdout.endswith("Wrote owner/quantized\n")
    assert not [line for line in result.stderr.splitlines() if line.endswith((" torch", " transformers"))]
    assert (tmp_path / "owner" / "quantized" / "config.json").exists()
    assert "fp8" in run("inspect", "owner/quantized").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("inspect owner/absent", 1, "there is no folder 'owner/absent', and no model of that name"),
        ("inspect ./owner/quantized", 1, "'./owner/quantized' does not exist"),
        ("inspect some/deep/folder", 1, "does not exist"),
        ("inspect \udcff", 1, "does not exist"),
        ("bench --model llama3-8c", 2, "must be llama3-8b"),
        ("quantize owner/absent", 2, "--output is required"),
    ],
)
def test_a_mistyped_name_gets_one_line(run, arguments, status, words):
    result = run(*arguments.split())
    assert (result.returncode, len(result.stderr.splitlines())) == (status, 1)
    assert words in result.stderr


@pytest.mark.parametrize("arguments", ["compare owner/dense b", "quantize owner/dense -o b --calibrate"])
def test_without_torch_the_package_is_named(run, arguments):
    program = "import sys; sys.modules['torch'] = None; from garfish.__main__ import main; main()"
    assert "install garfish[transformers]" in run(*arguments.split(), python=("-c", program)).stderr
