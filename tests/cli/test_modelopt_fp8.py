"""ModelOpt's exports, and the method called "fp8"."""

import numpy as np
import pytest
from model_files import DOWN, UP, assert_product, gaussian, load
from stored_layers import (
    Stored,
    Typed,
    ct_integers,
    dense,
    fp8,
    integers,
    modelopt_int4,
    nvfp4,
    positive,
    write_checkpoint,
)

PER_TENSOR = fp8(positive(), (200, 320))
STATIC = PER_TENSOR.changed(input_scale=positive())
# The second scale multiplies.
NVFP4 = nvfp4("weight", np.float32(3e-4), weight_scale_2=np.array(3e-4, np.float32))
W4A4 = NVFP4.changed(input_scale=np.float32([1e-3]))
W4A8 = modelopt_int4().changed(weight_scale_2=np.float32([0.3]), input_scale=positive())
INT8 = ct_integers(8, False, (1, 100))
BLOCKS = fp8(positive(2, 3), (128, 128), name="weight_scale_inv")
# ModelOpt's scales have the dimensions within a block too.
MODELOPT_BLOCKS = fp8(positive(2, 1, 3, 1), (128, 128))
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}


@pytest.fixture
def export(tmp_path):
    """As older exports are: the side file alone, which names no method."""

    def export(layers, algorithm, **others):
        side_file = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, **others}}
        return write_checkpoint(tmp_path / "model", None, layers, hf_quant_config=side_file)

    return export


@pytest.mark.parametrize(
    ("layer", "algorithm", "scheme", "rounding"),
    [
        (modelopt_int4(), "W4A16_AWQ", "w4a16", "none"),
        (modelopt_int4(), "INT4_AWQ", "w4a16", "none"),
        (W4A8, "W4A8_AWQ", "w4a8", "fp8_static"),
        (INT8.changed(weight_scale=INT8.parts["weight_scale"].ravel()), "W8A16", "w8a16", "none"),
        (STATIC.changed(k_scale=positive(), v_bias=positive(3)), "FP8", "fp8", "fp8_static"),
        (fp8(positive(200), (1, 320)), "FP8_PER_CHANNEL_PER_TOKEN", "fp8", "fp8_per_token"),
        (STATIC, "W8A16_FP8", "fp8a16", "none"),
        (MODELOPT_BLOCKS, "fp8_pb_wo", "fp8", "fp8_per_group"),
        (fp8(positive(2, 3), (128, 128)), "FP8_PB_WO", "fp8", "fp8_per_group"),
        (BLOCKS, "FP8_BLOCK_SCALES", "fp8", "fp8_per_group"),
        (W4A4, "nvfp4", "nvfp4", "nvfp4"),
        (W4A4.changed(pre_quant_scale=1 + positive(80)), "NVFP4_AWQ", "nvfp4", "nvfp4"),
        (NVFP4, "W4A16_NVFP4", "nvfp4a16", "none"),
        (W4A4, "W4A16_NVFP4", "nvfp4a16", "none"),
    ],
)
def test_algorithms(export, expect_weights, run_layer, layer, algorithm, scheme, rounding):
    folder, x = export({UP: layer}, algorithm), gaussian(3, layer.weights.shape[1])
    report = expect_weights(folder, {UP: layer})
    assert (report["scheme"], report["input_rounding"]) == (scheme, rounding)
    exact = (x * layer.parts.get("pre_quant_scale", 1)) @ layer.weights.T
    bound = {"none": 2**-10, "nvfp4": 2**-2}.get(rounding, 2**-4)
    assert np.linalg.norm(run_layer(folder, UP, x) - exact) < bound * np.linalg.norm(exact)


@pytest.mark.parametrize("flag", [False, True])
def test_each_layer_may_have_a_pre_scale(export, expect_weights, run_layer, output, flag):
    pre_scale, x = (2.0 ** integers(0, 4, 192)).astype(np.float16), gaussian(3, 192)
    layers = {
        UP: modelopt_int4().changed(pre_quant_scale=pre_scale),
        DOWN: modelopt_int4(),
        "model.layers.0.self_attn.k_proj": dense(7, 192, pre_quant_scale=pre_scale, bias=positive(7)),
    }
    folder = export(layers, "W4A16_AWQ", pre_quant_scale=flag, exclude_modules=["model.layers.0.self_attn*"])
    expect_weights(folder, layers)
    np.testing.assert_array_equal(load(output)[f"{UP}.pre_quant_scale"], pre_scale)
    for name, layer in layers.items():
        scaled, bias = x * layer.parts.get("pre_quant_scale", 1), layer.parts.get("bias", 0)
        assert_product(run_layer(folder, name, x), scaled, layer.weights, bias, "f16")


