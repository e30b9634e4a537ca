"""The writer that calibration and `save_pretrained` fill."""

import json

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file  # noqa: E402
from small_models import TOKENS, UP, random_model  # noqa: E402

import garfish.torch  # noqa: E402
from garfish._core import ModelPlan, ModelWriter, QuantizeModelOptions  # noqa: E402
from garfish.torch._tensors import copy_of, values_of  # noqa: E402

GATE = UP.replace("up_proj", "gate_proj")
NORM = "model.norm.weight"
MIXTURES = {
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 3},
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    random_model(mlp_bias=True).save_pretrained(folder)
    return folder


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


def quantized_layers(plan):
    return [layer for layer in plan.layers if layer.scheme]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def changed(weights, **changes):
    parts = {name: getattr(weights, name) for name in ("scales", "zeros", "channel_scale", "input_scale")}
    return garfish.Weights(**{"scheme": weights.scheme, "codes": weights.codes} | parts | changes)


@pytest.mark.parametrize(
    ("model_type", "scheme", "skip"),
    [("llama", "nvfp4a16", []), ("mixtral", "w4a16", []), ("gpt_oss", "mxfp4a16", ["self_attn"])],
)
def test_layers_in_any_order_give_the_commands_bytes(command, tmp_path, output, model_type, scheme, skip):
    folder = tmp_path / "dense"
    random_model(model_type, **MIXTURES.get(model_type, {})).save_pretrained(folder)
    skips = [f"--skip={pattern}" for pattern in skip]
    command("quantize", folder, "-o", tmp_path / "expected", "--scheme", scheme, *skips)

    writer = ModelWriter(folder, output, QuantizeModelOptions(scheme, skip=skip))
    given = [layer.name for layer in quantized_layers(writer.plan)][::-2]
    for name in given:
        writer.write(name, writer.plan.quantize(name), "given")
    assert not output.exists()
    report = writer.commit()
    assert contents(output) == contents(tmp_path / "expected")
    assert {layer.name for layer in report.layers if layer.note.endswith("given")} == set(given)
    assert all(0.01 < layer.relative_error < 0.2 for layer in quantized_layers(report))


def test_given_weights_biases_and_norms_are_stored(dense, output, device):
    writer = ModelWriter(dense, output, QuantizeModelOptions())
    values, bias, norm = (torch.randn(shape, device=device) for shape in ((256, 128), 256, 128))
    weights = garfish.quantize(values.bfloat16(), garfish.Scheme("w4a16", zero_kind="point"), bias=bias)
    writer.write(UP, weights, relative_error=0.5)
    writer.replace(NORM, norm)
    assert [layer.relative_error for layer in writer.commit().layers if layer.name == UP] == [0.5]

    stored = garfish.Checkpoint(output).weights(UP)
    assert torch.equal(torch.from_dlpack(stored.dequantize()), torch.from_dlpack(weights.dequantize()).cpu())
    tensors = load_file(output / "model.safetensors")
    assert torch.equal(tensors[f"{UP}.bias"], bias.bfloat16().cpu())
    assert torch.equal(tensors[NORM], norm.bfloat16().cpu())
    with pytest.raises(ValueError, match="committed already"):
        writer.replace(NORM, norm)


@pytest.mark.parametrize(
    ("scheme", "part", "stored", "dynamic"),
    [
        (garfish.Scheme("nvfp4"), "input_global_scale", 4, "local"),
        (garfish.Scheme("fp8", input_rounding="fp8_static"), "input_scale", 0.25, False),
    ],
)
def test_static_scales_of_activations(dense, output, scheme, part, stored, dynamic):
    with pytest.raises(NotImplementedError, match="--calibrate"):
        ModelWriter(dense, output, QuantizeModelOptions(scheme)).commit()
    assert not output.exists()

    writer = ModelWriter(dense, output, QuantizeModelOptions(scheme))
    assert [GATE, UP] in writer.plan.shared_scales
    with pytest.raises(ValueError, match="input_scale has not been set"):
        writer.write(UP, writer.plan.quantize(UP))
    for layer in quantized_layers(writer.plan):
        writer.write(layer.name, changed(writer.plan.quantize(layer.name), input_scale=0.25))
    writer.commit()
    assert load_file(output / "model.safetensors")[f"{UP}.{part}"].tolist() == [stored]
    groups = json.loads((output / "config.json").read_text())["quantization_config"]["config_groups"]
    assert groups["group_0"]["input_activations"]["dynamic"] == dynamic
    weights = garfish.Checkpoint(output).weights(UP)
    assert (weights.scheme, weights.input_scale) == (scheme, 0.25)

    pytest.importorskip("compressed_tensors")
    stock = transformers.AutoModelForCausalLM.from_pretrained(output)
    stock(TOKENS)  # The first call unpacks the weights.
    x = torch.randn(16, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = garfish.torch.Linear(weights, torch.bfloat16)(x).float()
    unrounded = torch.nn.functional.linear(x.float(), values_of(weights), copy_of(weights.bias).float())
    assert (stock.get_submodule(UP)(x) - expected).norm() < (unrounded - expected).norm() / 3


def test_what_a_checkpoint_cannot_hold_is_refused(dense, output):
    writer = ModelWriter(dense, output, QuantizeModelOptions("nvfp4a16"))
    writer.write(GATE, writer.plan.quantize(GATE))
    up = writer.plan.quantize(UP)
    for layer, weights, words in [
        ("lm_head", up, "quantizes no layer 'lm_head'"),
        (GATE, up, "written already"),
        (UP, garfish.quantize(torch.ones(256, 128)), "but the plan has nvfp4a16"),
        (UP, up.slice("outputs", 0, 128), "128 x 128 but must be 256 x 128"),
        (UP, changed(up, pre_scale=torch.ones(128)), "pre-scale"),
        (UP, changed(up, channel_scale=torch.arange(1.0, 257)), "channel scale"),
        (UP, changed(up, channel_scale=torch.ones(256)), f"not that of '{GATE}'"),
        (UP, changed(up, scales=torch.from_dlpack(up.scales).T.contiguous().T), "row-major"),
    ]:
        with pytest.raises((ValueError, NotImplementedError), match=words):
            writer.write(layer, weights)
    for tensor, values, words in [
        (f"{UP}.weight", torch.ones(256, 128), "no tensor"),
        (NORM, torch.ones(64), "128"),
        (NORM, torch.full((128,), torch.inf), "not finite"),
    ]:
        with pytest.raises(ValueError, match=words):
            writer.replace(tensor, values)
    del writer
    assert list(output.parent.iterdir()) == []


def test_scales_must_have_the_models_type(dense, output):
    writer = ModelWriter(dense, output, QuantizeModelOptions("w8a16"))
    with pytest.raises(ValueError, match="f16 but must be bf16"):
        writer.write(UP, garfish.quantize(torch.ones(256, 128).half(), "w8a16"))


def test_a_plan_writes_nothing_and_progress_can_stop_the_work(dense, output):
    def stop(layer, done, total):
        raise KeyError(f"{done} of {total}")

    options = QuantizeModelOptions(skip=["self_attn"], progress=stop)
    plan = ModelPlan(dense, options)
    assert (len(quantized_layers(plan)), plan.shared_scales) == (6, [])
    with pytest.raises(KeyError, match="0 of 6"):
        ModelWriter(dense, output, options).commit()
    assert list(output.parent.iterdir()) == []
