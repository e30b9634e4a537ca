"""Code that uses a layer's `weight` or `bias` instead of calling it."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from small_models import garfish_layers, logits_of, random_model  # noqa: E402

import garfish.torch  # noqa: E402


def dense_twin(model, quantized, names):
    """`model`, with the values that `quantized` multiplies by."""
    for name in names:
        values = torch.from_dlpack(quantized.get_submodule(name).weights().dequantize("bf16"))
        model.get_submodule(name).weight.data = values.to(model.get_submodule(name).weight.device)
    return model


def assert_near(y, expected):
    assert (y.float() - expected.float()).norm() < 0.02 * expected.float().norm()


@pytest.fixture
def layer(device):
    torch.manual_seed(0)
    return garfish.torch.Linear.from_linear(torch.nn.Linear(128, 64).to(device, torch.bfloat16))


def test_reading_changes_nothing(layer, device):
    values = torch.from_dlpack(layer.weights().dequantize("bf16"))
    assert torch.equal(layer.weight, values)
    assert torch.equal(layer.weight.T[3:].float(), values.T[3:].float())
    assert torch.equal(layer.bias, torch.from_dlpack(layer.weights().bias).to(torch.bfloat16))
    layer.weight.clone().zero_()
    layer.weight.div_(1)
    assert type(layer) is garfish.torch.Linear
    assert not list(layer.parameters())


def test_asking_for_the_form_unpacks_nothing(layer, device, monkeypatch):
    monkeypatch.delattr(garfish.torch.Linear, "weights")
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.device) == ((64, 128), torch.bfloat16, torch.device(device))
    assert layer.bias.size() == (64,)


def add_to_data(layer):
    layer.weight.data += 0.5


def assign_data(layer):
    layer.weight.data = layer.weight.data * 2


def assign_rows(layer):
    layer.weight[:8] = 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        add_to_data,
        assign_data,
        assign_rows,
        lambda layer: layer.weight.detach().T[5:].chunk(2)[1].zero_(),
        lambda layer: torch.neg(layer.weight.clone(), out=layer.weight),
        lambda layer: torch.nn.init.ones_(layer.bias),
    ],
)
def test_writing_makes_the_layer_dense(layer, device, write, mode):
    dense = torch.nn.Linear(128, 64).to(device, torch.bfloat16)
    dense.load_state_dict({"weight": layer.weight, "bias": layer.bias})
    with mode():
        write(dense)
        write(layer)
    for each in (layer, pickle.loads(pickle.dumps(layer))):
        assert type(each) is torch.nn.Linear
        torch.testing.assert_close(dict(each.state_dict()), dict(dense.state_dict()), rtol=0, atol=0)


def test_one_of_several_fused_projections_is_written(device):
    model = random_model("qwen2").to(device)
    dense = dense_twin(copy.deepcopy(model), model, garfish.torch.quantize_(model))
    with torch.no_grad():
        for block in (model.model.layers[0], dense.model.layers[0]):
            block.self_attn.v_proj.weight.mul_(-4)
            block.mlp.up_proj.weight.mul_(-4)
    assert_near(logits_of(model), logits_of(dense))
    assert model.num_parameters() == dense.num_parameters()
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        model.model.layers[1].mlp.fused_proj.weight.zero_()


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mamba", {"time_step_rank": 32}),  # It multiplies by a weight itself.
        ("rwkv", {"rescale_every": 1, "attention_hidden_size": 128}),  # It divides weights in place.
    ],
)
def test_models_whose_code_uses_weights(model_type, settings):
    model = random_model(model_type, **settings)
    dense = dense_twin(copy.deepcopy(model), model, garfish.torch.quantize_(model))
    assert_near(logits_of(model), logits_of(dense))
    assert garfish_layers(model)


def test_the_encoder_of_pytorch(device):
    """Its fast path would hand the weights to one kernel."""
    model = torch.nn.TransformerEncoderLayer(128, 4, 256, batch_first=True).to(device, torch.bfloat16).eval()
    dense = dense_twin(copy.deepcopy(model), model, garfish.torch.quantize_(model))
    x = torch.randn(2, 5, 128).to(device, torch.bfloat16)
    with torch.no_grad():
        assert_near(model(x), dense(x))


def test_compiled_code(layer, device):
    def asks_for_the_type(x):
        return layer(x.to(layer.weight.dtype))

    def multiplies(x):
        return x.bfloat16() @ layer.weight.T + layer.bias

    x = torch.randn(4, 128, device=device)
    with torch.no_grad():
        assert torch.equal(
            torch.compile(asks_for_the_type, backend="aot_eager", fullgraph=True)(x), layer(x.bfloat16())
        )
        assert torch.equal(torch.compile(multiplies, backend="aot_eager")(x), multiplies(x))


def test_t5_asks_for_a_type_without_breaking_the_graph():
    model = random_model("t5")
    garfish.torch.quantize_(model)
    mlp, x = model.encoder.block[0].layer[1], torch.randn(3, 128).bfloat16()
    with torch.no_grad():
        assert torch.equal(torch.compile(mlp, backend="eager", fullgraph=True)(x), mlp(x))


def test_a_model_that_is_built_around_the_layers_leaves_them_alone():
    model = random_model()
    count = len(garfish.torch.quantize_(model, fuse=False))
    model.init_weights()
    assert len(garfish_layers(model)) == count
