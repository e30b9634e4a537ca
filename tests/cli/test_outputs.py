"""An output appears complete or not at all, and replaces nothing unasked."""

import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from model_files import UP, gaussian, load, quantized_layers, shard, write_model
from safetensors.numpy import save_file


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("options", [["-o", "new"], ["-o", "checkpoint", "--force"]])
@pytest.mark.usefixtures("checkpoint")
def test_a_killed_run_changes_nothing(garfish, tmp_path, ending, options):
    # Its progress is far more than a pipe holds, so the run cannot finish while that is unread.
    tensors = {f"{'long' * 200}.{index}.weight": gaussian(1, 128) for index in range(2000)}
    model = write_model(tmp_path / "many", tensors)
    before = snapshot(tmp_path)
    command = garfish.command("quantize", model, "--include", "*", *options)
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any(line.startswith(b"[3/2000]") for line in process.stderr)
        process.send_signal(ending)
        assert process.wait() == -ending
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("command", ["quantize model -o checkpoint", "dequantize checkpoint -o dense"])
@pytest.mark.usefixtures("checkpoint")
def test_a_failed_write_changes_nothing(garfish, tmp_path, command):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    (tmp_path / "dense").write_text("earlier work")
    before = snapshot(tmp_path)
    assert "cannot write" in garfish.error(
        *command.split(), "--force", cwd=tmp_path, preexec_fn=limit_file_size
    )
    assert snapshot(tmp_path) == before


def test_a_folder_is_replaced_only_by_force(garfish, model, checkpoint, tmp_path):
    before = snapshot(tmp_path)
    assert "exists already" in garfish.error("quantize", model, "-o", checkpoint)
    assert snapshot(tmp_path) == before
    garfish("quantize", model, "-o", checkpoint, "--skip", "up_proj", "--force")
    assert len(quantized_layers(checkpoint)) == 1
    assert snapshot(tmp_path).keys() == before.keys()


def test_a_file_is_replaced_only_by_force(garfish, checkpoint, output):
    output.write_text("earlier work")
    assert "exists already" in garfish.error("dequantize", checkpoint, "-o", output)
    assert output.read_text() == "earlier work"
    garfish("dequantize", checkpoint, "-o", output, "--force")
    assert "lm_head.weight" in load(output)


def test_force_spares_the_inputs(garfish, checkpoint, tmp_path):
    x, link = tmp_path / "x", tmp_path / "link"
    save_file({f"{UP}.x": gaussian(1, 256)}, x)
    link.symlink_to(checkpoint / "model.safetensors")
    before = snapshot(tmp_path)
    for command in (
        ["dequantize", "-o", link],
        ["run", "--input", x, "-o", link],
        ["run", "--input", x, "-o", x],
    ):
        assert "is one of the inputs" in garfish.error(*command, checkpoint, "--force")
    assert snapshot(tmp_path) == before


def test_force_spares_what_is_not_an_earlier_output(garfish, model, checkpoint, tmp_path):
    (tmp_path / "letters").mkdir()
    (tmp_path / "letters/first.txt").write_text("irreplaceable")
    (tmp_path / "link").symlink_to(model)
    (checkpoint / "results").mkdir()
    before = snapshot(tmp_path)
    for target, cause in [
        (model, "is the model itself"),
        (tmp_path / "link", "is the model itself"),
        (tmp_path / "absent/../model", "is the model itself"),
        (tmp_path, "holds one of the inputs"),
        (tmp_path / "letters", "will not replace"),
        (checkpoint, "will not replace"),
        (tmp_path / "letters/first.txt", "is not a folder"),
    ]:
        assert cause in garfish.error("quantize", model, "-o", target, "--force")
    assert "not a regular file" in garfish.error(
        "dequantize", checkpoint, "-o", tmp_path / "letters", "--force"
    )
    assert snapshot(tmp_path) == before


def mode_of(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("file", ["config.json", "quantize_config.json", "model.safetensors.index.json"])
def test_force_spares_the_settings_that_were_read(garfish, checkpoint, tmp_path, file):
    shard(checkpoint)
    (checkpoint / "quantize_config.json").write_text("{}")
    before = snapshot(tmp_path)
    assert "is one of the inputs" in garfish.error(
        "dequantize", checkpoint, "-o", checkpoint / file, "--force"
    )
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "linked", ["model.safetensors", "config.json", "pytorch_model.bin", "extra/notes.txt"]
)
@pytest.mark.parametrize("hops", [1, 2])
def test_force_spares_a_folder_that_the_model_links_into(garfish, model, tmp_path, linked, hops):
    (model / "extra").mkdir()
    for name in ("pytorch_model.bin", "extra/notes.txt"):
        (model / name).write_text("irreplaceable")
    work = shutil.copytree(model, tmp_path / "work")
    (work / linked).unlink()
    (tmp_path / "hop").symlink_to(model / linked)
    (work / linked).symlink_to(model / linked if hops == 1 else tmp_path / "hop")
    before = snapshot(tmp_path)
    assert "holds one of the inputs" in garfish.error("quantize", work, "-o", model, "--force")
    assert snapshot(tmp_path) == before


