"""GPTQ, AWQ and AutoRound checkpoints, packed here without any of Garfish's code."""

import json

import numpy as np
import pytest
from model_files import DOWN, UP, assert_product, edit_json, edit_tensors, gaussian, load, shard, write_model
from stored_layers import words

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
BY_GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:7.3.4"]}}


class Layer:
    """Random codes, zero points over their whole range, and scales of both signs."""

    def __init__(self, packing, bits=4, group=32, inputs=160, symmetric=False, act_order=False):
        outputs, groups = 72, -(-inputs // group)
        random = np.random.default_rng([bits, group, inputs])
        codes = random.integers(0, 2**bits, (inputs, outputs))
        zeros = random.integers(0, 2**bits, (groups, outputs))
        zeros[0, :3] = 0, 0, 2**bits - 1
        if symmetric:
            zeros[:] = 2 ** (bits - 1)
        scales = gaussian(groups, outputs) / np.float16(2**bits)
        group_of = np.arange(inputs, dtype=np.int32) // group
        if act_order:
            random.shuffle(group_of)
        self.weights = ((codes - zeros[group_of]) * scales[group_of].astype(np.float32)).T
        if packing == "awq":
            packed = {"qweight": words(codes, bits, AWQ_ORDER), "qzeros": words(zeros, bits, AWQ_ORDER)}
        else:
            lowered = words(np.full_like(zeros, packing == "v1"), bits)
            packed = {
                "qweight": words(codes.T, bits).T.copy(),
                "qzeros": words(zeros, bits) - lowered,
                "g_idx": group_of,
            }
        self.parts = {name: part.view(np.int32) for name, part in packed.items()}
        self.parts |= {"scales": scales, "bias": gaussian(outputs)}


@pytest.fixture
def write(tmp_path):
    def write(settings, up, down=None, **others):
        layers = {UP: up} | ({DOWN: down} if down else {})
        tensors = {
            f"{name}.{part}": value for name, layer in layers.items() for part, value in layer.parts.items()
        }
        return write_model(tmp_path / "model", tensors | others, quantization_config=settings)

    return write


@pytest.fixture
def expect_exact(garfish, output):
    def expect(folder, up, down=None):
        result = garfish.attempt("dequantize", folder, "-o", output, "--force")
        assert result.returncode == 0, result.stderr
        for name, layer in ((UP, up), (DOWN, down)):
            if layer:
                np.testing.assert_array_equal(load(output)[f"{name}.weight"], layer.weights)
        return result.stderr

    return expect


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("packing", "settings"),
    [
        ("v1", GPTQ | BY_GPTQMODEL),
        (
            "v1",
            GPTQ | BY_GPTQMODEL | {"bits": 8, "checkpoint_format": "GPTQ", "desc_act": True, "dynamic": None},
        ),
        ("v2", GPTQ | {"format": "gptq_v2", "group_size": 64}),
        ("v2", GPTQ | {"checkpoint_format": "gptq_v2", "bits": 8, "group_size": -1}),
        ("awq", AWQ | {"modules_to_not_convert": ["up"]}),
        ("v2", AUTO_ROUND | {"packing_format": "auto_round"}),
        ("v2", AUTO_ROUND | {"packing_format": "auto_round:gptqmodel", "rotation_config": {}}),
        ("awq", AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
        ("awq", AUTO_ROUND | {"packing_format": "auto_round:awq"}),
    ],
)
def test_weights_are_exact(write, expect_exact, packing, settings, symmetric):
    layer = Layer(packing, settings["bits"], settings["group_size"] % 1025, symmetric=symmetric)
    assert "warning" not in expect_exact(shard(write(settings | {"sym": symmetric}, layer)), layer)


@pytest.mark.parametrize(("packing", "settings"), [("v2", GPTQ | {"format": "gptq_v2"}), ("awq", AWQ)])
def test_layers_run(garfish, write, tmp_path, output, packing, settings):
    layer, x = Layer(packing), gaussian(3, 160)
    folder = write(
        settings, layer, Layer(packing, symmetric=True), **{"model.layers.0.mlp.act.scales": gaussian(72)}
    )
    inputs = write_model(tmp_path / "inputs", {f"{UP}.x": x}) / "model.safetensors"
    garfish("run", folder, "--input", inputs, "-o", output)
    assert_product(load(output)[f"{UP}.y"], x, layer.weights, layer.parts["bias"], "f16")
    report = garfish("verify", folder)
    assert f"{UP} (72 x 160, w4a16 g32 zp, f16)" in report
    assert f"{DOWN} (72 x 160, w4a16 g32, f16)" in report


@pytest.mark.parametrize(("bits", "group", "desc_act"), [(4, 32, True), (4, 64, False), (8, 128, True)])
def test_act_order_is_decided_by_the_indices(garfish, write, expect_exact, run_layer, bits, group, desc_act):
    layer, x = Layer("v1", bits, group, act_order=True), gaussian(3, 160)
    folder = write(GPTQ | BY_GPTQMODEL | {"bits": bits, "group_size": group, "desc_act": desc_act}, layer)
    expect_exact(folder, layer)
    assert_product(run_layer(folder, UP, x), x, layer.weights, layer.parts["bias"], "f16")
    garfish("verify", folder, "--m", 2, "--tp", 4)


@pytest.mark.parametrize("setting", [{"static_groups": True}, {"meta": {"act_group_aware": True}}])
def test_act_order_without_indices_needs_groups_in_order(garfish, write, expect_exact, setting):
    layer = Layer("v1", symmetric=True)
    del layer.parts["g_idx"]
    folder = write(GPTQ | {"desc_act": True}, layer)
    assert f"lacks the tensor '{UP}.g_idx'" in garfish.error("verify", folder)
    (folder / "quantize_config.json").write_text(json.dumps(setting))
    expect_exact(folder, layer)


def test_a_group_too_full_for_any_scheme(garfish, write):
    layer = Layer("v1", inputs=320, symmetric=True)
    layer.parts["g_idx"][:] = 0
    assert "puts 320 inputs in one group" in garfish.error("verify", write(GPTQ, layer))


def test_the_version_may_be_in_the_side_file_alone(garfish, write, expect_exact):
    layer = Layer("v2")
    folder = write(GPTQ, layer)
    (folder / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    expect_exact(folder, layer)
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(format="gptq"))
    assert "contradicts config.json" in garfish.error("verify", folder)


def test_a_rotation_may_be_in_the_side_file_alone(garfish, write):
    folder = write(GPTQ, Layer("v1", symmetric=True))
    (folder / "quantize_config.json").write_text('{"rotation": "hadamard"}')
    assert "quantize_config.json': 'rotation' asks for" in garfish.error("verify", folder, "--weight-only")


def test_an_asymmetric_file_may_have_zero_points_of_9(write, expect_exact):
    layer = Layer("v2", symmetric=True)
    layer.weights -= layer.parts["scales"][layer.parts["g_idx"]].T
    expect_exact(write(GPTQ | {"sym": False}, layer), layer)


def test_a_quantized_head_and_a_layer_of_another_format(garfish, write, output):
    layer = Layer("v1", symmetric=True)
    folder = write(GPTQ | {"lm_head": True}, layer, **{f"lm_head.{k}": v for k, v in layer.parts.items()})
    garfish("dequantize", folder, "-o", output)
    np.testing.assert_array_equal(load(output)["lm_head.weight"], layer.weights)
    edit_tensors(folder, lambda tensors: tensors.update({"fc.weight_packed": layer.parts["qweight"]}))
    assert "lacks the tensor 'fc." in garfish.error("verify", folder)


def with_one_zero_point_of_0(output, overwrites):
    """All others are 5, so only that one's field is all ones before any is overwritten."""
    layer = Layer("v2", symmetric=True)
    zeros = np.full((5, 72), 5)
    zeros[0, output] = 0
    scales = layer.parts["scales"].astype(np.float32)
    layer.weights += ((8 - zeros) * scales)[layer.parts["g_idx"]].T
    stored = words(zeros, 4) - words(np.ones_like(zeros), 4)
    if overwrites:
        stored[0, 0] |= np.uint32(0xFFFFFFFF << 4 * output & 0xFFFFFFFF)
    layer.parts["qzeros"] = stored.view(np.int32)
    return layer


BY_AUTOGPTQ = [GPTQ | {"damp_percent": 0.01}, GPTQ | {"meta": {"quantizer": "gptqmodel:0.8.1"}}]
BY_AUTO_ROUND = [
    GPTQ | {"damp_percent": 0.01, "autoround_version": "0.9.0"},
    AUTO_ROUND | {"packing_format": "Auto_Round:Auto_GPTQ"},
    AUTO_ROUND | {"packing_format": "auto_round:gptq"},
]


@pytest.mark.parametrize("settings", BY_AUTOGPTQ + BY_AUTO_ROUND)
def test_zero_points_that_were_overwritten_are_refused(garfish, write, settings):
    folder = write(settings | {"sym": False}, with_one_zero_point_of_0(2, overwrites=True))
    assert f"'{UP}.qzeros' has a zero point of 0, and its producer overwrote" in garfish.error(
        "verify", folder
    )
    assert "overwrote" in json.loads(garfish("inspect", folder, "--json"))["layers"][0]["unsupported"]


@pytest.mark.parametrize(
    ("settings", "output_with_0"),
    [*((each, 7) for each in BY_AUTOGPTQ + BY_AUTO_ROUND), *((each, 2) for each in BY_AUTO_ROUND)],
)
def test_a_zero_point_of_0_that_did_no_harm_is_read(write, expect_exact, settings, output_with_0):
    layer = with_one_zero_point_of_0(output_with_0, overwrites=False)
    assert "warning" not in expect_exact(write(settings | {"sym": False}, layer), layer)


def test_a_zero_point_of_0_from_an_unknown_producer_is_refused(garfish, write):
    folder = write(GPTQ | {"sym": False}, with_one_zero_point_of_0(7, overwrites=False))
    assert "the config names none that is known" in garfish.error("verify", folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (GPTQ | {"adapter": {"name": "lora", "rank": 32, "path": "eora"}}, "a low-rank correction"),
        (GPTQ | {"dynamic": {".*up_proj": {"adapter": {"rank": 32}}}}, "a low-rank correction"),
        (GPTQ | {"act_bits": 8}, "quantized activations"),
        (
            AUTO_ROUND | {"packing_format": "auto_round:gptq", "extra_config": {r"mlp\.up": {"act_bits": 8}}},
            "quantized activations",
        ),
    ],
)
def test_no_setting_that_changes_the_result_is_passed_over(garfish, write, settings, cause):
    assert cause in garfish.error("verify", write(settings, Layer("v1", symmetric=True)))


