"""`save_pretrained` on models with Garfish layers."""

import json

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file  # noqa: E402
from small_models import SIZES, UP, logits_of, quantized_folder, random_model, weights_in  # noqa: E402
from test_expert_models import FAMILIES, mixture_model  # noqa: E402

import garfish.torch  # noqa: E402


def assert_same_checkpoint(folder, expected):
    assert sorted(file.name for file in folder.iterdir()) == sorted(file.name for file in expected.iterdir())
    configs = [json.loads((each / "config.json").read_text()) for each in (folder, expected)]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]
    tensors = [load_file(each / "model.safetensors") for each in (folder, expected)]
    assert sorted(tensors[0]) == sorted(tensors[1])
    for name, tensor in tensors[1].items():
        assert (tensors[0][name].dtype, tensors[0][name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(each[name].flatten().view(torch.uint8) for each in tensors)), name


def assert_saved_as_loaded(checkpoint, device="cpu"):
    model, saved = garfish.torch.from_pretrained(checkpoint, device=device), checkpoint.with_name("saved")
    model.save_pretrained(saved)
    assert_same_checkpoint(saved, checkpoint)
    assert torch.equal(logits_of(garfish.torch.from_pretrained(saved, device=device)), logits_of(model))


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--scheme w4a8 --skip k_proj",
        "--scheme fp8 --scale-per tensor",
        "--scheme fp8 --scale-per block",
        "--scheme nvfp4a16",
        "--scheme mxfp4a16",
    ],
)
def test_each_scheme_is_saved_as_it_was_loaded(command, tmp_path, device, options):
    model = random_model("qwen2", num_key_value_heads=4)
    assert_saved_as_loaded(quantized_folder(command, model, tmp_path, *options.split()), device)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("bert", ""),
        ("t5", ""),
        ("phi3", ""),
        ("gpt2", ""),
        ("gpt_neox", ""),
        ("llama", "--include lm_head"),
        ("qwen2", "--include lm_head"),
    ],
)
def test_each_kind_of_layer_is_saved_as_it_was_loaded(command, tmp_path, model_type, options):
    model = random_model(model_type)
    assert_saved_as_loaded(quantized_folder(command, model, tmp_path, *options.split()))


def test_layers_that_the_file_joins_are_joined_again(command, tmp_path):
    config = transformers.AutoConfig.for_model("nomic_bert", **SIZES, vocab_size=100)
    checkpoint = quantized_folder(command, transformers.AutoModel.from_config(config).bfloat16(), tmp_path)
    assert any(name.endswith("Wqkv") for name in weights_in(checkpoint))
    assert_saved_as_loaded(checkpoint)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, "") for family in FAMILIES),
        ("gpt_oss", "--scheme mxfp4a16 --skip self_attn"),
        ("mixtral", "--skip experts"),
        ("mixtral", "--skip w2"),
    ],
)
def test_experts_are_saved_as_they_were_loaded(command, tmp_path, family, options):
    mixture_model(family).save_pretrained(tmp_path / "random")
    # Loading widens the tensors that some families keep in float32.
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "random")
    groups = [] if "mxfp4" in options else ["--group-size", "32"]
    assert_saved_as_loaded(quantized_folder(command, model, tmp_path, *groups, *options.split()))


@pytest.mark.parametrize("make", [random_model, mixture_model])
def test_a_model_that_was_quantized_in_place_gets_the_commands_checkpoint(command, tmp_path, make):
    model = make()
    expected = quantized_folder(command, model, tmp_path, "--group-size", "64", "--zero-kind", "point")
    garfish.torch.quantize_(model, garfish.Scheme("w4a16", group_size=64, zero_kind="point"))
    model.save_pretrained(tmp_path / "saved")
    assert_same_checkpoint(tmp_path / "saved", expected)


def test_experts_get_the_commands_default_in_place_too(command, tmp_path):
    model = mixture_model(hidden_size=128, intermediate_size=256)
    expected = quantized_folder(command, model, tmp_path)
    garfish.torch.quantize_(model)
    model.save_pretrained(tmp_path / "saved")
    assert_same_checkpoint(tmp_path / "saved", expected)


