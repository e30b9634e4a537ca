"""Which of a config's settings is a layer's own, where they overlap or spell its name in another way."""

import json

import expert_files as make
import numpy as np
import pytest
from model_files import DOWN, UP
from stored_layers import compressed_tensors, ct_integers, fp8, group, nvfp4, positive, write_checkpoint

INT4 = {"num_bits": 4, "group_size": 32}
INT8 = INT4 | {"num_bits": 8}
FP8 = {"num_bits": 8, "type": "float"}
PER_TOKEN = FP8 | {"dynamic": True, "strategy": "token"}
PER_TENSOR = fp8(positive(1), (200, 320))
NVFP4 = nvfp4("weight", 0.5, weight_scale_2=np.float32([0.5]), input_scale=positive())
GPTQ = {"quant_method": "gptq", "format": "gptq_v2", "bits": 4, "group_size": 32}
AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round", "bits": 4, "group_size": 32}
MULTIMODAL = {"vision_config": {}}
RANDOM = np.random.default_rng(0)

# A layer's name in a file, and in the code that wrote the config.
RENAMINGS = [
    ("language_model.model.layers.0.mlp.up_proj", "model.language_model.layers.0.mlp.up_proj"),
    (UP, "model.language_model.layers.0.mlp.up_proj"),
    ("visual.blocks.0.attn.qkv", "model.visual.blocks.0.attn.qkv"),
    ("language_model.lm_head", "lm_head"),
    ("backbone.layers.0.mixer.in_proj", "model.layers.0.mixer.in_proj"),
    (UP, "model.layers.0.mlp.gate_up_proj"),
]


def groups(*entries, **others):
    return compressed_tensors("mixed-precision", *entries, **others)


def mixed(**entries):
    layers = {name: {"quant_algo": algorithm} for name, algorithm in entries.items()}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.fixture
def write(tmp_path):
    return lambda settings, layers, config=None: write_checkpoint(
        tmp_path / "model", settings, layers, config
    )


@pytest.fixture
def roundings(garfish, write, expect_weights):
    """Checks the weights, and returns how each layer rounds its activations."""

    def read(settings, layers, config=None):
        folder = write(settings, layers, config)
        expect_weights(folder, layers)
        garfish("verify", folder, "--m", 1)
        found = json.loads(garfish("inspect", folder, "--json"))["layers"]
        return {layer["name"]: layer["input_rounding"] for layer in found}

    return read


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["re:.*_proj"], ["re:model.*down_proj"]),
        (["re:.*down_proj"], ["re:model.*"]),
        (["Linear"], ["Linear"]),
        (["re:model"], ["Linear"]),
    ],
)
@pytest.mark.parametrize(
    ("weights", "layer"),
    [
        (INT8, ct_integers(8, True)),
        (INT4 | {"group_size": 64}, ct_integers(4, True, (1, 64))),
        (FP8, PER_TENSOR),
    ],
)
def test_the_codes_decide_between_groups_that_overlap(write, expect_weights, first, second, weights, layer):
    layers = {UP: ct_integers(4, True), DOWN: layer}
    expect_weights(write(groups(group(INT4, targets=first), group(weights, targets=second)), layers), layers)


@pytest.mark.parametrize("order", [1, -1])
def test_zero_points_and_input_scales_decide_between_equal_targets(roundings, order):
    entries = [group(INT4), group(INT4 | {"symmetric": False}), group(FP8, FP8), group(FP8, PER_TOKEN)]
    layers = {
        "a": ct_integers(4, True),
        "b": ct_integers(4, True, zeros="words"),
        "c": PER_TENSOR.changed(input_scale=positive(1)),
        "d": PER_TENSOR,
    }
    assert list(roundings(groups(*entries[::order]), layers).values()) == [
        "none",
        "none",
        "fp8_static",
        "fp8_per_token",
    ]


def test_the_closest_name_decides_what_the_tensors_cannot(roundings):
    settings = groups(
        group(FP8, FP8),
        group(FP8, PER_TOKEN, ["re:.*_proj"]),
        group(FP8, None, [UP, "re:model.*_proj"]),
    )
    layers = dict.fromkeys([UP, DOWN, "fc"], PER_TENSOR.changed(input_scale=positive(1)))
    assert roundings(settings, layers) == {UP: "none", DOWN: "fp8_per_token", "fc": "fp8_static"}


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        (group(INT4 | {"symmetric": False}), "lacks the tensor"),
        (group(INT4 | {"actorder": "group"}), "lacks the tensor"),
        (group(INT4, {"num_bits": 8}), "rounding activations to 8-bit 'int'"),
        (group(INT4 | {"group_size": 30}), "group size 30"),
    ],
)
def test_a_wider_group_does_not_hide_what_is_wrong_with_the_layers_own(garfish, write, own, cause):
    settings = groups(group(INT4), own | {"targets": [UP]})
    assert cause in garfish.error("verify", write(settings, {UP: ct_integers(4, True)}))


