"""An output appears complete or not at all, and replaces nothing unasked."""

import resource
import signal
import subprocess
import sys

import pytest
from model_files import UP, gaussian, load, quantized_layers, write_model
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
        (tmp_path, "will not replace"),
        (tmp_path / "letters", "will not replace"),
        (checkpoint, "will not replace"),
        (tmp_path / "letters/first.txt", "is not a folder"),
    ]:
        assert cause in garfish.error("quantize", model, "-o", target, "--force")
    assert "not a regular file" in garfish.error(
        "dequantize", checkpoint, "-o", tmp_path / "letters", "--force"
    )
    assert snapshot(tmp_path) == before


def test_an_empty_folder_is_filled_with_the_usual_permissions(garfish, model, output):
    output.mkdir()
    assert garfish.attempt("quantize", model, "-o", ".", cwd=output, umask=0o027).returncode == 0
    assert output.stat().st_mode & 0o777 == 0o750
    assert (output / "model.safetensors").stat().st_mode & 0o777 == 0o640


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
