"""The layouts, formulas and traps of checkpoints with experts."""

import json
from dataclasses import replace
from functools import partial

import expert_files as make
import numpy as np
import pytest
from expert_files import (
    MODULE,
    NUMBERED_NAMES,
    USUAL_NAMES,
    Mixture,
    alternating,
    assert_outputs,
    transposed_stack,
)
from model_files import load, shard
from stored_layers import Stored, Typed, compressed_tensors, group, nibbles, spread

DENSE = {"weight": ""}
WITH_BIAS = {"weight": "", "bias": "_bias"}
GPT_OSS = {"model_type": "gpt_oss", "hidden_act": "silu", "formula": make.clamped(7, 1.702, 1)}
GPTQ = {"quant_method": "gptq", "format": "gptq_v2", "bits": 4, "group_size": 32}
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
INT4 = {"num_bits": 4, "group_size": 32, "symmetric": False}
PACKED = compressed_tensors("pack-quantized", group(INT4))
PACKED_PARTS = {
    part: f".{part}" for part in ("weight_packed", "weight_zero_point", "weight_scale", "weight_shape")
}
RANDOM = np.random.default_rng(1)


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **settings}


def quantized(matrix, settings, **sizes):
    return Mixture.of(matrix, **sizes).with_config(quantization_config=settings)


@pytest.fixture
def expect(garfish, tmp_path, output, run_experts):
    """Checks a mixture's weights and its outputs, and returns its folder."""

    def check(mixture, tensors=None, names=USUAL_NAMES):
        folder = mixture.write(tmp_path / "model", tensors)
        garfish("dequantize", folder, "-o", output)
        found = load(output)
        for index, expert in enumerate(mixture.experts):
            for name, matrix in zip(names, expert, strict=True):
                if matrix:
                    weights = found[f"{mixture.module}.{index}.{name}.weight"]
                    np.testing.assert_allclose(weights, matrix.weights, rtol=2**-22)
        inputs = mixture.inputs()
        assert_outputs(
            run_experts(folder, mixture.module, *inputs, "--weight-only"), mixture.outputs(*inputs)
        )
        return folder

    return check


@pytest.fixture
def refusal(garfish, tmp_path):
    """Why a mixture cannot be opened."""
    return lambda mixture, tensors=None: garfish.error("verify", mixture.write(tmp_path / "refused", tensors))


@pytest.fixture
def inspected(garfish):
    return lambda folder: json.loads(garfish("inspect", folder, "--json"))["layers"][-1]


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "olmoe"},
        {"model_type": "mixtral", "hidden_act": "gelu_pytorch_tanh", "formula": make.geglu_tanh},
        {"model_type": "gemma4_text", "hidden_act": "silu", "formula": make.geglu_tanh},
        GPT_OSS,
        {
            "model_type": "minimax_m3_vl_text",
            "swiglu_alpha": 3,
            "swiglu_limit": 2,
            "formula": make.clamped(2, 3, 1),
        },
        {"model_type": "deepseek_v4", "formula": make.clamped(10)},
        {"model_type": "glm5_next", "swiglu_limit": 1.5, "formula": make.clamped(1.5)},
    ],
    ids=lambda settings: settings["model_type"],
)
def test_the_formula_is_that_of_the_family(expect, settings):
    expect(Mixture.of(make.dense, bias=True).with_config(**settings))


@pytest.mark.parametrize("stacked", [False, True])
def test_experts_with_no_gate_at_a_latent_width(expect, stacked):
    mixture = replace(Mixture.of(make.dense, gated=False), module="backbone.layers.0.mixer.experts")
    mixture = mixture.with_config(make.relu2, model_type="nemotron_h", hidden_size=512, moe_latent_size=64)
    expect(mixture, mixture.stacked(DENSE, names=("up_proj", "down_proj")) if stacked else None)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2},
        {"model_type": "kimi_linear", "num_experts": 3, "num_experts_per_token": 2},
        {"model_type": "ernie4_5_moe", "moe_num_experts": 3, "moe_k": 2},
        {"model_type": "hunyuan_v1_moe", "num_experts": 3, "moe_topk": [2, 2]},
        {"model_type": "qwen3_5_moe", "text_config": {"num_experts": 3, "top_k_experts": 2}},
        {
            "model_type": "x",
            "text_config": {"model_type": "kimi_k2", "n_routed_experts": 3, "num_experts_per_tok": 2},
        },
    ],
    ids=lambda config: config["model_type"],
)
def test_spellings_of_the_counts(expect, config):
    expect(replace(Mixture.of(make.dense), config=config))