@pytest.mark.parametrize("bits", [4, 8])
def test_symmetric_version_2_labelled_as_version_1(write, expect_exact, bits):
    layer = Layer("v2", bits, symmetric=True)
    expect_exact(write(GPTQ | {"bits": bits, "sym": True}, layer), layer)


@pytest.mark.parametrize(
    "settings",
    [
        GPTQ
        | {
            "format": "gptq_v2",
            "dynamic": {r"+:.*\.down_proj": {"bits": 8, "group_size": 64, "sym": False}, ".*": {}},
        },
        GPTQ
        | {
            "format": "gptq_v2",
            "dynamic": {r"model.*down": {"bits": 8, "group_size": 64, "sym": False}, "-:up": {}},
        },
        AUTO_ROUND
        | {
            "packing_format": "auto_round",
            "extra_config": {DOWN: {"bits": 8, "group_size": 64, "sym": False}},
        },
    ],
)
def test_settings_for_single_layers(write, expect_exact, settings):
    up, down = Layer("v2", symmetric=True), Layer("v2", 8, 64)
    expect_exact(write(settings | {"sym": True}, up, down), up, down)


@pytest.mark.parametrize(
    ("packing", "side_file", "settings", "weights_file"),
    [
        ("v1", "quantize_config.json", {"bits": 4, "group_size": 32}, "gptq_model-4bit-32g"),
        (
            "v1",
            "quantize_config.json",
            {"wbits": 4, "group_size": 32, "model_file_base_name": "mine"},
            "mine",
        ),
        (
            "awq",
            "quantize_config.json",
            {"method": "awq", "bits": 4, "group_size": 32, "format": "gemm"},
            "model",
        ),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True}, "model"),
    ],
)
def test_older_files(write, expect_exact, packing, side_file, settings, weights_file):
    layer = Layer(packing, symmetric=True)
    folder = write(None, layer)
    (folder / side_file).write_text(json.dumps(settings))
    (folder / "model.safetensors").rename(folder / f"{weights_file}.safetensors")
    expect_exact(folder, layer)
    (folder / "config.json").unlink()
    expect_exact(folder, layer)


