"""run, dequantize, verify, bench and info."""

import json
import re

import numpy as np
import pytest
from model_files import (
    DOWN,
    UP,
    assert_product,
    decode,
    edit_tensors,
    gaussian,
    load,
    small_llama,
    stored_type,
)
from safetensors.numpy import save_file


def eighths(*shape):
    """Values that f16 and bf16 both hold exactly."""
    return np.round(gaussian(*shape, dtype=np.float32) * 8) / 8


@pytest.fixture
def input_file(tmp_path):
    def write(tensors):
        save_file(tensors, tmp_path / "input")
        return tmp_path / "input"

    return write


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_run(on_each_device, checkpoint, input_file, output, dtype):
    inputs = {f"{UP}.x": eighths(2, 3, 256), f"{DOWN}.x": eighths(576), "lm_head.x": eighths(5, 256)}
    file = input_file(inputs | {"token_ids": np.arange(3)})
    on_each_device("run", checkpoint, "--input", file, "-o", output, "--dtype", dtype)
    y, tensors = load(output), load(checkpoint / "model.safetensors")
    assert y.keys() == {f"{UP}.y", f"{DOWN}.y", "lm_head.y"}
    assert stored_type(output, f"{UP}.y") == dtype.upper()
    for layer in (UP, DOWN, "lm_head"):
        weights = tensors["lm_head.weight"] if layer == "lm_head" else decode(tensors, layer, 4)
        assert_product(y[f"{layer}.y"], inputs[f"{layer}.x"], weights, tensors.get(f"{layer}.bias", 0), dtype)


def test_run_keeps_a_16_bit_type_and_rounds_f32_to_bf16(garfish, checkpoint, input_file, output):
    def run(x):
        garfish("run", checkpoint, "--input", input_file({f"{UP}.x": x}), "-o", output, "--force")
        return stored_type(output, f"{UP}.y"), output.read_bytes()

    x = eighths(4, 256)
    assert run(x.astype(np.float16))[0] == "F16"
    assert run(x)[0] == "BF16"
    assert run(x * np.float32(1 - 2**-10)) == run(x)


def test_run_without_tokens(garfish, checkpoint, input_file, output):
    garfish("run", checkpoint, "--input", input_file({f"{UP}.x": eighths(2, 0, 256)}), "-o", output)
    assert load(output)[f"{UP}.y"].shape == (2, 0, 37)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({f"{UP}.x": eighths(2, 255)}, "[2, 255], but its layer has 256 inputs"),
        ({f"{UP}.x": gaussian()}, "[], but its layer has 256 inputs"),
        ({f"{UP}.x": np.zeros((2, 256), np.int32)}, "is I32"),
        ({"up_proj.x": eighths(2, 256)}, "no linear layer 'up_proj'"),
        ({"x": eighths(2, 256)}, "no tensor named after a layer"),
    ],
)
def test_run_refuses(garfish, checkpoint, input_file, output, inputs, cause):
    assert cause in garfish.error("run", checkpoint, "--input", input_file(inputs), "-o", output)
    assert not output.exists()


def test_dequantize_writes_every_linear_layer(on_each_device, checkpoint, output):
    on_each_device("dequantize", checkpoint, "-o", output, "--dtype", "f16")
    dense = load(output)
    assert dense.keys() == {f"{UP}.weight", f"{DOWN}.weight", "lm_head.weight"}
    expected = decode(load(checkpoint / "model.safetensors"), DOWN, 4).astype(np.float16)
    np.testing.assert_array_equal(dense[f"{DOWN}.weight"], expected, strict=True)
    np.testing.assert_array_equal(dense["lm_head.weight"], small_llama()["lm_head.weight"], strict=True)


def test_verify(on_each_device, checkpoint):
    report = on_each_device("verify", checkpoint)
    assert re.findall(r"^ok +(\S+)", report, re.MULTILINE) == [DOWN, UP, "lm_head"]
    assert "sampled" not in report


def test_verify_shards(on_each_device, checkpoint):
    report = on_each_device("verify", checkpoint, "--tp", 5, "--m", 2)
    assert "5 shards of each layer give the whole" in report
    assert f"in {3 * (1 + 2 * (5 + 1))} runs" in report


def test_verify_more_shards_than_outputs(garfish, checkpoint):
    assert "Verified 3 layers" in garfish("verify", checkpoint, "--tp", 30, "--m", 1, "--dtype", "bf16")


def test_verify_fails_on_a_miss(garfish, checkpoint):
    def add_a_vast_scale_to_weights_of_zero(tensors):
        """Beside it, the channel's other weights underflow in f16."""
        tensors[f"{UP}.weight_scale"] = np.tile(np.float32([1e30, 1]), (37, 1))
        tensors[f"{UP}.weight_packed"][:, :16] = tensors[f"{UP}.weight_zero_point"][:, 0] = 0

    edit_tensors(checkpoint, add_a_vast_scale_to_weights_of_zero)
    result = garfish.attempt("verify", checkpoint, "--m", 3, "--dtype", "f16")
    assert (result.returncode, result.stderr) == (1, "garfish: 1 of 3 runs missed the reference\n")
    assert f"MISS  {UP} at M = 3" in result.stdout


