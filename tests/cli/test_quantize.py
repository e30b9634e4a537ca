import json
import re

import numpy as np
import pytest
from model_files import (
    DOWN,
    UP,
    decode,
    gaussian,
    load,
    quantized_layers,
    report_row,
    shard,
    small_llama,
    write_model,
)


def relative_error(weights, original):
    original = original.astype(np.float64)
    return np.linalg.norm(weights - original) / np.linalg.norm(original)


@pytest.mark.parametrize(("bits", "most_error"), [(4, 0.16), (8, 0.01)])
@pytest.mark.parametrize("group", ["32", "128", "row"])
@pytest.mark.parametrize(
    ("method", "has_zeros"),
    [("absmax", False), ("minmax", True), ("search", True), ("search --zero-kind symmetric", False)],
)
def test_layers_decode_as_dequantize_and_the_report_say(
    garfish, model, output, tmp_path, bits, most_error, group, method, has_zeros
):
    options = ["--scheme", f"w{bits}a16", "--group-size", group, "--method", *method.split()]
    report = garfish("quantize", model, "-o", output, *options)
    garfish("dequantize", output, "-o", tmp_path / "dense")
    tensors, dense = load(output / "model.safetensors"), load(tmp_path / "dense")
    assert (f"{UP}.weight_zero_point" in tensors) == (has_zeros and (bits, method) != (8, "search"))
    assert tensors[f"{UP}.weight_scale"].shape == (37, 1 if group == "row" else 256 // int(group))
    for layer in (UP, DOWN):
        weights = decode(tensors, layer, bits)
        np.testing.assert_array_equal(dense[f"{layer}.weight"], weights)
        error = relative_error(weights, small_llama()[f"{layer}.weight"])
        assert error < most_error
        assert f" {error:.2%}" in report_row(report, layer)


def test_gpu_writes_the_same_bytes(garfish, on_gpu, model, tmp_path):
    garfish("quantize", model, "-o", tmp_path / "cpu")
    assert "Device: cuda:0" in on_gpu("quantize", model, "-o", tmp_path / "gpu")
    assert (tmp_path / "cpu/model.safetensors").read_bytes() == (
        tmp_path / "gpu/model.safetensors"
    ).read_bytes()


def test_everything_else_is_kept(garfish, tmp_path, output):
    extras = {"positions": np.arange(6).reshape(2, 3), "scalar": gaussian(), "empty": gaussian(0, 3)}
    model = write_model(tmp_path / "model", small_llama() | extras, rope_theta=1e4, note="é")
    (tmp_path / "blob").write_bytes(b"\0pieces")
    (model / "tokenizer.model").symlink_to(tmp_path / "blob")
    (model / "pytorch_model.bin").write_text("a second copy of the weights")
    (model / "onnx").mkdir()
    (model / "value_head.safetensors").write_text("weights that are not the model's")
    report = garfish("quantize", model, "-o", output)

    tensors = load(output / "model.safetensors")
    for name, values in (small_llama() | extras).items():
        if name in (f"{UP}.weight", f"{DOWN}.weight"):
            assert name not in tensors
        else:
            np.testing.assert_array_equal(tensors[name], values, strict=True)
    config = json.loads((output / "config.json").read_text())
    assert config.pop("quantization_config")["quant_method"] == "compressed-tensors"
    assert config == {"model_type": "llama", "rope_theta": 1e4, "note": "é"}
    assert {path.name for path in output.iterdir()} == {"config.json", "model.safetensors", "tokenizer.model"}
    assert not (output / "tokenizer.model").is_symlink()
    assert (output / "tokenizer.model").read_bytes() == b"\0pieces"
    assert "Not copied: onnx, pytorch_model.bin, value_head.safetensors\n" in report
    for name, reason in [("lm_head", "head"), ("model.embed_tokens", "embedding"), ("positions", "weight")]:
        assert re.search(f" dense .* {reason}$", report_row(report, name))


def test_shards_give_the_same_checkpoint(garfish, model, tmp_path):
    garfish("quantize", model, "-o", tmp_path / "whole")
    shard(model)
    (model / "consolidated.safetensors").write_text("a second copy, which the index does not name")
    garfish("quantize", f"{model}/", "-o", f"{tmp_path}/é b/sharded/")
    files = [
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("whole", "é b/sharded")
    ]
    assert files[0] == files[1]


def test_no_group_is_short(garfish, tmp_path, output):
    inputs = {"q": 512, "k": 576, "v": 48, "o": 100}
    layers = {name: f"model.layers.0.self_attn.{name}_proj" for name in inputs}
    model = write_model(
        tmp_path / "model", {f"{layers[name]}.weight": gaussian(8, inputs[name]) for name in inputs}
    )
    report = garfish("quantize", model, "-o", output, "--group-size", 256)
    settings = json.loads((output / "config.json").read_text())["quantization_config"]
    for name, size in {"q": 256, "k": 64, "v": 16}.items():
        groups = settings["config_groups"].values()
        (group,) = [
            g for g in groups if any(re.match(t.removeprefix("re:"), layers[name]) for t in g["targets"])
        ]
        assert group["weights"]["group_size"] == size
    assert "group 64, as 256 does not divide 576" in report_row(report, layers["k"])
    assert "no group size divides 100" in report_row(report, layers["o"])
    assert any(re.match(each.removeprefix("re:"), layers["o"]) for each in settings["ignore"])


@pytest.mark.parametrize("pattern", ["down_proj", "mlp.down_proj", "*down*", DOWN, r"re:.*\.down"])
def test_skip(garfish, model, output, pattern):
    report = garfish("quantize", "--skip", pattern, model, "--skip", "lm_head", "-o", output)
    assert quantized_layers(output) == {UP}
    assert report_row(report, DOWN).endswith("skipped")


def test_a_layer_without_a_number_is_a_target_beside_numbered_ones(garfish, tmp_path, output):
    model = write_model(tmp_path / "model", {f"{name}.weight": gaussian(8, 128) for name in ("fc", "fc1")})
    garfish("quantize", model, "-o", output, "--include", "fc*")
    assert "Verified 2 layers" in garfish("verify", output)


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, {}, "already quantized, with 'awq'"),
        ({}, {f"{UP}.weight": gaussian(37, 256, dtype=np.float64)}, f"'{UP}.weight' is F64"),
        ({}, {f"{UP}.weight": gaussian(0, 256)}, f"layer '{UP}': a layer has 0 outputs"),
        ({}, {f"{UP}.weight": np.full((37, 256), np.nan, np.float16)}, f"layer '{UP}': "),
    ],
)
def test_refused_models(garfish, tmp_path, output, config, tensors, cause):
    model = write_model(tmp_path / "model", small_llama() | tensors, **config)
    assert cause in garfish.error("quantize", model, "-o", output, "--include", "*_proj")
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--scheme w3a16", "unknown scheme 'w3a16'"),
        ("--group-size 96", "--group-size is '96'"),
        ("--method best", "absmax|minmax|search"),
        ("--method minmax --zero-kind symmetric", "only search takes either"),
        ("--method absmax --zero-kind point", "only search takes either"),
        ("--scheme fp8 --zero-kind point", "fp8 weights have no --zero-kind"),
        ("--skip down", "'down' matches no layer"),
        ("--skip re:(", "cannot read the pattern"),
        ("--skip mlp", "nothing to quantize"),
        ("--frobnicate", "--frobnicate"),
    ],
)
def test_refused_options(garfish, model, output, options, cause):
    assert cause in garfish.error("quantize", model, "-o", output, *options.split())
    assert not output.exists()