@pytest.mark.parametrize(("stored", "named"), RENAMINGS)
@pytest.mark.parametrize("form", ["name", "regex", "modelopt"])
def test_a_config_may_have_the_names_of_transformers(roundings, stored, named, form):
    """Both settings fit both layers, so only the names tell."""
    if form == "modelopt":
        settings, layer, usual = mixed(**{named: "W4A16_NVFP4", "fc": "NVFP4"}), NVFP4, "nvfp4"
    else:
        own = group(FP8, None, [named if form == "name" else f"re:{named}$"])
        settings, layer, usual = groups(group(FP8, PER_TOKEN), own), PER_TENSOR, "fp8_per_token"
    config = None if stored.startswith("backbone") else MULTIMODAL
    assert roundings(settings, {stored: layer, "fc": layer}, config) == {stored: "none", "fc": usual}


def test_exact_names_may_be_under_any_parent(roundings):
    stored, named = reversed(RENAMINGS[0])
    settings = mixed(**{named: "W4A16_NVFP4", "fc": "NVFP4"})
    assert roundings(settings, {stored: NVFP4}, MULTIMODAL) == {stored: "none"}


@pytest.mark.parametrize(
    ("pattern", "meant", "other"),
    [
        (".*v_proj", "model.layers.0.self_attn.v_proj", "model.layers.0.self_attn.q_proj"),
        (".*gate", "model.layers.0.mlp.gate_proj", UP),
        (".*language_model", "model.language_model.layers.0.mlp.up_proj", "visual.blocks.0.attn.qkv"),
        (".*language_model", "model.language_model.layers.0.mlp.up_proj", "lm_head"),
        ("(?!model.language_model)", "model.visual.merger", "model.language_model.layers.0.mlp.up_proj"),
    ],
)
def test_no_spelling_gives_a_layer_the_setting_of_another(roundings, pattern, meant, other):
    settings = groups(group(FP8, PER_TOKEN), group(FP8, None, [f"re:{pattern}"]))
    found = roundings(settings, {meant: PER_TENSOR, other: PER_TENSOR}, MULTIMODAL)
    assert found == {meant: "none", other: "fp8_per_token"}


@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        (ct_integers(4, True), groups(group(INT4), ignore=[r"re:(?!model\.language_model)"])),
        (make.gptq(RANDOM, (32, 64)), GPTQ | {"dynamic": {r"-:(?!model\.language_model)": {}}}),
    ],
)
def test_an_exclusion_that_was_meant_for_other_names(write, expect_weights, layer, settings):
    layers = {RENAMINGS[0][0]: layer}
    expect_weights(write(settings, layers, MULTIMODAL), layers)


@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        (ct_integers(4, True), groups(group(INT4, targets=[UP]), ignore=["re:.*mlp"])),
        (make.gptq(RANDOM, (32, 64), 8), GPTQ | {"dynamic": {".*up_proj": {"bits": 8}, "-:.*mlp": {}}}),
        (NVFP4, mixed(**{UP: "NVFP4"}) | {"ignore": ["model.layers.0*"]}),
        (NVFP4, {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.0.mlp.up*"]}),
    ],
)
def test_an_exclusion_that_overlaps_a_quantized_layer(write, expect_weights, layer, settings):
    expect_weights(write(settings, {UP: layer}), {UP: layer})


@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        (ct_integers(8, True), groups(group(INT4, targets=["a"]), group(INT8, targets=["FalconLinear"]))),
        (NVFP4, mixed(a="FP8", b="NVFP4", c="NVFP4")),
        (make.gptq(RANDOM, (32, 64), 8), GPTQ | {"dynamic": {"a": {"bits": 8}}}),
        (make.gptq(RANDOM, (32, 64)), GPTQ | {"dynamic": {".*": {"bits": 8}}}),
        (
            make.gptq(RANDOM, (32, 64), 8),
            AUTO_ROUND | {"extra_config": {"a": {"bits": 8}, "b": {"bits": 16}}},
        ),
        (
            make.gptq(RANDOM, (32, 64), symmetric=False),
            AUTO_ROUND
            | {"sym": True, "extra_config": {r".*mlp\.up.*": {"sym": False}, ".*mlp": {"bits": 16}}},
        ),
    ],
)
def test_the_tensors_alone_decide_where_no_name_is_known(write, expect_weights, layer, settings):
    expect_weights(write(settings, {UP: layer}), {UP: layer})


@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        (PER_TENSOR, groups(group(FP8, None, ["a"]), group(FP8, PER_TOKEN, ["b"]))),
        (NVFP4, mixed(a="W4A16_NVFP4", b="NVFP4")),
    ],
)
def test_activations_are_not_guessed_where_no_name_is_known(garfish, write, layer, settings):
    folder = write(settings, {UP: layer})
    assert "their activations differ" in garfish.error("verify", folder)
    garfish("verify", folder, "--weight-only", "--m", 1)


def test_other_codes_under_a_regular_expression_are_refused(garfish, write):
    settings = AUTO_ROUND | {"extra_config": {"up_proj": {"data_type": "nf4"}}}
    assert "'nf4'" in garfish.error("verify", write(settings, {UP: make.gptq(RANDOM, (32, 64))}))