def test_the_group_size_that_config_json_omits(garfish, tmp_path, expect_weights):
    settings = {"quant_algo": "W4A16_AWQ", "config_groups": {"group_0": {"weights": {"num_bits": 8}}}}
    whole, short = {UP: modelopt_int4()}, {UP: modelopt_int4(320, 128)}
    assert expect_weights(write_checkpoint(tmp_path / "whole", settings, whole), whole)["group_size"] == 64
    folder = write_checkpoint(tmp_path / "short", settings | {"quant_method": "modelopt"}, short)
    assert "group_size' is missing" in garfish.error("verify", folder)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"group_size": 128}}')
    assert expect_weights(folder, short)["group_size"] == 128


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"},
        {"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4"}},
    ],
)
def test_configs_that_were_written_for_vllm(tmp_path, expect_weights, settings):
    expect_weights(write_checkpoint(tmp_path / "model", settings, {UP: W4A4}), {UP: W4A4})


def test_mixed_precision(garfish, export, expect_weights):
    layers = {UP: STATIC, DOWN: W4A4, "fc": modelopt_int4(320, 128), "out": ct_integers(8, False)}
    kinds = {UP: {"quant_algo": "FP8"}, DOWN: {"quant_algo": "NVFP4", "group_size": 16}}
    kinds["fc"] = {"quant_algo": "W4A16_AWQ", "group_size": 128}
    kinds["out"] = {"quant_algo": "INT8_PB_WO", "group_size": 32}
    folder = export(layers, "MIXED_PRECISION", quantized_layers=kinds, exclude_modules=[".*", "f"])
    expect_weights(folder, layers)
    garfish("verify", folder, "--m", 2, "--tp", 3)


@pytest.mark.parametrize("is_zero", [True, False])
def test_a_nan_scale_passes_only_on_a_block_of_zeros(garfish, export, expect_weights, is_zero):
    codes, scales, weights = (
        NVFP4.parts["weight"].copy(),
        NVFP4.parts["weight_scale"].values.copy(),
        NVFP4.weights.copy(),
    )
    codes[3, 16:24], scales[3, 2], weights[3, 32:48] = 0x80, 0x7F, 0
    codes[3, 23] |= not is_zero
    layer = Stored(NVFP4.parts | {"weight": codes, "weight_scale": Typed("F8_E4M3", scales)}, weights)
    folder = export({UP: layer}, "W4A16_NVFP4")
    if is_zero:
        expect_weights(folder, {UP: layer})
    else:
        assert "output 3, group 2 is not finite" in garfish.error("verify", folder)


@pytest.mark.parametrize(
    ("layer", "algorithm", "others", "cause"),
    [
        *[
            (W4A4, name, {}, f"'{name}', which is not supported")
            for name in (
                "NVFP4_SVD",
                "MXFP8",
                "W4A8_NVFP4_FP8",
                "W4A8_MXFP4_FP8",
                "W8A8_SQ_PER_CHANNEL",
                "fp8_pb_real",
            )
        ],
        (W4A4, None, {}, "quant_algo' is missing"),
        (W4A4, "FP8", {}, "weight' is U8 [24, 40] but"),
        (W4A4, "NVFP4", {"group_size": 32}, "NVFP4 in groups of 32"),
        (W4A4, "NVFP4", {"exclude_modules": ["model.layers.?.mlp*"]}, "leaves unquantized"),
        (W4A4, "MIXED_PRECISION", {"quantized_layers": {}}, "leaves unquantized"),
        (W4A4.changed(svdquant_lora_a=gaussian(2, 80)), "NVFP4", {}, "svdquant_lora_a' has no place"),
        (W4A4.changed(weight_scale_2=None), "NVFP4", {}, f"lacks the tensor '{UP}.weight_scale_2'"),
        (MODELOPT_BLOCKS, "FP8_PB_WO", {"group_size": 112}, "FP8 in blocks of 112"),
        (
            MODELOPT_BLOCKS.changed(weight_scale=positive(3, 1, 2, 1)),
            "FP8_PB_WO",
            {},
            "need F32 [2, 1, 3, 1]",
        ),
        (W4A8, "W4A16_AWQ", {}, "has no place"),
        (W4A8, "W4A8_AWQ", {"has_zero_point": True}, "zero points"),
        (W4A8, "W4A8_AWQ", {"group_size": 128}, "weight_scale' is F32 [70, 3] but"),
    ],
)
def test_refused_exports(garfish, export, layer, algorithm, others, cause):
    assert cause in garfish.error("verify", export({UP: layer}, algorithm, **others))


