"""Whole models of transformers: `quantize_` and `from_pretrained`."""

import copy
import json
import pickle
import shutil

import pytest
from outside_data import outside_models

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file  # noqa: E402
from small_models import (  # noqa: E402
    MODELS,
    TOKENS,
    UP,
    assert_matches_dequantized,
    edit_config,
    edit_tensors,
    garfish_layers,
    largest_tensor,
    logits_of,
    quantized_folder,
    random_model,
    weights_in,
)

import garfish.torch  # noqa: E402


@pytest.fixture
def folder(command, tmp_path):
    return quantized_folder(command, random_model(), tmp_path)


@pytest.mark.parametrize("model_type", MODELS)
def test_from_pretrained(command, device, model_type, tmp_path):
    dense = random_model(model_type)
    folder = quantized_folder(command, dense, tmp_path)
    model = garfish.torch.from_pretrained(folder, device=device)
    assert type(model) is type(dense)
    assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {torch.device(device)}
    assert len(garfish_layers(model)) == MODELS[model_type][2]
    assert not any(module.training for module in model.modules())
    assert_matches_dequantized(model, dense, weights_in(folder))


@pytest.mark.parametrize("scheme", ["w8a16", "w4a8", "fp8", "fp8a16", "nvfp4a16", "mxfp4a16"])
def test_loading_gives_what_quantizing_in_place_gives(command, device, scheme, tmp_path):
    dense = random_model()
    for name, parameter in dense.named_parameters():
        if name.endswith("proj.weight"):
            parameter.data[0, 0] = 0.125  # A checkpoint's q, k and v share NVFP4's global scale.
    folder = quantized_folder(command, dense, tmp_path, "--scheme", scheme)
    loaded = garfish.torch.from_pretrained(folder, device=device)
    loaded_scheme = loaded.model.layers[0].mlp.down_proj.scheme  # The others' rows are one group.
    assert loaded_scheme.name == scheme
    converted = copy.deepcopy(dense).to(device)
    converted.model.rotary_emb = loaded.model.rotary_emb  # `random_model` rounds its frequencies.
    garfish.torch.quantize_(converted, loaded_scheme)
    assert torch.equal(logits_of(loaded), logits_of(converted))
    weight_only = garfish.torch.from_pretrained(folder, device=device, weight_only=True)
    assert_matches_dequantized(weight_only, dense, weights_in(folder))


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("scheme", [garfish.Scheme("w4a16"), "nvfp4a16"], ids=str)
def test_quantize(device, scheme, fuse):
    dense, model = random_model("qwen2"), random_model("qwen2").to(device)
    names = garfish.torch.quantize_(model, scheme, skip=["layers.1.mlp", "0.*.k_proj"], fuse=fuse)
    assert len(names) == 10
    assert len(garfish_layers(model)) == (6 if fuse else 10)
    weights = {name: garfish.quantize(dense.get_submodule(name).weight.detach(), scheme) for name in names}
    assert_matches_dequantized(model, dense, weights)


@pytest.mark.parametrize("method", ["search", "absmax", "minmax"])
@pytest.mark.parametrize("name", ["w4a16", "w8a16", "w4a8"])
def test_a_name_means_the_same_to_every_quantizer(command, name, method, tmp_path):
    model, down = random_model(), "model.layers.0.mlp.down_proj"
    written = weights_in(quantized_folder(command, model, tmp_path, "--scheme", name, "--method", method))[
        down
    ]
    alone = garfish.torch.Linear.from_linear(model.get_submodule(down), name, method=method)
    garfish.torch.quantize_(model, name, method=method)
    assert written.scheme == alone.scheme == model.get_submodule(down).scheme
    has_points = method == "minmax" or (method, name) == ("search", "w4a16")
    assert written.scheme.zero_kind == ("point" if has_points else "symmetric")


def test_a_classifier_stays_dense():
    model = transformers.LlamaForSequenceClassification(random_model().config).bfloat16()
    assert len(garfish.torch.quantize_(model)) == 14
    assert type(model.score) is torch.nn.Linear


