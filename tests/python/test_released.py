"""What users stored with version 0.1, in tests/released/0.1/, opens whole. Those files never change."""

import hashlib
import pickle

import pytest
from headers import CHECKOUT
from safetensors.numpy import load_file

import garfish

SAMPLES = CHECKOUT / "tests" / "released" / "0.1"


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("w4a16", "f9a2bab86a90461e"),
        ("w4a8", "f9a2bab86a90461e"),
        ("fp8", "e7a3065df5fe7349"),
        ("nvfp4a16", "941cac249eba0007"),
        ("mxfp4a16", "aac16f0d6c7086a1"),
    ],
)
def test_checkpoints(command, name, digest, tmp_path):
    """The digests are of the weights that version 0.1 found in them."""
    command("dequantize", SAMPLES / name, "-o", tmp_path / "dense")
    weights = load_file(tmp_path / "dense")
    assert (
        hashlib.sha256(b"".join(weights[key].tobytes() for key in sorted(weights))).hexdigest()[:16] == digest
    )
    checkpoint = garfish.Checkpoint(SAMPLES / name)
    assert {checkpoint.weights(layer).scheme.name for layer in checkpoint.layers} == {name}


def test_a_pickled_scheme():
    pickled = (
        b"\x80\x02cgarfish._core\nScheme\nq\x00)\x81q\x01(X\x03\x00\x00\x00fp8q\x02K\x80X\t\x00\x00\x00"
        b"symmetricq\x03X\r\x00\x00\x00fp8_per_groupq\x04K\x80tq\x05b."
    )
    described = "Scheme('fp8', group_size=128, input_rounding='fp8_per_group', group_outputs=128)"
    assert repr(pickle.loads(pickled)) == described


@pytest.mark.parametrize("form", ["state_dict", "pickled"])
def test_layers(form):
    torch = pytest.importorskip("torch")
    state = torch.load(SAMPLES / "state_dict.pt", weights_only=True)
    if form == "pickled":
        model = torch.load(SAMPLES / "pickled.pt", weights_only=False)
    else:
        model = pytest.importorskip("released_models").layers()
        model.load_state_dict(state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    outputs = pytest.importorskip("safetensors.torch").load_file(SAMPLES / "outputs.safetensors")
    x = outputs.pop("x")
    for name, y in outputs.items():
        layer = model.get_submodule(f"mlp.{name}" if name.endswith("_proj") else name)
        torch.testing.assert_close(layer(x), y)


def test_a_pickled_fused_layer_is_known_as_shared():
    """Otherwise its model would count its weights twice, and `save_pretrained` would refuse that model."""
    model = pytest.importorskip("torch").load(SAMPLES / "pickled.pt", weights_only=False)
    assert model.mlp.fused_proj.is_shared


def test_the_state_dict_of_a_llama():
    """Its gate and up projections are now packed in alternation, which those of 0.1 were not."""
    torch = pytest.importorskip("torch")
    model = pytest.importorskip("released_models").llama()
    sample = torch.load(SAMPLES / "llama.pt", weights_only=True)
    model.load_state_dict(sample["state_dict"])
    torch.testing.assert_close(model.state_dict(), sample["state_dict"], rtol=0, atol=0)
    with torch.no_grad():
        logits = model(sample["tokens"]).logits.float()
    # Both results are rounded to bf16 a few times, in different places.
    assert (logits - sample["logits"]).norm() <= 4 * 2**-8 * sample["logits"].norm()
