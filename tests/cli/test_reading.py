"""A checkpoint is read exactly, or refused by name."""

import json

import numpy as np
import pytest
from model_files import UP, edit_json, edit_tensors, gaussian, load, shard
from outside_data import outside_data


def test_every_command_takes_every_golden_checkpoint(garfish, output):
    for folder in [path for path in outside_data("checkpoints").iterdir() if path.is_dir()]:
        answers = folder / "expected.safetensors"
        expected = load(answers)
        garfish("dequantize", folder, "-o", output, "--force")
        found = load(output)
        garfish("run", folder, "--input", answers, "-o", output, "--force", "--weight-only", "--dtype", "f16")
        found |= load(output)
        layers = [layer["name"] for layer in json.loads(garfish("inspect", folder, "--json"))["layers"]]
        assert {f"{layer}.{part}" for layer in layers for part in ("weight", "x", "y")} == expected.keys()
        for layer in layers:
            np.testing.assert_allclose(found[f"{layer}.weight"], expected[f"{layer}.weight"], rtol=1e-6)
            y = expected[f"{layer}.y"]
            assert np.linalg.norm(found[f"{layer}.y"] - y) < 2**-10 * np.linalg.norm(y)
        garfish("verify", folder, "--tp", 3)
        assert "Tuned " in garfish("tune", folder, "--max-m", 1, "--budget", 0.05)
        assert json.loads(garfish("bench", "--model", folder, "--m", 1, "--json"))["rows"]


def change_settings(checkpoint, place, changes):
    def change(config):
        settings = config["quantization_config"]
        groups = settings["config_groups"].values()
        for part in {"top": [settings], "group": groups, "weights": [g["weights"] for g in groups]}[place]:
            part.update(changes)

    edit_json(checkpoint / "config.json", change)


@pytest.fixture
def dequantized(garfish, checkpoint, output):
    def read():
        garfish("dequantize", checkpoint, "-o", output, "--force")
        return output.read_bytes()

    return read


@pytest.mark.parametrize(
    ("place", "changes"),
    [
        ("top", {"quant_method": "Compressed-Tensors", "novelty": [1], "ignore": None}),
        ("top", {"sparsity_config": {"format": "dense"}, "transform_config": {}}),
        ("top", {"limits": [np.inf, -np.inf, np.nan], "note": '"NaN" \\', "ignore": [r"re:\\Z"]}),
        ("group", {"format": None}),
        ("weights", {"type": "INT", "strategy": None, "actorder": "weight", "dynamic": None}),
    ],
)
def test_equivalent_settings(checkpoint, dequantized, place, changes):
    expected = dequantized()
    change_settings(checkpoint, place, changes)
    assert dequantized() == expected


def test_exact_names_come_before_patterns_and_classes(checkpoint, dequantized):
    def retarget(config):
        for group in config["quantization_config"]["config_groups"].values():
            group["targets"] = [UP, "Linear"] if group["weights"]["group_size"] == 128 else ["re:.*_proj"]

    expected = dequantized()
    edit_json(checkpoint / "config.json", retarget)
    assert dequantized() == expected


def test_a_config_saved_on_windows(checkpoint, dequantized):
    expected = dequantized()
    config = checkpoint / "config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert dequantized() == expected


def test_a_layer_split_over_shards(checkpoint, dequantized):
    expected = dequantized()
    edit_tensors(checkpoint, lambda tensors: tensors.update({f"{UP}.k_scale": gaussian(1)}))
    shard(checkpoint)
    assert dequantized() == expected


