"""An index of shards that is damaged, or that disagrees with its files."""

import json

import pytest
from model_files import DOWN, UP, edit_json, edit_tensors, gaussian, load, shard
from safetensors.numpy import load_file, save_file

INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(checkpoint):
    edit_json(checkpoint / "config.json", lambda config: config.update(num_hidden_layers=1))
    return shard(checkpoint)


@pytest.fixture
def dequantized(garfish, output):
    def read(folder):
        garfish("dequantize", folder, "-o", output, "--force")
        return output.read_bytes()

    return read


def list_in_index(folder, name, file="part-0.safetensors"):
    edit_json(folder / INDEX, lambda index: index["weight_map"].update({name: file}))


def unlist(folder, name):
    """Returns the file that the index had for the tensor."""
    file = json.loads((folder / INDEX).read_text())["weight_map"][name]
    edit_json(folder / INDEX, lambda index: index["weight_map"].pop(name))
    return file


def another_shard(file):
    return "part-1.safetensors" if file == "part-0.safetensors" else "part-0.safetensors"


@pytest.mark.parametrize("is_misplaced", [False, True])
@pytest.mark.parametrize("name", [f"{UP}.bias", f"{DOWN}.weight_packed"])
def test_a_tensor_that_the_index_omits_or_misplaces_is_read(sharded, dequantized, name, is_misplaced):
    expected = dequantized(sharded)
    file = unlist(sharded, name)
    if is_misplaced:
        list_in_index(sharded, name, another_shard(file))
    assert dequantized(sharded) == expected


def test_quantizing_keeps_a_tensor_that_the_index_omits(garfish, model, output):
    unlist(shard(model), "model.norm.weight")
    garfish("quantize", model, "-o", output)
    assert "model.norm.weight" in load(output / "model.safetensors")


def test_only_the_index_chooses_between_two_copies(garfish, sharded, dequantized):
    expected, name = dequantized(sharded), f"{UP}.bias"
    file = unlist(sharded, name)
    other = sharded / another_shard(file)
    save_file(load_file(other) | {name: gaussian(37) + 1}, other)
    assert "the index does not say which one counts" in garfish.error("inspect", sharded)
    list_in_index(sharded, name, file)
    assert dequantized(sharded) == expected


@pytest.mark.parametrize(
    "name",
    [
        "mtp.fc.weight",
        "model.layers.1.eh_proj.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
        f"{UP}.input_scale",
        f"{UP}.weight",
        "model.visual.blocks.0.attn.qkv.weight",
        "value_head.weight",
    ],
)
def test_a_listed_tensor_may_be_absent_if_nothing_needs_it(sharded, dequantized, name):
    expected = dequantized(sharded)
    list_in_index(sharded, name)
    assert dequantized(sharded) == expected


@pytest.mark.parametrize(
    "name",
    [
        f"{DOWN}.bias",
        f"{UP}.pre_quant_scale",
        "model.layers.0.mlp.gate_proj.weight",
        "model.final_norm.weight",
    ],
)
def test_any_other_listed_tensor_must_be_there(garfish, sharded, name):
    list_in_index(sharded, name)
    assert f"part-0.safetensors' lacks the tensor '{name}', which '{INDEX}' lists" in garfish.error(
        "inspect", sharded
    )


@pytest.mark.parametrize("is_tied", [False, True])
def test_only_a_tied_head_may_be_absent(garfish, checkpoint, is_tied):
    edit_tensors(checkpoint, lambda tensors: tensors.pop("lm_head.weight"))
    edit_json(checkpoint / "config.json", lambda config: config.update(tie_word_embeddings=is_tied))
    list_in_index(shard(checkpoint), "lm_head.weight")
    assert (garfish.attempt("inspect", checkpoint).returncode == 0) == is_tied


def test_only_the_shard_of_a_draft_block_may_be_missing(garfish, sharded, dequantized):
    expected = dequantized(sharded)
    list_in_index(sharded, "mtp.fc.weight", "mtp.safetensors")
    assert dequantized(sharded) == expected
    list_in_index(sharded, "visual.merger.weight", "visual.safetensors")
    assert "visual.safetensors' is missing; download" in garfish.error("inspect", sharded)


def test_a_damaged_index(garfish, sharded):
    for file in ("../checkpoint/part-0.safetensors", str(sharded / "part-0.safetensors")):
        list_in_index(sharded, "mtp.fc.weight", file)
        assert "not a file of its folder" in garfish.error("inspect", sharded)
    (sharded / INDEX).write_text('{"weight_map": {}}')
    assert "lists no tensors" in garfish.error("inspect", sharded)
