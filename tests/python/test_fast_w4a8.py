"""w4a8-fast is there only for whoever asks, and no checkpoint records it."""

import io
import json

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from small_models import UP, garfish_layers, logits_of, quantized_folder, random_model  # noqa: E402
from test_saving import assert_same_checkpoint  # noqa: E402

import garfish.torch  # noqa: E402


@pytest.fixture(scope="module")
def checkpoint(command, tmp_path_factory):
    return quantized_folder(command, random_model(), tmp_path_factory.mktemp("w4a8"), "--scheme", "w4a8")


def schemes_in(model):
    return {layer.scheme.name for layer in garfish_layers(model)}


@pytest.mark.parametrize(
    ("options", "name"),
    [({}, "w4a8"), ({"fast_w4a8": True}, "w4a8-fast"), ({"fast_w4a8": True, "weight_only": True}, "w4a16")],
)
def test_a_checkpoint_gives_it_only_on_request(checkpoint, options, name):
    assert garfish.Checkpoint(checkpoint, **options).weights(UP).scheme.name == name
    assert schemes_in(garfish.torch.from_pretrained(checkpoint, device="cpu", **options)) == {name}


def test_the_command_takes_the_same_request(command, checkpoint):
    layers = json.loads(command("inspect", checkpoint, "--fast-w4a8", "--json"))["layers"]
    assert {layer["scheme"] for layer in layers if layer["name"] == UP} == {"w4a8-fast"}
    assert "MISS" not in command("verify", checkpoint, "--fast-w4a8", "--m", "3", "--tp", "2")


def test_other_schemes_stay_as_they_are(command, tmp_path):
    folder = quantized_folder(command, random_model(), tmp_path, "--scheme", "fp8")
    assert garfish.Checkpoint(folder, fast_w4a8=True).weights(UP).scheme.name == "fp8"


def test_a_dense_model_gets_the_weights_of_w4a8(checkpoint):
    """The CPU never uses the freedom to round them."""
    config = garfish.torch.GarfishConfig("w4a8-fast")
    loaded = garfish.torch.from_pretrained(
        checkpoint.with_name("dense"), device="cpu", quantization_config=config
    )
    converted = random_model()
    garfish.torch.quantize_(converted, "w4a8-fast")
    assert schemes_in(loaded) == schemes_in(converted) == {"w4a8-fast"}
    assert torch.equal(logits_of(loaded), logits_of(garfish.torch.from_pretrained(checkpoint, device="cpu")))
    with pytest.raises(ValueError, match="choose the scheme 'w4a8-fast'"):
        garfish.torch.GarfishConfig("w4a8", fast_w4a8=True)


def test_pickles_and_state_dicts_keep_it(checkpoint):
    model, file = garfish.torch.from_pretrained(checkpoint, device="cpu", fast_w4a8=True), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    restored = torch.load(file, weights_only=False)
    restored.load_state_dict(model.state_dict())
    assert schemes_in(restored) == {"w4a8-fast"}
    assert torch.equal(logits_of(restored), logits_of(model))
    with pytest.raises(RuntimeError, match=r"the saved scheme is .*w4a8-fast"):
        garfish.torch.from_pretrained(checkpoint, device="cpu").load_state_dict(model.state_dict())


def test_save_pretrained_says_that_it_writes_w4a8(checkpoint, tmp_path):
    model = garfish.torch.from_pretrained(checkpoint, device="cpu", fast_w4a8=True)
    with pytest.warns(UserWarning, match="saved as w4a8"):
        model.save_pretrained(tmp_path / "saved")
    assert_same_checkpoint(tmp_path / "saved", checkpoint)