def test_weight_only_needs_no_scale_of_the_activations(command, tmp_path):
    folder = quantized_folder(command, random_model(), tmp_path, "--scheme", "fp8")
    expected = logits_of(garfish.torch.from_pretrained(folder, device="cpu", weight_only=True))
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    for group in settings["config_groups"].values():
        group["input_activations"] |= {"dynamic": False, "strategy": "tensor"}
    edit_config(folder, quantization_config=settings)
    with pytest.raises(ValueError, match="input_scale"):
        garfish.torch.from_pretrained(folder, device="cpu")
    assert torch.equal(
        logits_of(garfish.torch.from_pretrained(folder, device="cpu", weight_only=True)), expected
    )


def test_a_real_model_generates_text(real_model, real_checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_checkpoint)
    model = garfish.torch.from_pretrained(real_checkpoint, device="cpu")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    assert "Paris" in tokenizer.decode(tokens[0])
    dense = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.bfloat16)
    assert_matches_dequantized(model, dense, weights_in(real_checkpoint), tokens)


def test_loading_holds_no_dense_layer(command, tmp_path):
    folder = quantized_folder(command, random_model(intermediate_size=2048), tmp_path)
    largest = largest_tensor(lambda: garfish.torch.from_pretrained(folder, device="cpu", fuse=False))
    assert 2048 * 128 // 2 <= largest < 2048 * 128


def test_loads_by_hub_name(folder, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    repository, commit = tmp_path / "hub" / "models--someone--llama-w4a16", "1" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = garfish.torch.from_pretrained("someone/llama-w4a16", revision="v2", device="cpu")
    assert torch.equal(logits_of(model), logits_of(garfish.torch.from_pretrained(folder, device="cpu")))


def test_loading_follows_its_options(command, tmp_path):
    dense = random_model("qwen2")
    dense.generation_config.max_new_tokens = 7
    folder = quantized_folder(command, dense, tmp_path)
    assert garfish.torch.from_pretrained(folder, device="cpu").generation_config.max_new_tokens == 7
    options = {"model_class": transformers.Qwen2Model, "dtype": torch.float16, "attn_implementation": "eager"}
    base = garfish.torch.from_pretrained(folder, device="cpu", fuse=False, **options)
    assert base(TOKENS).last_hidden_state.dtype == torch.float16
    assert base.config._attn_implementation == "eager"
    assert len(garfish_layers(base)) == 14


def test_layers_that_differ_are_not_fused():
    model = random_model()
    weights = {
        f"model.layers.0.mlp.{name}": garfish.quantize(
            model.model.layers[0].mlp.get_submodule(name).weight.detach(), scheme
        )
        for name, scheme in (("gate_proj", "w4a16"), ("up_proj", "w8a16"))
    }
    replace_layers = garfish.torch._conversion.replace_layers
    replace_layers(
        model, weights, weights.get, lambda _, each: garfish.torch.Linear(each, torch.bfloat16), True
    )
    assert [layer.scheme.name for layer in garfish_layers(model)] == ["w4a16", "w8a16"]
    assert_matches_dequantized(model, random_model(), weights)


class LayersAlone(transformers.PreTrainedModel):
    """Holds the few layers of a golden checkpoint, under their own names."""

    config_class = transformers.LlamaConfig

    def __init__(self, config):
        super().__init__(config)
        for name, (outputs, inputs, has_bias) in config.layer_shapes.items():
            parent = self
            *path, last = name.split(".")
            for part in path:
                parent = parent._modules.setdefault(part, torch.nn.Module())
            parent.add_module(last, torch.nn.Linear(inputs, outputs, has_bias))
        self.post_init()


@pytest.mark.parametrize("source", outside_models("checkpoints"))
def test_every_producer(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model", copy_function=shutil.copyfile)
    folder.chmod(0o700)
    expected, stored = load_file(source / "expected.safetensors"), load_file(source / "model.safetensors")
    layers = [name.removesuffix(".x") for name in expected if name.endswith(".x")]
    shapes = {name: (*expected[f"{name}.weight"].shape, f"{name}.bias" in stored) for name in layers}
    edit_config(folder, layer_shapes=shapes, model_type="llama")
    model = garfish.torch.from_pretrained(folder, device="cpu", model_class=LayersAlone, weight_only=True)
    assert garfish_layers(model)
    for name in layers:
        y = model.get_submodule(name)(expected[f"{name}.x"].to(model.config.dtype))
        assert (y - expected[f"{name}.y"]).norm() <= 3 * 2**-8 * expected[f"{name}.y"].norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks tensors .*'model.norm.weight'"),
        (lambda tensors: [tensors.pop(name) for name in list(tensors) if UP in name], f"lacks .*{UP}.weight"),
        (lambda tensors: tensors.update({"extra\x1b": torch.ones(1)}), r"damaged names: 'extra\\x1b'"),
        (lambda tensors: tensors.update({f"{UP}.bias": torch.ones(256)}), f"does not use: '{UP}.bias'"),
    ],
)
def test_missing_and_unused_tensors_are_errors(folder, change, message):
    edit_tensors(folder, change)
    with pytest.raises(ValueError, match=message):
        garfish.torch.from_pretrained(folder, device="cpu")