@pytest.mark.parametrize(
    ("packing", "settings", "cause"),
    [
        *[
            ("v1", GPTQ | {"checkpoint_format": name}, f"'{name}', which is not supported")
            for name in ("marlin", "bitblas", "gptq_p", "qqq")
        ],
        ("v1", GPTQ | {"is_marlin_format": True}, "Marlin's layout"),
        ("v2", GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "contradicts 'checkpoint_format'"),
        ("v1", GPTQ | {"rotation": "hadamard"}, "rotation' asks for rotations"),
        ("awq", AWQ | {"rotation": "random"}, "rotation' asks for rotations"),
        *[
            ("v2", AUTO_ROUND | {"packing_format": "auto_round", key: {"block_size": 32}}, f"{key}' asks for")
            for key in ("rotation_config", "hadamard_config", "spinquant_config")
        ],
        ("v1", GPTQ | {"pack_dtype": "int16"}, "'int16'"),
        ("v1", GPTQ | {"bits": 3}, "a width of 3 bits"),
        ("v1", GPTQ | {"bits": None}, "'quantization_config.bits' is missing"),
        ("v1", GPTQ | {"bits": 8}, "but the config and the layer's shape need"),
        ("v1", GPTQ | {"group_size": 64}, "but the config and the layer's shape need"),
        ("v1", GPTQ | {"group_size": 33}, "group size 33 is not supported"),
        ("v1", GPTQ | {"group_size": 0}, "must be a number of inputs"),
        ("v1", GPTQ | {"sym": True}, "has zero points but the config says symmetric"),
        ("v1", GPTQ | {"dynamic": {"-:.*up_proj": {}}}, "leaves unquantized"),
        ("v1", AWQ, "but the config and the layer's shape need"),
        ("awq", GPTQ, "but the config and the layer's shape need"),
        ("awq", AWQ | {"version": "gemv"}, "'gemv'"),
        ("awq", AWQ | {"backend": "llm-awq"}, "'llm-awq'"),
        ("awq", AWQ | {"bits": 8}, "8 bits in AWQ's packing"),
        ("v2", AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "'auto_round:llm_compressor'"),
        ("v2", AUTO_ROUND | {"packing_format": "auto_round", "data_type": "mx_fp"}, "'mx_fp'"),
        ("v2", AUTO_ROUND | {"packing_format": "auto_round", "act_bits": 8}, "quantized activations"),
        (
            "v2",
            AUTO_ROUND | {"packing_format": "auto_round", "extra_config": {UP: {"data_type": "nv_fp"}}},
            "'nv_fp'",
        ),
        (
            "v2",
            AUTO_ROUND | {"packing_format": "auto_round", "extra_config": {UP: {"bits": 16}}},
            "leaves unquantized",
        ),
    ],
)
def test_settings_that_are_refused(garfish, write, packing, settings, cause):
    assert cause in garfish.error("verify", write(settings, Layer(packing)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"g_idx": np.full(160, -1, np.int32)}, "puts input 0 in group -1 of 5"),
        ({"g_idx": np.arange(160, dtype=np.int32)}, "puts input 5 in group 5 of 5"),
        ({"g_idx": np.zeros(159, np.int32)}, "g_idx' is I32 [159]"),
        ({"qweight": None}, "qweight"),
        ({"qzeros": None}, "qzeros"),
        ({"scales": gaussian(360)}, "must have two dimensions"),
        ({"scales": gaussian(5, 71)}, "do not fill whole words"),
        ({"scales": np.full((5, 72), np.nan, np.float16)}, "is not finite"),
        ({"weight": gaussian(72, 160)}, "has no place in the layer"),
    ],
)
def test_tensors_that_are_refused(garfish, write, changes, cause):
    layer = Layer("v1", symmetric=True)
    layer.parts = {name: part for name, part in (layer.parts | changes).items() if part is not None}
    assert cause in garfish.error("verify", write(GPTQ, layer))


def test_the_config_cannot_name_weights_outside_its_folder(garfish, write, tmp_path):
    folder = write(GPTQ | {"model_file_base_name": "../outside"}, Layer("v1"))
    (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    assert "has neither model.safetensors" in garfish.error("verify", folder)
