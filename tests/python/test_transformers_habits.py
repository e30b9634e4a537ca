"""transformers' own ways to load a model: its arguments, its `Auto` classes and `pipeline`."""

import shutil

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from small_models import (  # noqa: E402
    edit_config,
    garfish_layers,
    largest_tensor,
    logits_of,
    quantized_folder,
    random_model,
)
from test_expert_models import FAMILIES, experts_in, mixture_model  # noqa: E402
from transformers import AutoModel, AutoModelForCausalLM  # noqa: E402

import garfish.torch  # noqa: E402
from garfish.torch import GarfishConfig  # noqa: E402


@pytest.fixture(scope="module")
def folder(command, tmp_path_factory):
    return quantized_folder(command, random_model(), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def expected(folder):
    return logits_of(garfish.torch.from_pretrained(folder, device="cpu"))


@pytest.fixture
def patched(monkeypatch):
    monkeypatch.setattr(GarfishConfig, "default", None)  # It is restored afterwards.
    garfish.torch.patch_transformers()


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("model_class", [AutoModelForCausalLM, transformers.LlamaForCausalLM])
def test_plain_from_pretrained(folder, device, model_class):
    model = model_class.from_pretrained(folder, dtype="auto", device_map=device)
    assert len(garfish_layers(model)) == 8
    assert (model.device, model.name_or_path) == (torch.device(device), str(folder))
    assert torch.equal(logits_of(model), logits_of(garfish.torch.from_pretrained(folder, device=device)))
    moved = model_class.from_pretrained(folder)
    assert moved.device.type == "cpu"
    assert torch.equal(logits_of(moved.to(device)), logits_of(model))


@pytest.mark.usefixtures("patched")
def test_other_models_load_as_before(folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder.parent / "dense", dtype=torch.float32)
    assert not garfish_layers(model)
    assert model.dtype == torch.float32
    other = shutil.copytree(folder.parent / "dense", tmp_path / "other")
    edit_config(other, quantization_config={"quant_method": "unheard_of"})
    assert not garfish_layers(AutoModelForCausalLM.from_pretrained(other))


@pytest.mark.usefixtures("patched")
def test_a_tool_that_passes_the_checkpoints_own_settings(folder, expected):
    """lm-eval loads a model so."""
    stored = transformers.AutoConfig.from_pretrained(folder).quantization_config
    settings = transformers.quantizers.AutoQuantizationConfig.from_dict(stored)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, gguf_file=None)
    assert len(garfish_layers(model)) == 8
    assert torch.equal(logits_of(model), expected)


@pytest.mark.usefixtures("patched")
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_another_packages_config_is_obeyed(folder):
    pytest.importorskip("compressed_tensors")
    settings = transformers.CompressedTensorsConfig()
    assert not garfish_layers(AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings))


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize(
    ("key", "method"),
    [
        ("compression_config", "compressed-tensors"),
        ("quantization_config", None),
        ("quantization_config", "Compressed-Tensors"),
    ],
)
def test_older_ways_to_name_a_format(folder, expected, tmp_path, key, method):
    """transformers would skip such settings, and leave the layers random."""
    path = shutil.copytree(folder, tmp_path / "model")
    settings = transformers.AutoConfig.from_pretrained(folder).quantization_config | {"quant_method": method}
    edit_config(path, **{"quantization_config": None, key: settings})
    assert torch.equal(logits_of(AutoModelForCausalLM.from_pretrained(path)), expected)


def test_nothing_changes_without_the_call(folder):
    pytest.importorskip("compressed_tensors")
    garfish.torch.from_pretrained(folder, device="cpu")
    assert not garfish_layers(AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.usefixtures("patched")
def test_the_call_takes_garfishs_options(folder):
    garfish.torch.patch_transformers(fuse=False)
    assert len(garfish_layers(AutoModel.from_pretrained(folder))) == 14
    assert len(garfish_layers(AutoModel.from_pretrained(folder, quantization_config=GarfishConfig()))) == 8


@pytest.mark.usefixtures("patched")
def test_pipeline(folder, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(100)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    path = shutil.copytree(folder, tmp_path / "model")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(path)
    generate = transformers.pipeline("text-generation", str(path), device="cpu")
    assert garfish_layers(generate.model)
    options = {"max_new_tokens": 4, "do_sample": False}
    tokens = garfish.torch.from_pretrained(path, device="cpu").generate(torch.tensor([[5, 6]]), **options)
    assert generate("w5 w6", return_tensors=True, **options)[0]["generated_token_ids"] == tokens[0].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "auto", "device_map": "cpu"},
        {"torch_dtype": "bfloat16", "device_map": {"": "cpu"}, "low_cpu_mem_usage": True},
        {"device_map": {"model": torch.device("cpu"), "lm_head": "cpu"}, "max_memory": None},
        {"device": "cpu", "model_class": AutoModelForCausalLM, "use_safetensors": True, "token": False},
    ],
    ids=str,
)
def test_usual_arguments(folder, expected, options):
    assert torch.equal(logits_of(garfish.torch.from_pretrained(folder, **options)), expected)


def test_an_automatic_device_map_is_the_preferred_device(folder):
    model = garfish.torch.from_pretrained(folder, device_map="auto")
    assert model.device == torch.device(garfish.preferred_device())


