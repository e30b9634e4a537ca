"""Quantizing mixtures of experts."""

import json
from dataclasses import replace

import expert_files as make
import numpy as np
import pytest
from expert_files import MODULE, USUAL_NAMES, Mixture, assert_outputs
from mixture_models import FAMILIES, write_family
from model_files import decode, load, quantized_layers
from stored_layers import E2M1


@pytest.fixture
def dense(tmp_path):
    return tmp_path / "dense"


@pytest.fixture
def written(tmp_path):
    return tmp_path / "written"


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_family_is_written_with_a_layer_for_each_matrix(
    garfish, dense, written, run_experts, model_type
):
    family, mixture = FAMILIES[model_type], write_family(dense, model_type, count=11, width=64)
    garfish("quantize", dense, "-o", written, "--scheme", "w8a16", "--method", "absmax")
    tensors, module, matrices = load(written / "model.safetensors"), family.written_module(), set()
    for index, expert in enumerate(mixture.experts):
        for name, matrix in zip(family.names, expert, strict=True):
            if matrix:
                matrices.add(layer := f"{module}.{index}.{name}")
                decoded = decode(tensors, layer, 8)
                assert np.all(np.abs(decoded - matrix.weights) <= tensors[f"{layer}.weight_scale"])
                matrix.weights = decoded
    assert quantized_layers(written) == matrices | set(family.layers(family.quantized))
    assert max(values.ndim for values in tensors.values()) == 2
    assert_outputs(run_experts(written, module, *mixture.inputs()), mixture.outputs(*mixture.inputs()))


@pytest.mark.parametrize(
    ("options", "description"),
    [
        ("w4a16", "w4a16 g32"),
        ("w4a16 --zero-kind point", "w4a16 g32 zp"),
        ("w4a16 --method minmax", "w4a16 g32 zp"),
        ("w4a8 --input-rounding fp8_per_group", "w4a8 g32"),
        ("fp8 --scale-per block", "fp8 row"),
        ("fp8 --scale-per tensor", "fp8 row"),
        ("nvfp4a16", "nvfp4a16"),
        ("mxfp4a16", "mxfp4a16"),
    ],
)
def test_all_projections_get_one_scheme(on_each_device, dense, written, options, description):
    write_family(dense, "qwen3_5_moe", hidden=256, width=96)
    report = on_each_device("quantize", dense, "-o", written, "--scheme", *options.split())
    rows = [line.split("  ") for line in report.splitlines() if ".experts.*." in line]
    assert len(rows) == 3
    assert all(description in row for row in rows)
    assert f"H 256, I 96, {description}, " in on_each_device("verify", written, "--m", "2")


def test_gate_and_up_share_a_global_scale_that_other_experts_do_not(garfish, dense, written):
    mixture = Mixture.of(make.dense)
    mixture.experts[1][0].parts["weight"] *= 16
    garfish("quantize", mixture.write(dense), "-o", written, "--scheme", "nvfp4a16")
    tensors = load(written / "model.safetensors")
    scales = [[tensors[f"{MODULE}.{e}.{name}.weight_global_scale"] for name in USUAL_NAMES] for e in range(3)]
    assert all(gate == up for gate, up, _ in scales)
    assert scales[0][0] != scales[1][0]


def test_gpt_oss_in_mxfp4_gets_its_own_format(garfish, dense, written, run_experts):
    mixture = write_family(dense, "gpt_oss", count=11)
    result = garfish.attempt("quantize", dense, "-o", written, "--scheme", "mxfp4a16")
    assert "warning" not in result.stderr
    assert json.loads((written / "config.json").read_text())["quantization_config"]["quant_method"] == "mxfp4"
    tensors = load(written / "model.safetensors")

    def decoded(name):
        blocks, scales = tensors[f"{MODULE}.{name}_blocks"], tensors[f"{MODULE}.{name}_scales"]
        levels = E2M1[np.stack([blocks & 15, blocks >> 4], -1)].reshape(*scales.shape, 32)
        return (levels * 2.0 ** (scales[..., None] - 127.0)).reshape(*scales.shape[:2], -1)

    for expert, fused, down in zip(
        mixture.experts, decoded("gate_up_proj"), decoded("down_proj"), strict=True
    ):
        for matrix, weights in zip(expert, (fused[::2], fused[1::2], down), strict=True):
            assert np.linalg.norm(weights - matrix.weights) < 0.15 * np.linalg.norm(matrix.weights)
            matrix.weights = weights
    assert_outputs(run_experts(written, MODULE, *mixture.inputs()), mixture.outputs(*mixture.inputs()))