@pytest.mark.parametrize(
    ("place", "changes", "cause"),
    [
        ("top", {"quant_method": "bitsandbytes"}, "'bitsandbytes', which is not supported"),
        ("top", {"transform_config": {"config_groups": {}}}, "transforms"),
        ("top", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        ("top", {"ignore": ["re:.*up_proj"]}, "leaves unquantized"),
        ("top", {"ignore": [r"re:(?!.*down).*\.\d+\.\w+.\w+$"]}, f"'{UP}' is quantized, but"),
        ("top", {"ignore": [r"re:.*up_proj\Z"]}, "leaves unquantized"),
        ("top", {"ignore": [f"re:(.?){{4000}}\\s{index}" for index in range(10)]}, "match limit exceeded"),
        ("top", {"rotation_configs": [{"algorithm": "hadamard"}]}, "rotations"),
        ("weights", {"sub_block_structure": [1, 16]}, "blocks inside of blocks"),
        (
            "group",
            {"input_activations": {"num_bits": 8, "type": "float", "scale_dtype": "torch.uint8"}},
            "rounding the scales of activations to 'torch.uint8'",
        ),
        ("top", {"ignore": "lm_head"}, "'quantization_config.ignore' must be a list"),
        ("group", {"format": "marlin-24"}, "'marlin-24'"),
        ("group", {"input_activations": {"num_bits": 8}}, "rounding activations to 8-bit 'int'"),
        ("group", {"output_activations": {"num_bits": 8}}, "quantized outputs"),
        ("group", {"targets": [r"re:(.*)*(.*)*(.*)*\s"]}, "match limit exceeded"),
        ("weights", {"num_bits": 3}, "3 bits"),
        ("weights", {"num_bits": "4"}, "num_bits' must be an integer"),
        ("weights", {"num_bits": 4.0}, "without quotes or a point"),
        ("weights", {"num_bits": np.nan}, "num_bits' must be an integer"),
        ("weights", {"type": "posit"}, "'posit'"),
        ("weights", {"strategy": "token"}, "per 'token'"),
        ("weights", {"strategy": "channel"}, "does not fit the strategy"),
        ("weights", {"group_size": 96}, "group size 96"),
        ("weights", {"group_size": 32}, "weight_scale' is F16 [21, 9] but"),
        ("weights", {"num_bits": 8}, "weight_packed' is I32 [21, 72] but"),
        ("weights", {"symmetric": True}, "weight_zero_point' has no place"),
    ],
)
def test_refused_settings(garfish, checkpoint, place, changes, cause):
    change_settings(checkpoint, place, changes)
    assert cause in garfish.error("verify", checkpoint)


@pytest.mark.parametrize(
    ("suffix", "values", "cause"),
    [
        *[
            (part, None, f"lacks the tensor '{UP}.{part}'")
            for part in ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point")
        ],
        ("weight_g_idx", np.full(256, 2, np.int32), "puts input 0 in group 2 of 2"),
        ("lora_A.weight", gaussian(2, 256), "has no place"),
        ("bias", gaussian(36), "bias' is F16 [36] but"),
        ("weight_shape", np.array([37, 2**62]), "must be from 1 to"),
        ("weight_scale", np.full((37, 2), np.inf, np.float16), "not finite"),
    ],
)
def test_refused_tensors(garfish, checkpoint, suffix, values, cause):
    name = f"{UP}.{suffix}"
    edit_tensors(
        checkpoint, lambda tensors: tensors.pop(name) if values is None else tensors.update({name: values})
    )
    assert cause in garfish.error("verify", checkpoint)


def test_what_is_not_a_checkpoint(garfish, model, tmp_path):
    assert "does not exist" in garfish.error("verify", tmp_path / "absent")
    (tmp_path / "notes.txt").touch()
    assert "is neither a model's folder nor" in garfish.error("verify", tmp_path / "notes.txt")
    assert "config.json" in garfish.error("verify", tmp_path)
    assert "is not quantized" in garfish.error("verify", model)
    (model / "quantize_config.json").write_text('{"bits": 4, "group_size": 128}')
    assert "has a quantization config but no quantized layer" in garfish.error("verify", model)


def test_damaged_downloads(garfish, model, output):
    def error():
        return garfish.error("quantize", model, "-o", output)

    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "model.safetensors' is truncated" in error()
    weights.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n")
    assert "model.safetensors' is a Git LFS pointer" in error()
    weights.unlink()
    assert "neither model.safetensors nor" in error()
    (model / "pytorch_model.bin").touch()
    assert "pytorch_model.bin' is not in the safetensors format" in error()
    (model / "config.json").write_text('{\n"model_type": "llama",\n}')
    assert "line 3" in error()