def test_a_folder_that_exists_is_kept(garfish, model, output):
    output.mkdir(0o700)
    before = output.stat()
    for options in ([], ["--force"]):
        assert (
            garfish.attempt("quantize", model, "-o", ".", *options, cwd=output, umask=0o022).returncode == 0
        )
        assert (output.stat().st_ino, output.stat().st_mode) == (before.st_ino, before.st_mode)
        assert sorted(path.name for path in output.iterdir()) == ["config.json", "model.safetensors"]


def test_no_output_is_more_open_than_its_source_or_the_umask(garfish, model, output, tmp_path):
    modes = {"": 0o750, "model.safetensors": 0o640, "config.json": 0o666, "inner": 0o700, "inner/key": 0o600}
    (model / "inner").mkdir()
    (model / "inner/key").write_text("secret")
    for name, mode in modes.items():
        (model / name).chmod(mode)
    assert garfish.attempt("quantize", model, "-o", output, umask=0o022).returncode == 0
    assert {name: mode_of(output / name) for name in modes} == modes | {"config.json": 0o644}

    dense = tmp_path / "dense"
    for mode in (0o640, 0o600):
        assert garfish.attempt("dequantize", output, "-o", dense, "--force", umask=0o022).returncode == 0
        assert mode_of(dense) == mode
        dense.chmod(0o600)


def test_what_a_model_needs_is_copied_from_its_subfolders(garfish, model):
    needed = [
        "additional_chat_templates/tool_use.jinja",
        "1_Pooling/config.json",
        "2_Dense/model.safetensors",
        "3_Router/query/pytorch_model.bin",
        "sparse_linear.pt",
    ]
    needless = ["onnx/model.onnx", "original/consolidated.00.pth", "checkpoint-500/optimizer.pt", ".git/HEAD"]
    for name in needed + needless:
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).write_text(name)
    (model / "loop").mkdir()
    (model / "loop/again").symlink_to(".")
    (model / "loop/twice").symlink_to(".")
    garfish("quantize", model, "-o", model / "first")
    for _ in range(2):
        report = garfish("quantize", model, "-o", model / "second", "--force")
    assert "Not copied: checkpoint-500, first, loop, onnx, original, second\n" in report
    copied = {
        str(path.relative_to(model / "second")) for path in (model / "second").rglob("*") if path.is_file()
    }
    assert copied == {*needed, "config.json", "model.safetensors"}
    assert [(model / "second" / name).read_text() for name in needed] == needed


@pytest.mark.parametrize(("value", "cause"), [(1e5, f"tensor '{UP}.x'"), (6e4, f"the result '{UP}.y'")])
def test_run_refuses_values_past_the_range_of_f16(on_each_device, checkpoint, tmp_path, output, value, cause):
    save_file({f"{UP}.x": np.full((2, 256), value, np.float32)}, tmp_path / "x")
    command = ["run", checkpoint, "--input", tmp_path / "x", "-o", output]
    assert f"{cause} has values past the range of f16" in on_each_device.error(*command, "--dtype", "f16")
    assert not output.exists()
    on_each_device(*command, "--dtype", "bf16")


def test_dequantize_refuses_values_past_the_range_of_f16(garfish, tmp_path, output):
    model = write_model(tmp_path / "model", {f"{UP}.weight": 1e6 * gaussian(8, 128, dtype=np.float32)})
    garfish("quantize", model, "-o", tmp_path / "checkpoint")
    error = garfish.error("dequantize", tmp_path / "checkpoint", "-o", output, "--dtype", "f16")
    assert f"layer '{UP}' has values past the range of f16" in error


def peak_memory(command):
    # A child's peak starts from the size of its parent, so it is given a small one.
    measure = (
        "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, capture_output=True); "
    )
    measure += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    return 1024 * int(subprocess.check_output([sys.executable, "-c", measure, *command]))


def test_memory_does_not_grow_with_the_number_of_layers(garfish, tmp_path):
    peaks = {}
    for blocks in (1, 12):
        model, checkpoint = tmp_path / f"model{blocks}", tmp_path / f"checkpoint{blocks}"
        garfish("sample-model", "-o", model, "--hidden-size", 512, "--blocks", blocks)
        peaks[blocks] = max(
            peak_memory(garfish.command("quantize", model, "-o", checkpoint, "--method", "absmax")),
            peak_memory(garfish.command("dequantize", checkpoint, "-o", tmp_path / f"dense{blocks}")),
        )
    # The allocator may keep a few freed layers.
    assert peaks[12] - peaks[1] < (tmp_path / "model12/model.safetensors").stat().st_size / 3
