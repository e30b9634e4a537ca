"""Quantized experts: each producer's formats, and what may differ from one matrix to the next."""

import json
from dataclasses import replace
from functools import partial

import expert_files as make
import numpy as np
import pytest
from expert_files import (
    BLOCK_FP8,
    INT4,
    MODULE,
    NUMBERED_NAMES,
    Mixture,
    modelopt,
    quantized,
)
from stored_layers import Stored, Typed, compressed_tensors, group, nibbles, spread

GPTQ = {"quant_method": "gptq", "format": "gptq_v2", "bits": 4, "group_size": 32}
RANDOM = np.random.default_rng(1)


def test_block_fp8_for_each_expert_tiles_gate_and_up_apart(expect_mixture):
    expect_mixture(
        quantized(
            partial(make.fp8, block=(128, 128), name="weight_scale_inv"), BLOCK_FP8, hidden=160, width=200
        )
    )


def test_modelopts_block_fp8(expect_mixture, last_layer):
    mixture = quantized(partial(make.fp8, block=(128, 128)), modelopt("FP8_PB_WO"), hidden=160, width=200)
    for expert in mixture.experts:
        for matrix in expert:
            matrix.parts["weight_scale"] = matrix.parts["weight_scale"][:, None, :, None]
    assert last_layer(expect_mixture(mixture))["input_rounding"] == "fp8_per_group"


def test_deepseek_v4_has_mxfp4_experts_among_fp8_layers(expect_mixture, garfish):
    def fp4(random, shape):
        made = make.mxfp4(random, shape)
        codes = made.parts["blocks"].reshape(shape[0], -1).view(np.int8)
        return Stored({"weight": codes, "scale": Typed("F8_E8M0", made.parts["scales"])}, made.weights)

    mixture = replace(quantized(fp4, BLOCK_FP8 | {"scale_fmt": "ue8m0"}), module="layers.0.ffn.experts")
    mixture = mixture.with_config(make.clamped(10), model_type="deepseek_v4", expert_dtype="fp4")
    shared = {
        "layers.0.ffn.shared_experts.w1.weight": make.fp8(RANDOM, (256, 256)).parts["weight"],
        "layers.0.ffn.shared_experts.w1.scale": Typed("F8_E8M0", np.full((2, 2), 120, np.uint8)),
    }
    folder = expect_mixture(mixture, mixture.per_expert(NUMBERED_NAMES) | shared, NUMBERED_NAMES)
    assert [layer["scheme"] for layer in json.loads(garfish("inspect", folder, "--json"))["layers"]] == [
        "fp8",
        "mxfp4a16",
    ]


def test_awq(expect_mixture):
    expect_mixture(quantized(make.awq, {"quant_method": "awq", "bits": 4, "group_size": 32}))


