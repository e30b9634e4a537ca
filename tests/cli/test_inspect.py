"""garfish inspect."""

import json
import re

import pytest
from model_files import DOWN, UP, gaussian
from stored_layers import compressed_tensors, ct_integers, dense, group, write_checkpoint

INT4 = {"num_bits": 4, "group_size": 32}


@pytest.fixture
def partly_supported(tmp_path):
    settings = compressed_tensors(
        "pack-quantized",
        group(INT4),
        group(INT4 | {"num_bits": 3}, targets=["narrow"]),
        group(INT4, {"num_bits": 8}, targets=[DOWN]),
    )
    layer = ct_integers(4, True, shape=(16, 128))
    layers = {UP: layer.changed(bias=gaussian(16)), DOWN: layer, "narrow": layer, "lm_head": dense(5, 8)}
    return write_checkpoint(tmp_path / "model", settings, layers)


def test_json(garfish, partly_supported):
    report = json.loads(garfish("inspect", partly_supported, "--json"))
    assert (report["producer"], report["unsupported"]) == ("compressed-tensors", None)
    down, up, narrow, head = report["layers"]
    assert up == {
        "name": UP,
        "scheme": "w4a16",
        "unsupported": None,
        "n": 16,
        "k": 128,
        "bits_per_weight": 4 + 16 / 32 + 128 / (16 * 128),
        "group_size": 32,
        "group_outputs": 1,
        "zero_kind": "symmetric",
        "input_rounding": "none",
        "act_order": False,
        "pre_scale": False,
        "bias": True,
    }
    assert down["scheme"] == "w4a16"
    assert "--weight-only" in down["unsupported"]
    assert narrow["scheme"] is None
    assert "a width of 3 bits" in narrow["unsupported"]
    assert (head["name"], head["scheme"], head["bits_per_weight"]) == ("lm_head", "f16", 16)


def test_table(garfish, partly_supported):
    table = garfish("inspect", partly_supported)
    assert table.startswith("Producer: compressed-tensors\n")
    assert re.search(rf"^{UP} +16 x 128 +w4a16 g32 +4.56 +bias$", table, re.MULTILINE)
    assert re.search(r"^narrow .* unsupported$", table, re.MULTILINE)
    assert "2 quantized layers and 1 dense layer" in table
    assert table.count("Unsupported: ") == 2
    assert garfish("inspect", partly_supported, "--weight-only").count("Unsupported: ") == 1


def test_an_unknown_producer_is_reported(garfish, tmp_path):
    folder = write_checkpoint(tmp_path / "model", {"quant_method": "hqq"}, {UP: dense(8, 8)})
    assert re.search(
        "^Unsupported: .*'hqq', which is not supported", garfish("inspect", folder), re.MULTILINE
    )
    report = json.loads(garfish("inspect", folder, "--json"))
    assert (report["producer"], report["layers"]) == ("hqq", [])


def test_a_dense_model(garfish, model):
    report = json.loads(garfish("inspect", model, "--json"))
    assert report["producer"] is None
    assert [layer["name"] for layer in report["layers"]] == ["lm_head", DOWN, UP]


def test_a_contradiction_is_an_error(garfish, tmp_path):
    settings = compressed_tensors("pack-quantized", group(INT4 | {"group_size": 64}))
    folder = write_checkpoint(tmp_path / "model", settings, {UP: ct_integers(4, True)})
    assert "model.safetensors': tensor" in garfish.error("inspect", folder)


def test_names_from_files_stay_text(garfish, tmp_path):
    name = "fc\x1b[2J\n\x9b\x7f{}é"
    settings = compressed_tensors("pack-quantized", group(INT4))
    folder = write_checkpoint(tmp_path / "model", settings, {name: ct_integers(4, True)})
    for command in ("inspect", "verify"):
        assert all(line.isprintable() for line in garfish(command, folder).split("\n"))
    assert json.loads(garfish("inspect", folder, "--json"))["layers"][0]["name"] == name