@pytest.mark.parametrize("settings", [{"num_hidden_layers": 3}, {}])
def test_tensors_that_are_refused_are_not_initialized_first(folder, settings):
    def load():
        with pytest.raises(ValueError, match="lacks tensors" if settings else "other shapes"):
            garfish.torch.from_pretrained(folder, device="cpu")

    edit_config(folder, intermediate_size=2**15, **settings)
    assert largest_tensor(load) < 2**15 * 128


def test_a_bias_of_zeros_and_tensors_of_the_cache_are_let_pass(folder):
    expected = logits_of(garfish.torch.from_pretrained(folder, device="cpu"))
    needless = {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in ("k_scale", "v_bias")}
    needless[f"{UP}.bias"] = torch.zeros(256)
    edit_tensors(folder, lambda tensors: tensors.update(needless))
    assert torch.equal(logits_of(garfish.torch.from_pretrained(folder, device="cpu")), expected)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"intermediate_size": 128}, ValueError, "other shapes .*down_proj"),
        ({"num_hidden_layers": 1}, ValueError, r"does not use: 'model\.layers\.1\."),
        ({"mlp_bias": True}, ValueError, "lacks .*down_proj.bias"),
        ({"architectures": ["pipeline"]}, ValueError, "'pipeline' is no model .* model_class"),
    ],
)
def test_a_config_that_does_not_fit_is_an_error(folder, settings, error, message):
    edit_config(folder, **settings)
    with pytest.raises(error, match=message):
        garfish.torch.from_pretrained(folder, device="cpu")


def test_a_failed_conversion_changes_nothing():
    model = random_model()
    with pytest.raises(ValueError, match="skip has 'mpl'"):
        garfish.torch.quantize_(model, skip=["mpl"])
    model.model.layers[1].mlp.down_proj.weight.data[3, 4] = torch.nan
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.down_proj: .* not finite"):
        garfish.torch.quantize_(model)
    assert not garfish_layers(model)


@pytest.fixture
def model():
    model = random_model()
    garfish.torch.quantize_(model, batch_invariant=True)
    return model


def test_fused_projections_run_once_and_are_never_stale(model):
    mlp, x = model.model.layers[0].mlp, torch.ones(3, 128, dtype=torch.bfloat16)
    calls = []
    mlp.fused_proj.register_forward_hook(lambda *_: calls.append(None))
    mlp(x)
    assert len(calls) == 1
    before = mlp.up_proj(x).clone()
    assert torch.equal(mlp.up_proj(x.mul_(2)), 2 * before)


def test_a_fused_model_is_copied(model):
    other = random_model(initializer_range=0.5)
    garfish.torch.quantize_(other, batch_invariant=True)
    other.load_state_dict(model.state_dict())
    copies = (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    expected = logits_of(model)
    garfish_layers(model)[0].packed.zero_()
    for same in copies:
        assert torch.equal(logits_of(same), expected)


def test_generation_compiles_as_one_graph(model):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "cache_implementation": "static"}
    compiling = transformers.CompileConfig(fullgraph=True, mode=None, backend=backend)
    compiling._compile_all_devices = True
    assert torch.equal(
        model.generate(TOKENS, **options, compile_config=compiling), model.generate(TOKENS, **options)
    )
    (graph,) = graphs
    calls = [str(node.target) for node in graph.graph.nodes]
    assert (calls.count("garfish.linear.default"), calls.count("garfish.add_norm_linear.default")) == (6, 2)