def test_verify_options(garfish, checkpoint):
    def runs(*options):
        return int(
            re.search(r"at M = 2, 5 in (\d+) runs", garfish("verify", "--m", "2,5", checkpoint, *options))[1]
        )

    assert runs() == runs("--portable") == 6
    assert runs("--all-tactics") > 6
    assert ", bf16)" in garfish("verify", checkpoint, "--dtype", "bf16")
    assert "were sampled" in garfish("verify", checkpoint, "--m", 2000)


def test_bench_json(on_each_device):
    result = json.loads(
        on_each_device("bench", "--shape", "1024x2048", "--m", "3", "--scheme", "w8a16", "--json")
    )
    assert list(result) == ["device", "rows"]
    assert result["device"].startswith(on_each_device.device)
    (row,) = result["rows"]
    assert list(row) == ["scheme", "n", "k", "m", "us", "chained_us", "cublas_us", "floor_us", "tuned"]
    assert list(row.values())[:4] == ["w8a16", 1024, 2048, 3]
    assert min(row["us"], row["chained_us"]) > 0
    if on_each_device.device == "cpu":
        assert row["cublas_us"] is row["floor_us"] is None


@pytest.mark.parametrize("ranks", [2, 4])
def test_bench_ranks(on_each_device, ranks):
    arguments = ("bench", "--ranks", ranks, "--shape", "512x2048", "--m", "1,3", "--bias", "--untuned")
    result = json.loads(on_each_device(*arguments, "--json"))
    assert list(result) == ["device", "ranks", "placement", "transport", "rows"]
    assert result["placement"].startswith(f"{ranks} ")
    assert [row["m"] for row in result["rows"]] == [1, 3]
    times = ("fused_us", "separate_us", "forward_us", "all_reduce_us")
    assert min(row[time] for row in result["rows"] for time in times) > 0


def test_bench_ranks_says_where_they_ran(garfish):
    table = garfish("bench", "--ranks", 2, "--shape", "256x512", "--m", 2)
    assert "Ranks: 2 threads on the CPU. Transport: the group's all-gather." in table
    assert "with tuned tactics" in table


def test_bench_sums_over_the_layers_of_a_checkpoint(garfish, tmp_path):
    garfish("sample-model", "-o", tmp_path / "model", "--hidden-size", 256, "--blocks", 3)
    garfish("quantize", tmp_path / "model", "-o", tmp_path / "checkpoint")
    table = garfish("bench", "--model", tmp_path / "checkpoint", "--m", 1)
    rows = re.findall(r"^1 +(\d+ x \d+) +(\d+) +w4a16 g128 zp +([\d.]+)", table, re.MULTILINE)
    assert {shape: int(count) for shape, count, _ in rows} == {
        "256 x 256": 6,
        "64 x 256": 6,
        "896 x 256": 6,
        "256 x 896": 3,
    }
    total = float(re.search(r"sum +21 +([\d.]+)", table)[1])
    assert total == pytest.approx(sum(int(count) * float(us) for _, count, us in rows), abs=22 * 0.05)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "a command is required"),
        ("quantise", "quantise"),
        ("verify", "CKPT is required"),
        ("bench --shape 4096", "must be NxK"),
        ("bench --shape 0x128", "must be NxK"),
        ("bench --shape 16777216x16777216", "cannot allocate"),
        ("bench --m 1,0", "--m"),
        ("bench --ranks 9", "--ranks"),
        ("bench --ranks 2 --only plain", "--ranks"),
        ("bench --model llama3-7b", "must be llama3-8b, llama3-70b, "),
        ("bench --dtype f32", "must be one of f16|bf16"),
        ("sample-model -o unused --hidden-size 100", "multiple of 64"),
    ],
)
def test_bad_arguments(garfish, tmp_path, arguments, cause):
    assert cause in garfish.error(*arguments.split(), cwd=tmp_path)


def test_info_gives_a_reason_for_each_component(garfish):
    report = garfish.on(None)("info")
    for component in ("CPU back end", "CUDA back end", "CUDA driver", "GPU", "cuBLASLt", "NCCL"):
        assert re.search(rf"^{component}.* (yes|no) +\S", report, re.MULTILINE)
    has_gpu = garfish.on("cuda").attempt("info").returncode == 0
    assert f"Device: {'cuda:0' if has_gpu else 'cpu'} (" in report


def test_an_unusable_device_is_an_error(garfish, checkpoint):
    assert "unknown device 'tpu'" in garfish.on("tpu").error("verify", checkpoint)
    assert "cuda:99" in garfish.on("cuda:99").error("verify", checkpoint)


@pytest.mark.parametrize("option", ["--scheme", "--device", "--dtype"])
def test_an_unknown_word_is_a_usage_error(garfish, option):
    result = garfish.on(None).attempt("bench", option, "nonsense")
    assert result.returncode == 2
    assert option in result.stderr


@pytest.mark.parametrize(
    ("arguments", "package"),
    [
        ("compare dense quantized", "garfish[transformers]"),
        ("quantize dense -o out --calibrate", "garfish[transformers]"),
        ("quantize dense --calibrate text.txt -o out", "garfish[transformers]"),
        ("inspect owner/name", "for a model on the hub, use the garfish command of the Python package"),
    ],
)
def test_what_needs_python_names_the_package(garfish, tmp_path, arguments, package):
    assert package in garfish.error(*arguments.split(), cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []
