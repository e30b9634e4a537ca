"""A written checkpoint means the same to readers that rename its layers, or join them."""

import json
import re

import numpy as np
import pytest
from mixture_models import write_family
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
    assert "could then not tell" in garfish.error("quantize", model, "-o", output, "--skip", "llm")
    garfish("quantize", model, "-o", output)


def refusals_in(settings):
    return [key for group in settings["config_groups"].values() for key in group if "cannot load" in key]


@pytest.mark.parametrize(
    ("config", "inputs", "scheme", "route"),
    [
        ({}, 128, "w4a16", "dequantizes"),
        ({}, 64, "w4a16", "matches names"),
        ({}, 128, "fp8", "matches names"),
        ({"model_type": "vit"}, 128, "fp8", "dequantizes"),
        ({"model_type": "vit"}, 64, "w4a16", "stops"),
        ({"model_type": "new", "encoder": {"model_type": "dinov2"}}, 64, "w4a16", "stops"),
    ],
)
def test_transformers_never_looks_for_layers_that_it_renames(
    garfish, tmp_path, output, config, inputs, scheme, route
):
    tensors = {"layer.0.fc1.weight": gaussian(8, 128), "layer.0.fc2.weight": gaussian(8, inputs)}
    garfish("quantize", write_model(tmp_path / "model", tensors, **config), "-o", output, "--scheme", scheme)
    settings = settings_of(output)
    assert settings.get("dequantize", False) == (route == "dequantizes")
    assert len(refusals_in(settings)) == (route == "stops")
    assert "Verified 2 layers" in garfish("verify", output)


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("mixtral", "w4a16 --zero-kind point", "zero points"),
        ("mixtral", "w4a16 --method minmax", "zero points"),
        ("mixtral", "nvfp4a16", "NVFP4"),
        ("granitemoe", "w8a16", "stacked"),
        ("mixtral", "w8a16 --skip w2", "dense experts"),
        ("llama4", "w4a16 --skip experts", "dense experts"),
        ("granitemoe", "w4a16 --skip experts", None),
        ("mixtral", "w4a16", None),
        ("mixtral", "w4a16 --skip experts", None),
        ("llama4", "w4a16", None),
    ],
)
def test_transformers_is_stopped_where_it_would_misread_experts(
    garfish, tmp_path, output, model_type, options, cause
):
    write_family(tmp_path / "model", model_type)
    garfish("quantize", tmp_path / "model", "-o", output, "--scheme", *options.split())
    assert [cause in refusal for refusal in refusals_in(settings_of(output))] == ([True] if cause else [])


def test_experts_are_symmetric_by_default_and_other_layers_are_not(garfish, tmp_path, output):
    write_family(tmp_path / "model", "qwen2_moe")
    assert "symmetric, as experts are by default" in garfish("quantize", tmp_path / "model", "-o", output)
    for group in settings_of(output)["config_groups"].values():
        assert group["weights"]["symmetric"] == ("experts" in "".join(group["targets"]))
    with_zeros = [name for name in load(output / "model.safetensors") if name.endswith("zero_point")]
    assert with_zeros
    assert not [name for name in with_zeros if ".experts." in name]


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