@pytest.mark.parametrize("model_class", [None, AutoModelForCausalLM])
def test_arguments_change_the_config(folder, model_class):
    model, report = garfish.torch.from_pretrained(
        folder, device="cpu", model_class=model_class, use_cache=False, output_loading_info=True
    )
    assert not model.config.use_cache
    assert not report["missing_keys"]


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("load", [garfish.torch.from_pretrained, AutoModelForCausalLM.from_pretrained])
def test_arguments_of_the_hub(folder, expected, tmp_path, load):
    repository, commit = tmp_path / "models--someone--llama", "1" * 40
    shutil.copytree(folder, repository / "snapshots" / commit / "w4a16")
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    options = {"revision": "v2", "subfolder": "w4a16", "cache_dir": tmp_path, "local_files_only": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # `Auto` classes look for adapters.
        model = load("someone/llama", device_map="cpu", token="unused", **options)
    assert torch.equal(logits_of(model), expected)


@pytest.mark.parametrize("model_class", [None, AutoModelForCausalLM])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, "whole model on one device"),
        ({"device_map": {"model": 0, "lm_head": 1}}, "whole model on one device"),
        ({"device_map": "cpu", "device": "cpu"}, "device or device_map, not both"),
        ({"tp_plan": "auto"}, "tp_plan cannot be honoured"),
        ({"variant": "fp16"}, "variant cannot be honoured"),
        ({"dtype": torch.float32}, "take torch.bfloat16 or torch.float16"),
        ({"load_in_4bit": True}, "unexpected keyword argument 'load_in_4bit'"),
        ({"quantization_config": {"bits": 4}}, "not Garfish's"),
        ({"quantization_config": GarfishConfig("w8a16")}, "already quantized"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused(folder, model_class, options, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        garfish.torch.from_pretrained(folder, model_class=model_class, **options)


def schemes_in(model):
    return {name: each.scheme for name, each in model.named_modules() if hasattr(each, "scheme")}


@pytest.mark.parametrize(
    ("model_type", "config", "flags"),
    [
        ("llama", GarfishConfig("w4a16"), []),
        ("qwen2", GarfishConfig("nvfp4a16", skip="layers.1"), ["--skip", "layers.1"]),
        ("bert", GarfishConfig("w8a16", method="minmax"), ["--method", "minmax"]),
        ("t5", GarfishConfig("fp8"), []),
        ("gpt2", GarfishConfig("w4a8"), []),
    ],
)
def test_quantizing_while_loading_gives_what_the_command_gives(
    command, device, tmp_path, model_type, config, flags
):
    dense = random_model(model_type, hidden_size=256, num_attention_heads=8).float()
    folder = quantized_folder(command, dense, tmp_path, "--scheme", config.scheme, *flags)
    written = garfish.torch.from_pretrained(folder, device=device)
    model = type(dense).from_pretrained(tmp_path / "dense", quantization_config=config, device_map=device)
    assert schemes_in(model) == schemes_in(written) != {}
    assert torch.equal(logits_of(model), logits_of(written))
    assert model.num_parameters() == dense.num_parameters()


@pytest.mark.parametrize("family", FAMILIES)
def test_experts_are_quantized_while_loading(command, tmp_path, family):
    dense = mixture_model(family)
    written = garfish.torch.from_pretrained(quantized_folder(command, dense, tmp_path), device="cpu")
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "dense", quantization_config=GarfishConfig("w4a16")
    )
    assert {each.down_scheme.name for each in experts_in(model).values()} == {"w4a16"}
    assert torch.equal(logits_of(model), logits_of(written))
    assert model.num_parameters() == dense.num_parameters()


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_is_quantized_while_loading(command, tmp_path, tied):
    folder = quantized_folder(
        command, random_model(tie_word_embeddings=tied), tmp_path, "--include", "lm_head"
    )
    config = GarfishConfig("w4a16", include=["lm_head"])
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=config)
    model.tie_weights()
    assert type(model.lm_head) is garfish.torch.Linear
    assert torch.equal(logits_of(model), logits_of(garfish.torch.from_pretrained(folder, device="cpu")))


def test_quantizing_while_loading_holds_no_dense_layer(tmp_path):
    random_model(intermediate_size=2048).save_pretrained(tmp_path)
    config = GarfishConfig("w4a16", fuse=False)
    largest = largest_tensor(
        lambda: AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    )
    assert 2048 * 128 // 2 <= largest < 2048 * 128


def test_quantizing_while_loading_has_no_calibration(folder):
    with pytest.raises(ValueError, match="need calibration"):
        AutoModel.from_pretrained(folder.parent / "dense", quantization_config=GarfishConfig("nvfp4"))


@pytest.mark.parametrize("fuse", [False, True])
def test_num_parameters(fuse):
    dense, model = random_model("qwen2"), random_model("qwen2")
    garfish.torch.quantize_(model, fuse=fuse)
    assert model.num_parameters() == dense.num_parameters()
    assert model.model.num_parameters(exclude_embeddings=True) == dense.num_parameters(
        exclude_embeddings=True
    )
    assert model.num_parameters(only_trainable=True) == sum(each.numel() for each in model.parameters())