def test_names_from_files_stay_text(garfish, tmp_path, output):
    model = write_model(tmp_path / "model", {'a\x1b[2J\n"\x9b.weight': gaussian(8, 128)})
    result = garfish.attempt("quantize", model, "-o", output, "--include", "*")
    assert quantized_layers(output) == {'a\x1b[2J\n"\x9b'}
    for text in (result.stdout, result.stderr, garfish("verify", output)):
        assert r'a\x1b[2J\x0a"\u009b' in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("blocks", "most_bytes"),
    [(range(2000), 300), ([*range(1, 110), *range(111, 1207)], 500), (range(0, 4000, 2), 10000)],
    ids=["all", "gaps", "even"],
)
def test_thousands_of_blocks_are_targeted_exactly_and_read_back(
    garfish, tmp_path, output, blocks, most_bytes
):
    tensors = {f"layers.{index}.mlp.up_proj.weight": gaussian(1, 16) for index in blocks}
    garfish("quantize", write_model(tmp_path / "model", tensors), "-o", output)
    config = json.loads((output / "config.json").read_text())
    targets = config["quantization_config"]["config_groups"]["group_0"]["targets"]
    # Each layer is matched with these, so they must not grow with the blocks where that can be helped.
    assert sum(map(len, targets)) < most_bytes
    pattern = re.compile("|".join(target.removeprefix("re:") for target in targets))
    assert [index for index in range(11000) if pattern.match(f"layers.{index}.mlp.up_proj")] == list(blocks)
    garfish("dequantize", output, "-o", tmp_path / "dense")
    assert load(tmp_path / "dense").keys() == tensors.keys()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["dense", "--calibrate", ""], "text file is empty"), (["--calibrate", "dense"], "put MODEL before")],
)
def test_a_slip_beside_calibrate_is_named(garfish, output, arguments, cause):
    result = garfish.attempt("quantize", *arguments, "-o", output)
    assert result.returncode != 0
    assert cause in result.stderr