def test_joined_layers_get_one_global_scale_and_keep_their_values(tmp_path):
    model = random_model()
    model.get_submodule(UP).weight.data *= 4
    garfish.torch.quantize_(model, "nvfp4a16")
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert tensors[f"{UP}.weight_global_scale"] == tensors[f"{UP.replace('up', 'gate')}.weight_global_scale"]
    for name, weights in weights_in(tmp_path).items():
        own = model.get_submodule(name).weights()
        assert torch.equal(torch.from_dlpack(weights.dequantize()), torch.from_dlpack(own.dequantize()))


def test_a_global_scale_that_would_lose_a_layer_is_refused(tmp_path):
    model = random_model()
    model.get_submodule(UP).weight.data *= 2**-16
    garfish.torch.quantize_(model, "nvfp4a16")
    with pytest.raises(ValueError, match=f"{UP}.*global scale is not that of"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("scheme", ["w8a16", "bf16"])
def test_a_model_in_the_folder_is_replaced_and_other_files_stay(tmp_path, scheme):
    model = random_model()
    model.save_pretrained(tmp_path, max_shard_size="200kB")
    (tmp_path / "tokenizer.json").write_text("{}")
    garfish.torch.quantize_(model, scheme)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path)
    names = sorted(file.name for file in tmp_path.iterdir())
    assert names == ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    assert transformers.GenerationConfig.from_pretrained(tmp_path).max_new_tokens == 7
    stored, own = garfish.Checkpoint(tmp_path).weights(UP), model.get_submodule(UP).weights()
    assert torch.equal(torch.from_dlpack(stored.dequantize()), torch.from_dlpack(own.dequantize()))


def test_files_stay_as_private_as_those_that_they_replace(tmp_path):
    model = random_model()
    model.save_pretrained(tmp_path, max_shard_size="200kB")
    for file in tmp_path.iterdir():
        file.chmod(0o400)
    garfish.torch.quantize_(model)
    model.save_pretrained(tmp_path)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o400}


def test_a_shared_global_scale_changes_only_groups_near_zero(tmp_path):
    model = random_model()
    model.get_submodule(UP).weight.data /= 16
    model.get_submodule(UP).weight.data[0] *= 2**-12
    garfish.torch.quantize_(model, "nvfp4a16")
    model.save_pretrained(tmp_path)
    own, stored = (
        torch.from_dlpack(each.dequantize())
        for each in (model.get_submodule(UP).weights(), weights_in(tmp_path)[UP])
    )
    assert torch.equal(stored[1:], own[1:])
    assert 0 < (stored - own).norm() < 2**-12 * own.norm()


def layer_of(outputs=256, scheme="w4a16", **parts):
    weights = garfish.quantize(torch.randn(outputs, 128).bfloat16(), scheme)
    parts |= {"scales": weights.scales, "zeros": weights.zeros}
    return garfish.torch.Linear(garfish.Weights(scheme, weights.codes, **parts), torch.bfloat16)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: layer_of(pre_scale=torch.full((128,), 2.0)), "pre-scale"),
        (lambda: layer_of(input_order=torch.arange(128).flip(0).int()), "input order"),
        (lambda: layer_of(scheme=garfish.Scheme("w4a16", zero_kind="offset")), "real offsets"),
        (lambda: layer_of(outputs=64), "has no such layer"),
        (lambda: layer_of(bias=torch.ones(256)), "has no such layer"),
        (lambda: torch.nn.Sequential(layer_of()), "has no such layer"),
    ],
)
def test_what_cannot_be_written_is_refused_by_name_and_nothing_is_lost(tmp_path, make, words):
    model = random_model()
    model.save_pretrained(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    model.set_submodule(UP, make())
    with pytest.raises((ValueError, NotImplementedError), match=f"{UP}.*{words}"):
        model.save_pretrained(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_options_are_honoured_or_refused(tmp_path):
    model = random_model()
    garfish.torch.quantize_(model)
    for options in ({"state_dict": {}}, {"variant": "small"}, {"save_original_format": False}):
        with pytest.raises(ValueError, match=f"cannot honour {next(iter(options))}"):
            model.save_pretrained(tmp_path / "saved", **options)
    model.save_pretrained(tmp_path / "saved", False)
    assert list(tmp_path.iterdir()) == []
