"""A checkpoint with a draft block that Garfish cannot read, and with tensors that are no floats."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from small_models import edit_config, edit_tensors, logits_of, quantized_folder, random_model  # noqa: E402

import garfish.torch  # noqa: E402


@pytest.fixture
def folder(command, tmp_path):
    return quantized_folder(command, random_model(), tmp_path, "--method", "minmax")


def test_an_unreadable_draft_block_is_skipped(folder):
    model = garfish.torch.from_pretrained(folder, device="cpu")
    name = f"model.layers.{model.config.num_hidden_layers}.mlp.up_proj"
    draft = {f"{name}.weight": torch.ones(4, 4).to(torch.float8_e5m2), f"{name}.weight_scale": torch.ones(1)}
    edit_tensors(folder, lambda tensors: tensors.update(draft))
    edit_config(folder, num_nextn_predict_layers=1)

    checkpoint = garfish.Checkpoint(folder)
    assert checkpoint.skipped_layers == [name]
    assert name not in checkpoint.layers
    with pytest.raises(ValueError, match=name):
        checkpoint.weights(name)
    assert torch.equal(logits_of(garfish.torch.from_pretrained(folder, device="cpu")), logits_of(model))


def test_tensors_of_bytes_are_read_as_integers(folder):
    stored = {"mask": torch.tensor([True, False]), "table": torch.tensor([[-3, 4]], dtype=torch.int8)}
    edit_tensors(folder, lambda tensors: tensors.update(stored))
    checkpoint = garfish.Checkpoint(folder)
    for name, values in stored.items():
        assert torch.from_dlpack(checkpoint.integer_tensor(name)).tolist() == values.int().tolist()
