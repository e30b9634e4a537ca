"""Files as people have them."""

import json
import shutil

import pytest
from model_files import UP, edit_json, shard


@pytest.fixture
def report(garfish):
    return lambda path, **options: garfish.attempt("inspect", path, "--json", **options).stdout


@pytest.mark.parametrize("name", ["", "model.safetensors", "config.json"])
def test_paths(report, checkpoint, name):
    expected = report(checkpoint)
    assert UP in expected
    folder = checkpoint.rename(checkpoint.with_name("mon modèle 模型.safetensors"))
    assert report(f"{folder}/{name}") == expected
    assert report(name or ".", cwd=folder) == expected


def test_any_shard_names_the_whole_model_and_a_second_copy_is_left_alone(report, checkpoint):
    expected = report(checkpoint)
    shutil.copy(checkpoint / "model.safetensors", checkpoint / "consolidated.safetensors")
    shard(checkpoint)
    for name in ("", "part-1.safetensors", "model.safetensors.index.json", "consolidated.safetensors"):
        assert report(checkpoint / name) == expected


def test_a_shard_may_have_the_name_of_a_whole_model(report, checkpoint):
    expected = report(checkpoint)
    (shard(checkpoint) / "part-0.safetensors").rename(checkpoint / "model.safetensors")
    index = checkpoint / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("part-0", "model"))
    assert report(checkpoint) == expected


def test_an_index_that_is_named_wins_over_other_weights(report, checkpoint, model):
    expected = report(checkpoint)
    index = (shard(checkpoint) / "model.safetensors.index.json").rename(
        checkpoint / "mine.safetensors.index.json"
    )
    shutil.copy(model / "model.safetensors", checkpoint)
    assert report(index) == expected


def test_numbers_that_only_python_writes_survive_quantizing(garfish, model, output):
    edit_json(model / "config.json", lambda config: config.update(limit=[0, float("inf")], note='"NaN'))
    garfish("quantize", model, "-o", output)
    config = json.loads((output / "config.json").read_text())
    assert (config["limit"], config["note"]) == ([0, {"__float__": "Infinity"}], '"NaN')


def test_the_links_of_the_hubs_cache(report, checkpoint, tmp_path):
    expected = report(checkpoint)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(shard(checkpoint).iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../blobs/{number}")
    assert report(checkpoint) == report(checkpoint / "part-0.safetensors") == expected


def test_settings_under_text_config_and_in_any_order(report, checkpoint):
    expected = report(checkpoint)
    config = json.loads(
        (checkpoint / "config.json").read_text(), object_pairs_hook=lambda pairs: dict(pairs[::-1])
    )
    (checkpoint / "config.json").write_text(json.dumps({"quantization_config": None, "text_config": config}))
    assert report(checkpoint) == expected


def test_a_lost_config(garfish, checkpoint):
    edit_json(checkpoint / "config.json", lambda config: config.pop("quantization_config"))
    assert "config.json' has no quantization config, but the layer" in garfish.error("verify", checkpoint)
    (checkpoint / "config.json").unlink()
    assert "config.json' is missing, but the layer" in garfish.error("verify", checkpoint)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model-q4_k_m.gguf"])
def test_weights_in_other_formats(garfish, tmp_path, name):
    (tmp_path / name).write_bytes(b"GGUF")
    for path in (tmp_path, tmp_path / name):
        assert f"{name}' is not in the safetensors format" in garfish.error("inspect", path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"", "is truncated"),
        ((10**8 + 1).to_bytes(8, "little") + b"{}", "has a header of 100000001 bytes, past the limit"),
        ((999).to_bytes(8, "little") + b'{"a":' + b"[" * 994, "nests JSON more than 64 deep"),
    ],
    ids=["pointer", "empty", "long", "deep"],
)
def test_a_damaged_shard_is_named(garfish, checkpoint, content, cause):
    (shard(checkpoint) / "part-2.safetensors").write_bytes(content)
    assert f"part-2.safetensors' {cause}" in garfish.error("inspect", checkpoint)
