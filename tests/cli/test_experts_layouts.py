"""The ways in which files name, stack and order the matrices of experts."""

from dataclasses import replace
from functools import partial

import expert_files as make
import numpy as np
import pytest
from expert_files import (
    BLOCK_FP8,
    GPT_OSS,
    MODULE,
    NUMBERED_NAMES,
    PACKED,
    Mixture,
    alternating,
    assert_outputs,
    modelopt,
    quantized,
    transposed_stack,
)
from model_files import shard
from stored_layers import Stored, compressed_tensors, group

DENSE = {"weight": ""}
WITH_BIAS = {"weight": "", "bias": "_bias"}
PACKED_PARTS = {
    part: f".{part}" for part in ("weight_packed", "weight_zero_point", "weight_scale", "weight_shape")
}
RANDOM = np.random.default_rng(1)


def test_w1_w3_and_w2_of_experts_in_numeric_order_and_in_shards(expect_mixture, run_experts):
    mixture = replace(Mixture.of(make.dense, count=12), module="model.layers.0.block_sparse_moe.experts")
    folder = shard(expect_mixture(mixture, mixture.per_expert(NUMBERED_NAMES), NUMBERED_NAMES))
    assert_outputs(run_experts(folder, mixture.module, *mixture.inputs()), mixture.outputs(*mixture.inputs()))


def test_a_fused_matrix_for_each_expert(expect_mixture):
    mixture = Mixture.of(make.dense)
    stacks = mixture.stacked(DENSE)
    fused = {
        f"{MODULE}.{index}.{name}.weight": stacks[f"{MODULE}.{name}"][index]
        for index in range(3)
        for name in ("gate_up_proj", "down_proj")
    }
    expect_mixture(mixture, fused)


@pytest.mark.parametrize("stacked", [False, True])
def test_laguna_keeps_its_routers_bias_beside_the_experts(expect_mixture, stacked):
    mixture = Mixture.of(make.dense).with_config(model_type="laguna")
    tensors = mixture.stacked(DENSE) if stacked else mixture.per_expert()
    expect_mixture(mixture, tensors | {f"{MODULE}.e_score_correction_bias": np.ones(3, np.float32)})


@pytest.mark.parametrize("width", [32, 64])  # Either way, one of the two stacks is square.
@pytest.mark.parametrize(
    ("model_type", "stack"),
    [
        ("qwen3_5_moe", np.stack),
        ("qwen3_vl_moe", transposed_stack),
        ("qwen3_vl_moe", np.stack),
        ("llama4_text", transposed_stack),
    ],
)
def test_the_orientation_of_dense_stacks(expect_mixture, model_type, stack, width):
    mixture = Mixture.of(make.dense, width=width).with_config(model_type=model_type)
    mixture.weights_on_input = model_type == "llama4_text"
    expect_mixture(mixture, mixture.stacked(DENSE, stack=stack))


def test_a_dense_stack_alone_does_not_tell_its_orientation(refusal_of):
    mixture = Mixture.of(make.dense, width=32).with_config(model_type="qwen3_vl_moe")
    tensors = mixture.stacked(DENSE)
    tensors[f"{MODULE}.down_proj.weight_packed"] = tensors.pop(f"{MODULE}.down_proj")
    assert "gate_up_proj' may or may not be transposed" in refusal_of(mixture, tensors)


def test_a_stack_that_is_transposed_against_its_family(refusal_of):
    mixture = Mixture.of(make.dense, width=32)
    assert "does not make an expert" in refusal_of(mixture, mixture.stacked(DENSE, stack=transposed_stack))


@pytest.mark.parametrize("compressed", [False, True])
def test_granites_stacks(expect_mixture, garfish, compressed):
    mixture = (
        quantized(make.ct_integers, PACKED, width=32) if compressed else Mixture.of(make.dense, width=32)
    )
    mixture = replace(mixture.with_config(model_type="granitemoe"), module="model.layers.0.block_sparse_moe")
    parts = {part: f".weight{suffix}" for part, suffix in (PACKED_PARTS if compressed else DENSE).items()}
    tensors = mixture.stacked(parts, names=("input_linear", "output_linear")) | {
        f"{mixture.module}.router.layer.weight": np.ones((3, 64), np.float16),
        f"{mixture.module}.experts.novices": np.ones((0, 64), np.float16),
        "model.layers.0.shared_mlp.input_linear.weight": np.ones((8, 64), np.float16),
    }
    assert "2 dense layers and 1 layer of experts" in garfish("inspect", expect_mixture(mixture, tensors))


def test_gpt_oss_alternates_its_dense_outputs_and_biases(expect_mixture):
    mixture = Mixture.of(make.dense, width=64, bias=True).with_config(**GPT_OSS)
    expect_mixture(mixture, mixture.stacked(WITH_BIAS, alternating, transposed_stack))


def test_gpt_oss_in_mxfp4_alternates_but_is_not_transposed(expect_mixture):
    mixture = quantized(make.mxfp4, {"quant_method": "mxfp4"}, hidden=96, bias=True).with_config(**GPT_OSS)
    expect_mixture(
        mixture, mixture.stacked({"blocks": "_blocks", "scales": "_scales", "bias": "_bias"}, alternating)
    )