def test_w1_w3_and_w2_of_experts_in_numeric_order_and_in_shards(expect, run_experts):
    mixture = replace(Mixture.of(make.dense, count=12), module="model.layers.0.block_sparse_moe.experts")
    folder = shard(expect(mixture, mixture.per_expert(NUMBERED_NAMES), NUMBERED_NAMES))
    assert_outputs(run_experts(folder, mixture.module, *mixture.inputs()), mixture.outputs(*mixture.inputs()))


def test_a_fused_matrix_for_each_expert(expect):
    mixture = Mixture.of(make.dense)
    stacks = mixture.stacked(DENSE)
    fused = {
        f"{MODULE}.{index}.{name}.weight": stacks[f"{MODULE}.{name}"][index]
        for index in range(3)
        for name in ("gate_up_proj", "down_proj")
    }
    expect(mixture, fused)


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
def test_the_orientation_of_dense_stacks(expect, model_type, stack, width):
    mixture = Mixture.of(make.dense, width=width).with_config(model_type=model_type)
    mixture.weights_on_input = model_type == "llama4_text"
    expect(mixture, mixture.stacked(DENSE, stack=stack))


def test_a_dense_stack_alone_does_not_tell_its_orientation(refusal):
    mixture = Mixture.of(make.dense, width=32).with_config(model_type="qwen3_vl_moe")
    tensors = mixture.stacked(DENSE)
    tensors[f"{MODULE}.down_proj.weight_packed"] = tensors.pop(f"{MODULE}.down_proj")
    assert "gate_up_proj' may or may not be transposed" in refusal(mixture, tensors)


def test_a_stack_that_is_transposed_against_its_family(refusal):
    mixture = Mixture.of(make.dense, width=32)
    assert "does not make an expert" in refusal(mixture, mixture.stacked(DENSE, stack=transposed_stack))


@pytest.mark.parametrize("compressed", [False, True])
def test_granites_stacks(expect, garfish, compressed):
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
    assert "2 dense layers and 1 layer of experts" in garfish("inspect", expect(mixture, tensors))


def test_gpt_oss_alternates_its_dense_outputs_and_biases(expect):
    mixture = Mixture.of(make.dense, width=64, bias=True).with_config(**GPT_OSS)
    expect(mixture, mixture.stacked(WITH_BIAS, alternating, transposed_stack))


def test_gpt_oss_in_mxfp4_alternates_but_is_not_transposed(expect):
    mixture = quantized(make.mxfp4, {"quant_method": "mxfp4"}, hidden=96, bias=True).with_config(**GPT_OSS)
    expect(mixture, mixture.stacked({"blocks": "_blocks", "scales": "_scales", "bias": "_bias"}, alternating))


def test_gpt_oss_repacked_has_halves_of_codes_beside_alternating_biases(expect):
    mixture = quantized(make.ct_integers, PACKED, bias=True).with_config(**GPT_OSS)
    expect(mixture, mixture.stacked(PACKED_PARTS) | mixture.stacked({"bias": "_bias"}, alternating))


@pytest.mark.parametrize("family", ["llama4", "gpt_oss"])
@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8"])
def test_modelopts_stacks_are_transposed_and_share_their_scalars(expect, inspected, algorithm, family):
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
    assert inspected(expect(mixture, tensors))["input_rounding"] == ("nvfp4" if is_nvfp4 else "fp8_static")


def test_stacked_block_fp8_tiles_gate_and_up_together(expect, inspected):
    made = partial(make.fp8, RANDOM, block=(128, 128))
    pairs = [(made((400, 160)), made((160, 200))) for _ in range(3)]
    experts = [[Stored({}, up.weights[:200]), Stored({}, up.weights[200:]), down] for up, down in pairs]
    mixture = replace(quantized(make.dense, BLOCK_FP8, hidden=160), experts=experts)
    tensors = replace(mixture, experts=[[None, *pair] for pair in pairs]).stacked(
        {"weight": "", "weight_scale": "_scale_inv"}
    )
    assert inspected(expect(mixture, tensors))["input_rounding"] == "fp8_per_group"


def test_block_fp8_for_each_expert_tiles_gate_and_up_apart(expect):
    expect(
        quantized(
            partial(make.fp8, block=(128, 128), name="weight_scale_inv"), BLOCK_FP8, hidden=160, width=200
        )
    )


