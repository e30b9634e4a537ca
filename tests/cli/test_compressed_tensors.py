"""The formats of compressed-tensors that `garfish quantize` need not have written."""

import numpy as np
import pytest
from model_files import DOWN, UP, assert_product, gaussian
from stored_layers import (
    Typed,
    compressed_tensors,
    ct_integers,
    dense,
    fp8,
    group,
    mxfp4,
    nvfp4,
    positive,
    write_checkpoint,
)

INT4 = {"num_bits": 4, "type": "int", "group_size": 32}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
ASYMMETRIC = {"symmetric": False}
FP8 = {"num_bits": 8, "type": "float"}
BLOCKS = FP8 | {"strategy": "block", "block_structure": [128, 128]}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
PER_TOKEN = {"dynamic": True, "strategy": "token"}

SHUFFLED = np.random.default_rng(1).permutation(100) // 32
UNEVEN = np.random.default_rng(1).choice(4, 100, p=[0.6, 0.1, 0.3, 0])
PER_TENSOR = fp8(positive(1), (200, 320))
PER_BLOCK = fp8(positive(2, 3), (128, 128))
# The global scale divides, and is past the range of F16.
GLOBAL = nvfp4("weight_packed", 1 / 70000, weight_global_scale=np.float32([70000]))


@pytest.fixture
def write(tmp_path):
    def write(layer, format_name, weights, inputs=None, **others):
        settings = compressed_tensors(format_name, group(weights, inputs), **others)
        return write_checkpoint(tmp_path / "model", settings, {UP: layer})

    return write


@pytest.mark.parametrize(
    ("layer", "format_name", "weights", "scheme"),
    [
        (ct_integers(4, True, zeros="words"), "pack-quantized", INT4 | ASYMMETRIC, "w4a16"),
        (ct_integers(4, True, zeros="bytes"), "pack-quantized", INT4 | ASYMMETRIC, "w4a16"),
        (ct_integers(8, True, (1, 100), "words"), "pack-quantized", INT8 | ASYMMETRIC, "w8a16"),
        (ct_integers(8, True, (21, 100), "bytes"), "pack-quantized", {"num_bits": 8} | ASYMMETRIC, "w8a16"),
        (ct_integers(4, False, shape=(21, 99)), "int-quantized", INT4, "w4a16"),
        (ct_integers(4, False, zeros="bytes"), "naive-quantized", INT4 | ASYMMETRIC, "w4a16"),
        (ct_integers(8, False, (1, 100)), "int-quantized", {"num_bits": 8, "group_size": -1}, "w8a16"),
        (ct_integers(8, False, (21, 100)), "int-quantized", {"num_bits": 8}, "w8a16"),
        (PER_TENSOR, "naive-quantized", FP8, "fp8a16"),
        (fp8(positive(200, 1), (1, 320)), "float-quantized", FP8 | {"strategy": "channel"}, "fp8a16"),
        (fp8(positive(200, 3), (1, 128)), "float-quantized", FP8 | {"group_size": 128}, "fp8a16"),
        (PER_BLOCK, "float-quantized", BLOCKS, "fp8a16"),
        (PER_BLOCK, "Float-Quantized", BLOCKS | {"block_structure": "128x128"}, "fp8a16"),
        (GLOBAL, "nvfp4-pack-quantized", NVFP4, "nvfp4a16"),
        (mxfp4(), "mxfp4-pack-quantized", MXFP4, "mxfp4a16"),
        (mxfp4("F8_E8M0"), None, MXFP4, "mxfp4a16"),
    ],
)
def test_weights_are_exact_and_run(garfish, write, expect_weights, layer, format_name, weights, scheme):
    folder = write(layer, format_name, weights)
    assert expect_weights(folder, {UP: layer})["scheme"] == scheme
    garfish("verify", folder, "--m", 2, "--tp", 3)


