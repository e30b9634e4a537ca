"""A written checkpoint means the same to readers that rename its layers, or join them."""

import json
import re

import numpy as np
import pytest
from model_files import gaussian, load, write_model
from renamed_models import ATTENTION, MODELS, under


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def matches(patterns, name):
    return any(re.match(each[3:], name) if each.startswith("re:") else each == name for each in patterns)


@pytest.mark.parametrize("name", MODELS)
def test_every_name_of_a_layer_is_a_target_or_is_ignored(garfish, tmp_path, output, name):
    """Never both, and never neither: SGLang refuses a layer that the config does not mention."""
    model = MODELS[name]
    garfish("quantize", model.write(tmp_path / "model"), "-o", output, "--method", "absmax", *model.options)
    settings = settings_of(output)
    (targets,) = [group["targets"] for group in settings["config_groups"].values()]
    for layer in model.quantized + model.dense:
        found = (matches(targets, layer), matches(settings["ignore"], layer))
        assert found == (layer in model.quantized, layer in model.dense), layer
    garfish("verify", output, "--m", 1)


def test_layers_that_readers_could_not_tell_apart_are_refused(garfish, tmp_path, output):
    names = under("model.layers.0 llm.layers.0", "mlp.up_proj")
    model = write_model(tmp_path / "model", {f"{name}.weight": gaussian(8, 128) for name in names})
    assert "could then not tell" in garfish.error("quantize", model, "-o", output)
    garfish("quantize", model, "-o", output, "--include", "llm")


@pytest.mark.parametrize(
    ("config", "layer"),
    [
        ({"model_type": "vit"}, "encoder.layer.0.attention.attention.query"),
        ({"model_type": "new", "vision_config": {"model_type": "dinov2"}}, "vision.encoder.layer.0.mlp.fc1"),
    ],
)
def test_layers_that_transformers_renames_are_refused(garfish, tmp_path, output, config, layer):
    model = write_model(tmp_path / "model", {f"{layer}.weight": gaussian(8, 128)}, **config)
    assert "transformers renames layers" in garfish.error("quantize", model, "-o", output, "--include", "*")


def test_skipping_part_of_a_joined_layer_says_what_servers_will_do(garfish, tmp_path, output):
    result = garfish.attempt(
        "quantize", MODELS["llama"].write(tmp_path / "model"), "-o", output, "--skip", "v_proj"
    )
    assert result.returncode == 0
    assert result.stderr.count("vLLM and SGLang will refuse this checkpoint") == 1
    settings = settings_of(output)
    for patterns in (settings["ignore"], settings["config_groups"]["group_0"]["targets"]):
        assert not matches(patterns, "model.layers.0.self_attn.qkv_proj")


@pytest.mark.parametrize(
    ("scheme", "part"), [("nvfp4a16", "weight_global_scale"), ("fp8 --scale-per tensor", "weight_scale")]
)
def test_joined_layers_share_the_scale_of_their_tensors(on_each_device, tmp_path, output, scheme, part):
    families = [
        under("layers.0", ATTENTION),
        under("layers.0.mlp", "gate_proj up_proj"),
        ["layers.0.mlp.down_proj"],
    ]
    factors = dict(
        zip([name for family in families for name in family], [1, 4, 16, 0.25, 2, 64], strict=True)
    )
    tensors = {f"{name}.weight": factor * gaussian(8, 128) for name, factor in factors.items()}
    on_each_device(
        "quantize", write_model(tmp_path / "model", tensors), "-o", output, "--scheme", *scheme.split()
    )
    stored = load(output / "model.safetensors")
    scales = [{stored[f"{name}.{part}"].item() for name in family} for family in families]
    assert list(map(len, scales)) == [1, 1, 1]
    assert len(set.union(*scales)) == 3
    on_each_device("dequantize", output, "-o", tmp_path / "dense")
    for name, values in load(tmp_path / "dense").items():
        original = tensors[name].astype(np.float32)
        assert np.linalg.norm(values - original) < 0.09 * np.linalg.norm(original)


def test_joined_layers_get_one_scheme(garfish, tmp_path, output):
    outputs = dict(zip(under("layers.0", ATTENTION), [256, 64, 64], strict=True))
    model = write_model(
        tmp_path / "model", {f"{name}.weight": gaussian(n, 128) for name, n in outputs.items()}
    )
    report = garfish("quantize", model, "-o", output, "--scheme", "fp8", "--scale-per", "block")
    assert "does not divide a layer that servers join with it" in report
    assert len(settings_of(output)["config_groups"]) == 1