def test_repacked_stacks_have_a_global_scale_for_each_half(expect):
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
    expect(mixture, mixture.stacked({part: f".{part}" for part in mixture.experts[0][0].parts}))


def test_deepseek_v4_has_mxfp4_experts_among_fp8_layers(expect, garfish):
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
    folder = expect(mixture, mixture.per_expert(NUMBERED_NAMES) | shared, NUMBERED_NAMES)
    assert [layer["scheme"] for layer in json.loads(garfish("inspect", folder, "--json"))["layers"]] == [
        "fp8",
        "mxfp4a16",
    ]


def test_awq(expect):
    expect(quantized(make.awq, {"quant_method": "awq", "bits": 4, "group_size": 32}))


def test_modelopts_signed_codes_which_pair_outputs(expect):
    def int4(random, shape):
        codes = random.integers(-8, 8, shape, np.int8)
        scales = random.uniform(1 / 64, 1 / 32, (shape[0], shape[1] // 32)).astype(np.float16)
        return Stored(
            {"weight": nibbles(codes.T).T, "weight_scale": scales}, codes * spread(scales, (1, 32), shape)
        )

    expect(quantized(int4, modelopt("W4A16_AWQ", group_size=32)))


def test_each_nvfp4_matrix_keeps_its_global_scale(expect):
    scales = iter(factor * 2.0 ** (expert - 9) for expert in range(3) for factor in (1, 10, 16))
    expect(quantized(lambda random, shape: make.nvfp4(random, shape, next(scales)), modelopt("W4A16_NVFP4")))


def with_input_scales(scale_of):
    """Per-tensor FP8, whose weights have a scale for each matrix too."""
    mixture = quantized(make.fp8, modelopt("FP8"))
    for index, expert in enumerate(mixture.experts):
        for place, matrix in enumerate(expert):
            matrix.parts["input_scale"] = np.array(scale_of(index, place), np.float32)
    return mixture


def test_each_fp8_matrix_keeps_its_scales(expect, run_experts):
    """The last expert's input scale is so small that it clamps x, which shows who uses it."""
    mixture = with_input_scales(
        lambda expert, place: 2.0**-9 if (expert, place < 2) == (2, True) else 1 + expert
    )
    folder = expect(mixture)
    x, ids, weights = mixture.inputs()
    for expert, limit in ((0, 448), (2, 448 * 2.0**-9)):
        ids[:] = expert
        exact = mixture.outputs(np.clip(x, -limit, limit), ids, weights)
        # Two roundings to e4m3.
        assert np.linalg.norm(run_experts(folder, MODULE, x, ids, weights) - exact) < 2**-3 * np.linalg.norm(
            exact
        )


def test_gate_and_up_with_other_input_scales_only_run_weight_only(expect, garfish):
    folder = expect(with_input_scales(lambda expert, place: 2 if (expert, place) == (1, 1) else 1))
    message = garfish.error("verify", folder)
    assert f"'{MODULE}.1.up_proj' has another input scale" in message
    assert "--weight-only" in message


def shuffled_groups(inputs):
    return RANDOM.permutation(np.arange(inputs) // 32)


@pytest.mark.parametrize("plain", [0, 2])
def test_act_order_differs_between_experts_and_one_has_none(expect, inspected, plain):
    mixture = quantized(make.gptq, GPTQ | {"desc_act": True})
    for index in {0, 1, 2} - {plain}:
        up = partial(make.gptq, RANDOM, (96, 64), group_of=shuffled_groups(64))
        mixture.experts[index] = [up(), up(), make.gptq(RANDOM, (64, 96), group_of=shuffled_groups(96))]
    assert inspected(expect(mixture))["act_order"]


def test_zero_points_that_are_all_the_middle_in_one_matrix(expect, inspected):
    mixture = quantized(partial(make.gptq, symmetric=False), GPTQ | {"sym": False})
    mixture.experts[0][0] = make.gptq(RANDOM, (96, 64))
    mixture.experts[2][2] = make.gptq(RANDOM, (64, 96))
    assert inspected(expect(mixture))["zero_kind"] == "point"


def test_pre_scales_differ_between_experts(expect):
    mixture = quantized(make.gptq, GPTQ)
    for gate, up, down in mixture.experts:
        gate.parts["pre_quant_scale"] = up.parts["pre_quant_scale"] = RANDOM.choice(np.float16([0.5, 1]), 64)
        down.parts["pre_quant_scale"] = RANDOM.choice(np.float16([0.5, 1]), 96)
    expect(mixture)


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
    expect, inspected, matrix, settings
):
    mixture = replace(quantized(matrix, settings), module="model.layers.0.block_sparse_moe.experts")
    for expert in mixture.experts:
        expert[2] = matrix(RANDOM, (64, 96), bits=8)
    layer = inspected(expect(mixture, mixture.per_expert(NUMBERED_NAMES), NUMBERED_NAMES))
    assert (layer["scheme"], layer["down"]["scheme"]) == ("w4a16", "w8a16")


def test_modelopt_may_name_the_whole_module(expect):
    layers = {MODULE: {"quant_algo": "W4A16_NVFP4"}}
    expect(quantized(make.nvfp4, modelopt("MIXED_PRECISION", quantized_layers=layers)))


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
def test_experts_that_differ_are_refused_by_name(garfish, refusal, inspected, tmp_path, place, matrix, cause):
    mixture = quantized(make.gptq, GPTQ | {"dynamic": {".*": {}, r".*\.1\.": {"bits": 8}}})
    mixture.experts[1][place] = matrix
    assert cause in refusal(mixture)
    assert cause in inspected(tmp_path / "refused")["unsupported"]


def test_a_scale_that_is_not_finite_names_its_matrix(refusal):
    mixture = quantized(make.gptq, GPTQ)
    mixture.experts[2][1].parts["scales"][1, 5] = np.inf
    assert f"'{MODULE}.2.up_proj': the scale or offset of output 5, group 1" in refusal(mixture)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "step3p5"}, "'step3p5' model is a mixture-of-experts"),
        ({"model_type": "dbrx", "num_experts": None}, "'dbrx' model is a mixture-of-experts"),
        ({"num_experts": 4}, f"lacks the matrix '{MODULE}.3."),
        ({"num_experts": 2}, f"'{MODULE}.2.down_proj.weight' is of none of the config's 2 experts"),
        ({"num_experts": 1025}, "'num_experts' is 1025, past the limit of 1024"),
        ({"num_experts_per_tok": None}, "'num_experts_per_tok' is missing"),
        ({"num_experts_per_tok": 17}, "past the limit of 16"),
        ({"num_experts_per_tok": [1, 2]}, "differ between layers"),
        ({"hidden_size": 96}, "for a hidden size of 96"),
        ({"hidden_act": "situ"}, "the activation 'situ'"),
        ({"swiglu_limit": 7}, "a clamp in a type of model that has none"),
        ({"model_type": "gpt_oss", "swiglu_limit": -1}, "'swiglu_limit' must be positive"),
        ({"model_type": "nemotron_h"}, "0.gate_proj.weight' has no place"),
        ({"quantization_config": PACKED | {"moe_sparsity_config": {"method": "novice"}}}, "pruned experts"),
        ({"quantization_config": BLOCK_FP8, "expert_dtype": "int2"}, "'expert_dtype' asks for 'int2'"),
    ],
)
def test_refused_configs(refusal, settings, cause):
    assert cause in refusal(Mixture.of(make.dense).with_config(**settings))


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
def test_refused_tensors(refusal, stacked, name, shape, cause):
    mixture = Mixture.of(make.dense)
    tensors = mixture.stacked(DENSE) if stacked else mixture.per_expert()
    assert f"'{MODULE}.{name}' {cause}" in refusal(
        mixture, tensors | {f"{MODULE}.{name}": np.ones(shape, np.float16)}
    )


def test_layouts_that_do_not_tell_their_order_are_refused(refusal):
    mixture = Mixture.of(make.dense).with_config(**GPT_OSS)
    assert "whether the outputs of gate and up alternate" in refusal(
        mixture, mixture.stacked({"weight": ".weight"})
    )


def test_blocks_over_alternating_outputs_are_refused(refusal):
    mixture = quantized(partial(make.fp8, block=(128, 128)), BLOCK_FP8, width=128).with_config(**GPT_OSS)
    tensors = mixture.stacked({"weight": "", "weight_scale": "_scale_inv"}, alternating)
    assert "is of stacked experts in fp8" in refusal(mixture, tensors)


def test_experts_of_a_vision_tower_are_refused(refusal):
    assert "outside the language model" in refusal(
        replace(Mixture.of(make.dense), module="visual.0.mlp.experts")
    )


def test_quantized_experts_need_a_quantization_config(refusal):
    assert "has no quantization config, but the layer" in refusal(Mixture.of(make.gptq))
