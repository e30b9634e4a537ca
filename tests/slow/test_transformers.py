"""Stock transformers loads what `garfish quantize` writes, and finds in it what `garfish dequantize` does."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")
load_file = pytest.importorskip("safetensors.torch").load_file
save_file = pytest.importorskip("safetensors.torch").save_file

METHODS = ["absmax", "minmax", "search", "search --zero-kind symmetric"]

# 128 does not divide the hidden size, so each checkpoint has two group sizes.
DECODER = {
    "hidden_size": 192,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 48,
}
# T5 uses each dense weight while it loads, so it loads only from a checkpoint with one scheme.
T5 = {"d_model": 256, "d_ff": 384, "num_layers": 2, "num_heads": 4, "d_kv": 32}
ARCHITECTURES = {
    **dict.fromkeys(
        ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi", "phi3"],
        (transformers.AutoModelForCausalLM, DECODER),
    ),
    **dict.fromkeys(["bert", "roberta", "xlm-roberta"], (transformers.AutoModelForMaskedLM, DECODER)),
    **dict.fromkeys(["t5", "mt5"], (transformers.AutoModelForSeq2SeqLM, T5)),
}


def save_random_model(folder, model_type, model_class=None, dtype=torch.float32, **settings):
    usual_class, sizes = ARCHITECTURES[model_type]
    tokens = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes | tokens | settings)
    torch.manual_seed(1)
    model = (model_class or usual_class).from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            torch.nn.init.normal_(parameter, std=0.1)
        if name.endswith("layers.0.mlp.up_proj.weight"):
            parameter.data[:128] = 0  # Such groups and blocks get a scale of 0.
    model.to(dtype).save_pretrained(folder, max_shard_size="500KB")
    return folder


def outputs_of(model):
    tokens = torch.arange(3, 27).view(2, 12)
    extra = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(tokens, **extra)[0]


def check_round_trip(garfish, model_folder, work, model_class, *options, dtype="f32"):
    def load(folder, **settings):
        torch.manual_seed(1)  # For a head that the files lack.
        torch_dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[dtype]
        return model_class.from_pretrained(folder, dtype=torch_dtype, output_loading_info=True, **settings)

    garfish("quantize", model_folder, "-o", work / "checkpoint", *options)
    garfish("verify", work / "checkpoint", "--m", 2)
    garfish("dequantize", work / "checkpoint", "-o", work / "dense", "--dtype", dtype)
    rebuilt, dense_loading = load(model_folder)
    quantized, loading = load(work / "checkpoint")
    assert loading == dense_loading

    original = outputs_of(rebuilt)
    prefix = f"{rebuilt.base_model_prefix}."
    parameters = {name.removeprefix(prefix): values for name, values in rebuilt.state_dict().items()}
    for name, values in load_file(work / "dense").items():
        if name not in loading["unexpected_keys"]:
            parameters[name.removeprefix(prefix)].copy_(values)
    (work / "dense").unlink()
    assert not torch.equal(outputs_of(rebuilt), original)
    assert torch.equal(outputs_of(quantized), outputs_of(rebuilt))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architectures(garfish, tmp_path, model_type, tied):
    model = save_random_model(tmp_path / "model", model_type, tie_word_embeddings=tied)
    check_round_trip(garfish, model, tmp_path, ARCHITECTURES[model_type][0])


@pytest.mark.parametrize("scheme", ["w4a16", "w8a16"])
@pytest.mark.parametrize("group", ["16", "256", "row"])
@pytest.mark.parametrize("method", ["absmax", "minmax"])
def test_groups_in_bf16_with_a_skipped_block(garfish, tmp_path, scheme, group, method):
    model = save_random_model(tmp_path / "model", "qwen2", dtype=torch.bfloat16)
    options = ["--scheme", scheme, "--group-size", group, "--method", method, "--skip", "layers.0.mlp"]
    check_round_trip(garfish, model, tmp_path, transformers.AutoModelForCausalLM, *options, dtype="bf16")


@pytest.mark.parametrize(
    "scheme",
    [
        "fp8a16",
        "fp8a16 --scale-per tensor",
        "fp8a16 --scale-per block",
        "fp8a16 --group-size 128",
        "nvfp4a16",
        "nvfp4a16 --method absmax",
        "mxfp4a16",
    ],
)
def test_floating_point_weights(garfish, tmp_path, scheme):
    model = save_random_model(
        tmp_path / "model", "qwen2", dtype=torch.bfloat16, intermediate_size=416, hidden_size=384
    )
    options = ["--scheme", *scheme.split()]
    check_round_trip(garfish, model, tmp_path, transformers.AutoModelForCausalLM, *options, dtype="bf16")


@pytest.mark.parametrize(
    "scheme", ["w4a8", "w4a8 --zero-kind point", "fp8", "fp8 --scale-per tensor", "fp8 --scale-per block"]
)
def test_activations_are_rounded_alike(garfish, tmp_path, scheme):
    model = save_random_model(tmp_path / "model", "llama", hidden_size=384)
    garfish("quantize", model, "-o", tmp_path / "checkpoint", "--scheme", *scheme.split())
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint", dtype=torch.float32)
    assert outputs_of(loaded).isfinite().all()

    name = "model.layers.1.mlp.up_proj"
    x = torch.randn(1, 24, 384).half()
    save_file({f"{name}.x": x}, tmp_path / "x")
    garfish("run", tmp_path / "checkpoint", "--input", tmp_path / "x", "-o", tmp_path / "y")
    with torch.no_grad():
        theirs = loaded.get_submodule(name)(x.float())
    # f16 accounts for less than this, and leaving activations unrounded would make it 2.6%.
    assert (load_file(tmp_path / "y")[f"{name}.y"] - theirs).norm() < 2**-9 * theirs.norm()


@pytest.mark.parametrize(
    ("model_type", "saved_by", "loaded_by"),
    [
        ("llama", transformers.AutoModelForCausalLM, transformers.AutoModel),
        ("bert", transformers.AutoModelForMaskedLM, transformers.AutoModel),
        ("bert", transformers.AutoModel, transformers.AutoModelForSequenceClassification),
    ],
)
def test_loading_with_another_head(garfish, tmp_path, model_type, saved_by, loaded_by):
    check_round_trip(
        garfish, save_random_model(tmp_path / "model", model_type, saved_by), tmp_path, loaded_by
    )


@pytest.mark.parametrize("scheme", ["w4a16", "w8a16"])
@pytest.mark.parametrize("method", METHODS)
def test_real_model(garfish, real_model, tmp_path, scheme, method):
    options = ["--scheme", scheme, "--method", *method.split()]
    check_round_trip(garfish, real_model, tmp_path, transformers.AutoModelForCausalLM, *options)
    tokenizers = [
        transformers.AutoTokenizer.from_pretrained(path) for path in (real_model, tmp_path / "checkpoint")
    ]
    assert tokenizers[0]("A garfish.") == tokenizers[1]("A garfish.")


@pytest.mark.parametrize("scheme", ["fp8a16", "nvfp4a16", "mxfp4a16"])
def test_real_model_in_floats(garfish, real_model, tmp_path, scheme):
    model_class = transformers.AutoModelForCausalLM
    check_round_trip(garfish, real_model, tmp_path, model_class, "--scheme", scheme, dtype="bf16")


def multimodal_config(model_type):
    text = DECODER | {"vocab_size": 100}
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    if model_type == "qwen2_5_vl":
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 8, 8]}
        vision = {
            "hidden_size": 32,
            "intermediate_size": 64,
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": 192,
        }
    return transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *[(model_type, "") for model_type in ("gemma3", "mistral3", "qwen2_5_vl")],
        *[(model_type, "--include *_proj") for model_type in ("mistral3", "qwen2_5_vl")],
        ("gemma3", "--include *_proj --group-size 32"),  # SigLIP needs one scheme, as T5 does.
    ],
)
def test_models_whose_layers_get_other_parents(garfish, tmp_path, model_type, options):
    model_class = transformers.AutoModelForImageTextToText
    dense = model_class.from_config(multimodal_config(model_type)).float().eval()
    dense.save_pretrained(tmp_path / "model")
    garfish(
        "quantize", tmp_path / "model", "-o", tmp_path / "checkpoint", "--scheme", "w8a16", *options.split()
    )
    model, loading = model_class.from_pretrained(tmp_path / "checkpoint", output_loading_info=True)
    assert not any(loading.values())
    assert (outputs_of(model) - outputs_of(dense)).norm() < 0.03 * outputs_of(dense).norm()