@pytest.mark.parametrize(
    ("group_of", "actorder", "group_size"),
    [(SHUFFLED, "group", 32), (SHUFFLED, None, 32), (UNEVEN, True, 64)],
)
def test_act_order(write, expect_weights, run_layer, group_of, actorder, group_size):
    layer, x = ct_integers(4, True, zeros="words", group_of=group_of), gaussian(3, 100)
    folder = write(layer, "pack-quantized", INT4 | ASYMMETRIC | {"actorder": actorder})
    report = expect_weights(folder, {UP: layer})
    assert (report["act_order"], report["group_size"]) == (True, group_size)
    assert_product(run_layer(folder, UP, x), x, layer.weights, 0, "f16")


@pytest.mark.parametrize("indices", [np.full(100, -1), np.arange(100) // 32])
def test_group_indices_that_mean_plain_order(write, expect_weights, indices):
    layer = ct_integers(4, True).changed(weight_g_idx=indices.astype(np.int32))
    folder = write(layer, "pack-quantized", INT4 | {"actorder": "dynamic"})
    assert not expect_weights(folder, {UP: layer})["act_order"]


def test_an_older_file_with_zero_points_of_zero(write, expect_weights):
    nothing = Typed("F8_E4M3", np.zeros(1, np.uint8))
    layer = PER_TENSOR.changed(weight_zero_point=nothing, input_zero_point=nothing, input_scale=positive(1))
    folder = write(layer, "float-quantized", FP8, FP8, quantization_status="frozen")
    config = folder / "config.json"
    config.write_text(config.read_text().replace("quantization_config", "compression_config"))
    assert expect_weights(folder, {UP: layer})["input_rounding"] == "fp8_static"


def test_mixed_precision(garfish, tmp_path, expect_weights):
    layers = {DOWN: GLOBAL, UP: PER_BLOCK, "fc": ct_integers(4, True), "lm_head": dense(5, 8)}
    settings = compressed_tensors(
        "mixed-precision",
        group(INT4),
        group(INT8, targets=["re:model.*_proj", "re:up_proj"], format="int-quantized"),
        group(BLOCKS, targets=["re:.*_proj"], format="float-quantized"),
        group(NVFP4, targets=[DOWN], format="nvfp4-pack-quantized"),
        group(None, FP8, targets=["LlamaAttention"], format="dense"),
        ignore=["lm_head", None],
    )
    folder = write_checkpoint(tmp_path / "model", settings, layers)
    expect_weights(folder, layers)
    assert "Verified 4 layers" in garfish("verify", folder, "--m", 1)


@pytest.mark.parametrize(
    ("layer", "weights", "inputs", "rounding"),
    [
        (PER_TENSOR.changed(input_scale=positive(1)), FP8, FP8, "fp8_static"),
        (PER_TENSOR, FP8, FP8 | PER_TOKEN, "fp8_per_token"),
        (PER_BLOCK, BLOCKS, FP8 | {"dynamic": True, "group_size": 128}, "fp8_per_group"),
        (ct_integers(4, False), INT4, FP8 | PER_TOKEN, "fp8_per_token"),
        (GLOBAL.changed(input_global_scale=np.float32([900])), NVFP4, NVFP4 | {"dynamic": "local"}, "nvfp4"),
    ],
)
def test_activations(write, expect_weights, run_layer, layer, weights, inputs, rounding):
    folder, x = write(layer, None, weights, inputs), gaussian(3, layer.weights.shape[1])
    assert expect_weights(folder, {UP: layer})["input_rounding"] == rounding
    exact = run_layer(folder, UP, x, "--weight-only")
    assert_product(exact, x, layer.weights, 0, "f16")
    error = np.linalg.norm(run_layer(folder, UP, x) - exact.astype(float)) / np.linalg.norm(
        exact.astype(float)
    )
    assert 2**-8 < error < (2**-2 if rounding == "nvfp4" else 2**-4)


@pytest.mark.parametrize(
    ("layer", "weights", "inputs", "cause"),
    [
        (ct_integers(8, False, (1, 100)), INT8, {"num_bits": 8} | PER_TOKEN, "8-bit 'int' with a dynamic"),
        (
            ct_integers(8, False, (1, 100)).changed(input_scale=positive(1), input_zero_point=np.int8([3])),
            INT8,
            {"num_bits": 8} | ASYMMETRIC,
            "asymmetric 8-bit 'int' with a static scale per 'tensor'",
        ),
        (ct_integers(8, False, (1, 100)), INT8, FP8 | PER_TOKEN, "only int4 and fp8 weights take FP8"),
        (PER_TENSOR, FP8, FP8 | {"dynamic": True}, "dynamic scale per 'tensor'"),
        (PER_TENSOR, FP8, FP8, f"lacks the tensor '{UP}.input_scale'"),
        (PER_TENSOR.changed(input_scale=np.float32([0])), FP8, FP8, "must be positive and finite"),
        (mxfp4(), MXFP4, MXFP4 | {"dynamic": True}, "4-bit 'float' with a dynamic scale per 'group' of 32"),
    ],
)
def test_activations_that_run_only_weight_only(garfish, write, layer, weights, inputs, cause):
    folder = write(layer, None, weights, inputs)
    error = garfish.error("verify", folder)
    assert cause in error
    assert "--weight-only" in error
    garfish("verify", folder, "--weight-only", "--m", 1)


@pytest.mark.parametrize(
    ("layer", "format_name", "weights", "cause"),
    [
        (PER_TENSOR, "mxfp8-quantized", FP8, "'mxfp8-quantized', which is not supported"),
        (PER_TENSOR, "int-quantized", FP8, "does not fit the format 'int-quantized'"),
        (PER_TENSOR, None, FP8 | ASYMMETRIC, "zero points beside floats"),
        (PER_TENSOR, None, FP8 | {"group_size": 32}, "group size 32 is not supported"),
        (PER_TENSOR, None, INT8, "weight' is F8_E4M3 [200, 320] but"),
        (PER_TENSOR.changed(weight_scale=None), None, FP8, f"lacks the tensor '{UP}.weight_scale'"),
        (PER_TENSOR.changed(input_scale=positive(320)), None, FP8, "input_scale' has no place"),
        (PER_BLOCK, None, BLOCKS | {"block_structure": [128]}, "must give a block's outputs and inputs"),
        (PER_BLOCK.changed(weight_scale=positive(3, 2)), None, BLOCKS, "is F32 [3, 2] but"),
        (GLOBAL.changed(weight_global_scale=None), None, NVFP4, "weight_global_scale'"),
        (GLOBAL.changed(weight_global_scale=np.float32([np.inf])), None, NVFP4, "positive and finite"),
        (GLOBAL, None, MXFP4, "weight_scale' is F8_E4M3 [24, 5] but"),
        (GLOBAL, None, NVFP4 | {"group_size": 64}, "FP4 in other groups"),
        (mxfp4().changed(weight_scale=np.full((24, 3), 255, np.uint8)), None, MXFP4, "is not finite"),
        (ct_integers(8, False), None, INT4, "does not fit the config's 4 bits"),
        (ct_integers(4, True, zeros="bytes"), None, INT4, "weight_zero_point' has no place"),
        (ct_integers(4, True), None, INT4 | {"actorder": "group"}, f"lacks the tensor '{UP}.weight_g_idx'"),
        (ct_integers(4, True, group_of=SHUFFLED - 2), None, INT4 | {"actorder": "novel"}, "'novel'"),
    ],
)
def test_refusals(garfish, write, layer, format_name, weights, cause):
    assert cause in garfish.error("verify", write(layer, format_name, weights))


def test_weights_that_were_never_compressed(garfish, write):
    folder = write(dense(8, 32, weight_scale=positive(8, 1)), "dense", INT8, quantization_status="frozen")
    assert "saved uncompressed" in garfish.error("verify", folder)
