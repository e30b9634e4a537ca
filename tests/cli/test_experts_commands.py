"""What the commands do with a mixture of experts."""

import json
from dataclasses import replace

import expert_files as make
import numpy as np
import pytest
from expert_files import MODULE, Mixture, assert_outputs
from model_files import load
from outside_data import outside_data
from safetensors.numpy import save_file

MIXTURE = Mixture.of(make.gptq).with_config(
    quantization_config={"quant_method": "gptq", "format": "gptq_v2", "bits": 4, "group_size": 32}
)


@pytest.fixture
def folder(tmp_path):
    others = ("mlp.gate", "mlp.shared_experts.up_proj")
    dense = {f"model.layers.0.{name}.weight": np.ones((3, 64), np.float16) for name in others}
    later = replace(MIXTURE, module="model.layers.10.mlp.experts").per_expert()
    sooner = replace(MIXTURE, module="model.layers.2.mlp.experts").per_expert()
    return MIXTURE.write(tmp_path / "model", MIXTURE.per_expert() | later | sooner | dense)


def test_inspect(garfish, folder):
    assert "0 quantized layers, 2 dense layers and 3 layers of experts" in garfish("inspect", folder)
    layers = json.loads(garfish("inspect", folder, "--json"))["layers"][2:]
    assert [layer["name"] for layer in layers] == [
        f"model.layers.{index}.mlp.experts" for index in (0, 2, 10)
    ]
    expected = {"n": 192, "k": 64, "experts": 3, "top_k": 2, "gated": True, "weights_on_input": False}
    assert expected.items() <= layers[0].items()
    assert {"scheme": "w4a16", "n": 64, "k": 96, "group_size": 32}.items() <= layers[0]["down"].items()
    stored = sum(part.nbytes for part in MIXTURE.per_expert().values())
    assert layers[0]["bits_per_weight"] == pytest.approx(8 * stored / (3 * 3 * 96 * 64))


def test_run_takes_any_rank_and_skips_other_ids(on_each_device, folder, tmp_path, output):
    x, ids, weights = MIXTURE.inputs()
    ids = ids.astype(np.int64)
    ids[0], ids[1, 0], ids[2] = (-1, 3), 2**40, (1, 1)
    tensors = {"x": x, "expert_ids": ids, "expert_weights": weights}
    save_file(
        {f"{MODULE}.{name}": values.reshape(2, 3, -1) for name, values in tensors.items()}, tmp_path / "x"
    )
    on_each_device("run", folder, "--input", tmp_path / "x", "-o", output)
    y = load(output)[f"{MODULE}.y"]
    assert_outputs(y, MIXTURE.outputs(x, ids, weights).reshape(2, 3, -1))
    assert not y[0, 0].any()


def test_run_with_no_tokens(folder, run_experts):
    assert run_experts(folder, MODULE, *(values[:0] for values in MIXTURE.inputs())).shape == (0, 64)


def test_dense_experts_of_another_type_than_x_run_in_f32(tmp_path, run_experts):
    mixture = Mixture.of(make.dense, bias=True)
    tensors = {name: values.astype(np.float32) for name, values in mixture.per_expert().items()}
    y = run_experts(mixture.write(tmp_path / "model", tensors), MODULE, *mixture.inputs())
    assert_outputs(y, mixture.outputs(*mixture.inputs()))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"expert_ids": None}, f"lacks the tensor '{MODULE}.expert_ids'"),
        ({"expert_ids": np.zeros((6, 2), np.float32)}, "is F32 but must be I32 or I64"),
        (
            {"expert_ids": np.zeros((6, 3), np.int32)},
            "has the shape [6, 3], but x and the model's top 2 need [6, 2]",
        ),
        ({"expert_weights": np.zeros((5, 2), np.float32)}, "expert_weights' has the shape [5, 2]"),
        ({"x": np.zeros((6, 96), np.float32)}, "its layer has 64 inputs"),
    ],
)
def test_refused_inputs(garfish, folder, tmp_path, output, changes, cause):
    tensors = dict(zip(("x", "expert_ids", "expert_weights"), MIXTURE.inputs(), strict=True)) | changes
    save_file(
        {f"{MODULE}.{name}": part for name, part in tensors.items() if part is not None}, tmp_path / "x"
    )
    assert cause in garfish.error("run", folder, "--input", tmp_path / "x", "-o", output)


def test_run_gives_an_outside_checkpoints_outputs(on_each_device, output):
    folder = outside_data("experts/gptoss-mxfp4")
    on_each_device("run", folder, "--input", folder / "expected.safetensors", "-o", output, "--dtype", "f16")
    assert_outputs(load(output)[f"{MODULE}.y"], load(folder / "expected.safetensors")[f"{MODULE}.y"])


def test_verify(on_each_device, folder):
    report = on_each_device("verify", folder, "--tp", "2", "--all-tactics", "--m", "1,5")
    assert f"ok    {MODULE} (3 experts, top 2, H 64, I 96, w4a16 g32, f16)" in report
    assert "for experts along E and along I" in report
    assert "Verified 5 layers" in report


def test_tune_and_then_bench(on_each_device, folder):
    assert "3 experts, top 2, H 64, I 96, w4a16 g32, f16 activations" in on_each_device(
        "tune", folder, "--m", "2"
    )
    arguments = ("bench", "--model", folder, "--m", "2", "--only", "plain", "--skewed-routing")
    (row,) = json.loads(on_each_device(*arguments, "--json"))["rows"]
    expected = {"m": 2, "experts": 3, "top_k": 2, "hidden_size": 64, "intermediate_size": 96, "tuned": True}
    assert expected.items() <= row.items()
    assert row["us"] > 0


def test_options_of_bench_that_do_not_fit_the_model(garfish):
    assert "needs a --model with experts" in garfish.error("bench", "--skewed-routing")
    assert "this model has experts" in garfish.error("bench", "--model", "mixtral-8x7b", "--ranks", "2")
    assert "mxfp4a16 weights have no --group-size" in garfish.error(
        "bench", "--model", "gpt-oss-120b", "--group-size", "64"
    )