def test_gpt_oss_in_another_scheme_warns_of_vllm(garfish, dense, written):
    write_family(dense, "gpt_oss")
    assert "skip the experts of this checkpoint" in garfish.attempt("quantize", dense, "-o", written).stderr


def test_routers_stay_dense_even_if_included(garfish, dense, written):
    write_family(dense, "qwen2_moe")
    garfish("quantize", dense, "-o", written, "--include", "mlp")
    assert not [layer for layer in quantized_layers(written) if layer.endswith("gate")]


def test_a_router_with_a_bias_for_only_some_experts_is_copied(garfish, tmp_path, dense, written):
    mixture, router = write_family(tmp_path / "one", "qwen2_moe"), "model.layers.0.mlp.gate"
    parts = {f"{router}.weight": np.ones((5, 64), np.float16), f"{router}.bias": np.ones(3, np.float32)}
    garfish("quantize", mixture.write(dense, mixture.per_expert() | parts), "-o", written)
    for name, values in parts.items():
        np.testing.assert_array_equal(load(written / "model.safetensors")[name], values)
    assert "Verified 1 layer" in garfish("verify", written)


def test_unknown_experts_may_hold_a_layer_that_is_quantized(garfish, dense, written):
    mixture = Mixture.of(make.dense).with_config(model_type="unknown")
    mixture = replace(mixture, module="model.layers.0.block_sparse_moe")
    stacks = mixture.stacked({"weight": ".weight"}, names=("input_linear", "output_linear"))
    shared = {f"{mixture.module}.shared.up_proj.weight": np.ones((32, 128), np.float16)}
    garfish("quantize", mixture.write(dense, stacks | shared), "-o", written)
    assert quantized_layers(written) == {f"{mixture.module}.shared.up_proj"}
    assert "Verified 1 layer" in garfish("verify", written)


def test_a_stack_that_could_not_be_read_again_is_refused(garfish, tmp_path, dense, written):
    mixture = write_family(tmp_path / "one", "qwen2_moe")
    odd = {"model.layers.1.mlp.experts.gate_up_proj.other": np.ones((3, 5), np.float16)}
    mixture.write(dense, mixture.per_expert() | odd)
    assert "gate and up cannot have half each" in garfish.error("quantize", dense, "-o", written)
    assert not written.exists()


def test_more_matrices_than_a_file_holds_are_refused(garfish, dense, written):
    mixture = Mixture.of(make.dense, count=512, hidden=2, width=1)
    stacks = mixture.stacked({"weight": ""})
    blocks = {
        name.replace(".0.", f".{block}."): each for name, each in stacks.items() for block in range(163)
    }
    error = garfish.error("quantize", mixture.write(dense, blocks), "-o", written)
    assert "163 layers of 512 experts have 250368 matrices" in error
    assert not written.exists()


def test_skipped_stacks_are_copied_as_they_are(garfish, dense, written):
    mixture = write_family(dense, "qwen3_vl_moe")
    garfish("quantize", dense, "-o", written, "--skip", "experts")
    name = f"{mixture.module}.gate_up_proj"
    np.testing.assert_array_equal(
        load(written / "model.safetensors")[name], load(dense / "model.safetensors")[name]
    )
    assert "Verified 6 layers" in garfish("verify", written)


def test_the_down_projections_alone_may_stay_dense(garfish, dense, written, run_experts):
    mixture = write_family(dense, "qwen3_vl_moe")
    result = garfish.attempt("quantize", dense, "-o", written, "--skip", "down_proj")
    assert result.stderr.count("vLLM will refuse this checkpoint") == 1
    tensors = load(written / "model.safetensors")
    for index, expert in enumerate(mixture.experts):
        for name, matrix in zip(USUAL_NAMES[:2], expert, strict=False):
            matrix.weights = decode(tensors, f"{mixture.module}.{index}.{name}", 4)
    assert_outputs(
        run_experts(written, mixture.module, *mixture.inputs()), mixture.outputs(*mixture.inputs())
    )


@pytest.mark.parametrize("pattern", ["experts.1", "w3"])
def test_experts_that_would_differ_are_refused(garfish, dense, written, pattern):
    write_family(dense, "mixtral")
    assert "skip both or neither" in garfish.error("quantize", dense, "-o", written, "--skip", pattern)
    assert not written.exists()


def test_a_draft_models_experts_stay_dense(garfish, tmp_path, dense, written):
    mixture = write_family(tmp_path / "one", "qwen2_moe")
    mixture.write(
        dense, mixture.per_expert() | replace(mixture, module="mtp.layers.0.mlp.experts").per_expert()
    )
    garfish("quantize", dense, "-o", written)
    assert {layer.split(".")[0] for layer in quantized_layers(written)} == {"model"}
    assert "Verified 2 layers" in garfish("verify", written)