def test_modelopts_signed_codes_which_pair_outputs(expect_mixture):
    def int4(random, shape):
        codes = random.integers(-8, 8, shape, np.int8)
        scales = random.uniform(1 / 64, 1 / 32, (shape[0], shape[1] // 32)).astype(np.float16)
        return Stored(
            {"weight": nibbles(codes.T).T, "weight_scale": scales}, codes * spread(scales, (1, 32), shape)
        )

    expect_mixture(quantized(int4, modelopt("W4A16_AWQ", group_size=32)))


def test_each_nvfp4_matrix_keeps_its_global_scale(expect_mixture):
    scales = iter(factor * 2.0 ** (expert - 9) for expert in range(3) for factor in (1, 10, 16))
    expect_mixture(
        quantized(lambda random, shape: make.nvfp4(random, shape, next(scales)), modelopt("W4A16_NVFP4"))
    )


def with_input_scales(scale_of):
    """Per-tensor FP8, whose weights have a scale for each matrix too."""
    mixture = quantized(make.fp8, modelopt("FP8"))
    for index, expert in enumerate(mixture.experts):
        for place, matrix in enumerate(expert):
            matrix.parts["input_scale"] = np.array(scale_of(index, place), np.float32)
    return mixture


def test_each_fp8_matrix_keeps_its_scales(expect_mixture, run_experts):
    """The last expert's input scale is so small that it clamps x, which shows who uses it."""
    mixture = with_input_scales(
        lambda expert, place: 2.0**-9 if (expert, place < 2) == (2, True) else 1 + expert
    )
    folder = expect_mixture(mixture)
    x, ids, weights = mixture.inputs()
    for expert, limit in ((0, 448), (2, 448 * 2.0**-9)):
        ids[:] = expert
        exact = mixture.outputs(np.clip(x, -limit, limit), ids, weights)
        # Two roundings to e4m3.
        assert np.linalg.norm(run_experts(folder, MODULE, x, ids, weights) - exact) < 2**-3 * np.linalg.norm(
            exact
        )


def test_gate_and_up_with_other_input_scales_only_run_weight_only(expect_mixture, garfish):
    folder = expect_mixture(with_input_scales(lambda expert, place: 2 if (expert, place) == (1, 1) else 1))
    message = garfish.error("verify", folder)
    assert f"'{MODULE}.1.up_proj' has another input scale" in message
    assert "--weight-only" in message


def shuffled_groups(inputs):
    return RANDOM.permutation(np.arange(inputs) // 32)


@pytest.mark.parametrize("plain", [0, 2])
def test_act_order_differs_between_experts_and_one_has_none(expect_mixture, last_layer, plain):
    mixture = quantized(make.gptq, GPTQ | {"desc_act": True})
    for index in {0, 1, 2} - {plain}:
        up = partial(make.gptq, RANDOM, (96, 64), group_of=shuffled_groups(64))
        mixture.experts[index] = [up(), up(), make.gptq(RANDOM, (64, 96), group_of=shuffled_groups(96))]
    assert last_layer(expect_mixture(mixture))["act_order"]


def test_zero_points_that_are_all_the_middle_in_one_matrix(expect_mixture, last_layer):
    mixture = quantized(partial(make.gptq, symmetric=False), GPTQ | {"sym": False})
    mixture.experts[0][0] = make.gptq(RANDOM, (96, 64))
    mixture.experts[2][2] = make.gptq(RANDOM, (64, 96))
    assert last_layer(expect_mixture(mixture))["zero_kind"] == "point"


def test_pre_scales_differ_between_experts(expect_mixture):
    mixture = quantized(make.gptq, GPTQ)
    for gate, up, down in mixture.experts:
        gate.parts["pre_quant_scale"] = up.parts["pre_quant_scale"] = RANDOM.choice(np.float16([0.5, 1]), 64)
        down.parts["pre_quant_scale"] = RANDOM.choice(np.float16([0.5, 1]), 96)
    expect_mixture(mixture)


@pytest.mark.parametrize(
    ("matrix", "settings"),
    [
        (make.gptq, GPTQ | {"dynamic": {r"+:.*\.mlp\.experts\.\d+\.down_proj": {"bits": 8}}}),
        (
            make.gptq,
            {"quant_method": "auto-round", "bits": 4, "group_size": 32, "packing_format": "auto_round"}
            | {"extra_config": {f"{MODULE}.{index}.down_proj": {"bits": 8} for index in range(3)}},
        ),
        (
            make.ct_integers,
            compressed_tensors(
                "pack-quantized", group(INT4), group(INT4 | {"num_bits": 8}, targets=["re:.*mlp.*down_proj$"])
            ),
        ),
    ],
    ids=["gptq", "auto-round", "compressed-tensors"],
)
def test_a_config_may_spell_the_names_otherwise_and_give_down_its_own_scheme(
    expect_mixture, last_layer, matrix, settings
):
    mixture = replace(quantized(matrix, settings), module="model.layers.0.block_sparse_moe.experts")
    for expert in mixture.experts:
        expert[2] = matrix(RANDOM, (64, 96), bits=8)
    layer = last_layer(expect_mixture(mixture, mixture.per_expert(NUMBERED_NAMES), NUMBERED_NAMES))
    assert (layer["scheme"], layer["down"]["scheme"]) == ("w4a16", "w8a16")


def test_modelopt_may_name_the_whole_module(expect_mixture):
    layers = {MODULE: {"quant_algo": "W4A16_NVFP4"}}
    expect_mixture(quantized(make.nvfp4, modelopt("MIXED_PRECISION", quantized_layers=layers)))


@pytest.mark.parametrize(
    ("place", "matrix", "cause"),
    [
        (0, make.gptq(RANDOM, (96, 64), bits=8), "1.gate_proj' is w8a16"),
        (1, make.dense(RANDOM, (96, 64)), "1.up_proj' is f16"),
        (2, make.gptq(RANDOM, (64, 128)), "1.down_proj' is w4a16 g32 64x128"),
        (2, make.gptq(RANDOM, (64, 96)).changed(bias=np.ones(64, np.float16)), "F16 scales, bias, but"),
        (2, make.gptq(RANDOM, (64, 96)).changed(scales=np.ones((3, 64), np.float32)), "F32 scales, but"),
        (1, make.gptq(RANDOM, (96, 64), group_of=shuffled_groups(64)), "1.up_proj' has another input order"),
    ],
)
def test_experts_that_differ_are_refused_by_name(
    garfish, refusal_of, last_layer, tmp_path, place, matrix, cause
):
    mixture = quantized(make.gptq, GPTQ | {"dynamic": {".*": {}, r".*\.1\.": {"bits": 8}}})
    mixture.experts[1][place] = matrix
    assert cause in refusal_of(mixture)
    assert cause in last_layer(tmp_path / "refused")["unsupported"]


def test_a_scale_that_is_not_finite_names_its_matrix(refusal_of):
    mixture = quantized(make.gptq, GPTQ)
    mixture.experts[2][1].parts["scales"][1, 5] = np.inf
    assert f"'{MODULE}.2.up_proj': the scale or offset of output 5, group 1" in refusal_of(mixture)


def test_quantized_experts_need_a_quantization_config(refusal_of):
    assert "has no quantization config, but the layer" in refusal_of(Mixture.of(make.gptq))