def test_gpt_oss_repacked_has_halves_of_codes_beside_alternating_biases(expect_mixture):
    mixture = quantized(make.ct_integers, PACKED, bias=True).with_config(**GPT_OSS)
    expect_mixture(mixture, mixture.stacked(PACKED_PARTS) | mixture.stacked({"bias": "_bias"}, alternating))


@pytest.mark.parametrize("family", ["llama4", "gpt_oss"])
@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8"])
def test_modelopts_stacks_are_transposed_and_share_their_scalars(
    expect_mixture, last_layer, algorithm, family
):
    def fp8(random, shape):
        made = make.fp8(random, shape)
        return Stored(made.parts, made.weights / made.parts["weight_scale"] / 8)

    is_nvfp4, is_llama = algorithm == "NVFP4", family == "llama4"
    mixture = quantized(make.nvfp4 if is_nvfp4 else fp8, modelopt(algorithm), bias=not is_llama)
    mixture = mixture.with_config(**({"model_type": family} if is_llama else GPT_OSS))
    mixture.weights_on_input = is_llama
    parts = (DENSE if is_llama else WITH_BIAS) | ({"weight_scale": "_weight_scale"} if is_nvfp4 else {})
    tensors = mixture.stacked(parts, make.in_halves if is_llama else alternating, transposed_stack)
    scalars = {"input_scale": 0.5} | ({"weight_scale_2": 1 / 16} if is_nvfp4 else {"weight_scale": 1 / 8})
    for name in ("gate_up_proj", "down_proj"):
        tensors |= {f"{MODULE}.{name}_{part}": np.array(value, np.float32) for part, value in scalars.items()}
    assert last_layer(expect_mixture(mixture, tensors))["input_rounding"] == (
        "nvfp4" if is_nvfp4 else "fp8_static"
    )


def test_stacked_block_fp8_tiles_gate_and_up_together(expect_mixture, last_layer):
    made = partial(make.fp8, RANDOM, block=(128, 128))
    pairs = [(made((400, 160)), made((160, 200))) for _ in range(3)]
    experts = [[Stored({}, up.weights[:200]), Stored({}, up.weights[200:]), down] for up, down in pairs]
    mixture = replace(quantized(make.dense, BLOCK_FP8, hidden=160), experts=experts)
    tensors = replace(mixture, experts=[[None, *pair] for pair in pairs]).stacked(
        {"weight": "", "weight_scale": "_scale_inv"}
    )
    assert last_layer(expect_mixture(mixture, tensors))["input_rounding"] == "fp8_per_group"


def test_repacked_stacks_have_a_global_scale_for_each_half(expect_mixture):
    def nvfp4(random, shape):
        scale = 2.0 ** -random.integers(2, 7)
        made = make.nvfp4(random, shape, scale)
        packed = {
            "weight_packed": made.parts["weight"],
            "weight_global_scale": np.array([1 / scale], np.float32),
        }
        return made.changed(weight=None, weight_scale_2=None, **packed)

    weights = {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"}
    mixture = quantized(nvfp4, compressed_tensors("nvfp4-pack-quantized", group(weights)))
    expect_mixture(mixture, mixture.stacked({part: f".{part}" for part in mixture.experts[0][0].parts}))


@pytest.mark.parametrize(
    ("stacked", "name", "shape", "cause"),
    [
        (False, "post_expert_norm.weight", [64], "has no place"),
        (False, "1.fc1.weight", [4, 4], "has no place"),
        (False, "01.up_proj.weight", [96, 64], "is of none"),
        (False, "1.up_proj.lora_A", [4, 64], "has no place"),
        (False, "novices", [1, 64], "has no place"),
        (True, "w13_weight", [3, 192, 64], "has no place"),
        (True, "down_proj", [2, 64, 96], "is [2, 64, 96], which is not a stack of the config's 3 experts"),
        (True, "down_proj.weight", [3, 64, 96], "holds what another tensor holds too"),
    ],
)
def test_refused_tensors(refusal_of, stacked, name, shape, cause):
    mixture = Mixture.of(make.dense)
    tensors = mixture.stacked(DENSE) if stacked else mixture.per_expert()
    assert f"'{MODULE}.{name}' {cause}" in refusal_of(
        mixture, tensors | {f"{MODULE}.{name}": np.ones(shape, np.float16)}
    )


def test_layouts_that_do_not_tell_their_order_are_refused(refusal_of):
    mixture = Mixture.of(make.dense).with_config(**GPT_OSS)
    assert "whether the outputs of gate and up alternate" in refusal_of(
        mixture, mixture.stacked({"weight": ".weight"})
    )


def test_blocks_over_alternating_outputs_are_refused(refusal_of):
    mixture = quantized(partial(make.fp8, block=(128, 128)), BLOCK_FP8, width=128).with_config(**GPT_OSS)
    tensors = mixture.stacked({"weight": "", "weight_scale": "_scale_inv"}, alternating)
    assert "is of stacked experts in fp8" in refusal_of(mixture, tensors)