def with_stored_scales(scales, stored):
    return fp8(scales, (128, 128), name="weight_scale_inv").changed(weight_scale_inv=stored)


EXPONENTS = integers(115, 125, 2, 3)
BF16_BITS = (positive(2, 3).view(np.uint32) >> 16).astype(np.uint16)


@pytest.mark.parametrize(
    ("layer", "settings", "rounding"),
    [
        (BLOCKS, BLOCK_FP8 | {"fmt": "E4M3", "modules_to_not_convert": ["lm_head"]}, "fp8_per_group"),
        # Taking the block to be the shape over the number of scales would work here, and be wrong.
        (fp8(positive(2, 2), (128, 128), (192, 192), "weight_scale_inv"), BLOCK_FP8, "fp8_per_group"),
        (fp8(positive(4, 3), (64, 128)), BLOCK_FP8 | {"weight_block_size": [64, 128]}, "fp8_per_group"),
        (
            with_stored_scales(2.0 ** (EXPONENTS - 127.0), Typed("F8_E8M0", EXPONENTS)),
            BLOCK_FP8 | {"scale_fmt": "ue8m0"},
            "fp8_per_group_pow2",
        ),
        (
            with_stored_scales(
                (BF16_BITS.astype(np.uint32) << 16).view(np.float32), Typed("BF16", BF16_BITS)
            ),
            BLOCK_FP8,
            "fp8_per_group",
        ),
        (
            BLOCKS.changed(activation_scale=positive()),
            BLOCK_FP8 | {"activation_scheme": "static"},
            "fp8_static",
        ),
        (STATIC, {"quant_method": "fp8", "weight_block_size": None}, "fp8_static"),
        (PER_TENSOR, {"quant_method": "FP8", "activation_scheme": "dynamic"}, "fp8_per_token"),
    ],
)
def test_fp8(garfish, tmp_path, expect_weights, layer, settings, rounding):
    folder = write_checkpoint(tmp_path / "model", settings, {UP: layer})
    assert expect_weights(folder, {UP: layer})["input_rounding"] == rounding
    garfish("verify", folder, "--m", 2, "--tp", 3)


def test_scales_that_are_powers_of_two_leave_small_integers_exact(tmp_path, run_layer):
    x = integers(-11, 12, 4, 320, dtype=np.float64)
    folder = write_checkpoint(tmp_path / "model", BLOCK_FP8 | {"scale_fmt": "ue8m0"}, {UP: BLOCKS})
    exact = x @ BLOCKS.weights.T
    assert np.linalg.norm(run_layer(folder, UP, x) - exact) < 2**-10 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("layer", "changes", "cause"),
    [
        (BLOCKS, {"fmt": "e5m2"}, "'e5m2', which is not supported"),
        (BLOCKS, {"scale_fmt": "ue5m3"}, "'ue5m3', which is not supported"),
        (PER_TENSOR, {"scale_fmt": "ue8m0", "weight_block_size": None}, "'ue8m0', which is not supported"),
        (BLOCKS, {"weight_scale_semantics": "inverse"}, "GPTQModel's kind of FP8"),
        (BLOCKS, {"weight_block_size": None}, "weight_scale_inv' is F32 [2, 3] but"),
        (BLOCKS, {"weight_block_size": [128, 0]}, "must give a block's"),
        (BLOCKS, {"weight_block_size": [128, 64]}, "group size 64 is not supported"),
        (BLOCKS, {"activation_scheme": "static"}, f"lacks the tensor '{UP}.input_scale'"),
        (BLOCKS.changed(weight_scale_inv=None), {}, f"lacks the tensor '{UP}.weight_scale_inv'"),
        (BLOCKS.changed(weight=Typed("F8_E4M3FNUZ", integers(0, 9, 200, 320))), {}, "is F8_E4M3FNUZ"),
        (fp8(positive(2, 2), (128, 256)), {"weight_block_size": [128, 256]}, "each 256 activations"),
        (BLOCKS, {"quant_method": "mxfp4"}, "'mxfp4', which is not supported"),
    ],
)
def test_refused_fp8(garfish, tmp_path, layer, changes, cause):
    assert cause in garfish.error(
        "verify", write_checkpoint(tmp_path / "model", BLOCK_FP8 | changes, {UP: layer})
    )
