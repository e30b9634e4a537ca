"""Calibrated quantization of small random models, whose norms give them inputs of very different sizes."""

import threading

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file  # noqa: E402
from small_models import edit_tensors, logits_of, random_model  # noqa: E402
from test_expert_models import mixture_model  # noqa: E402
from tiny_models import tiny_config  # noqa: E402
from word_texts import save_tokenizer, text_of  # noqa: E402

import garfish.torch  # noqa: E402
from garfish import _core  # noqa: E402
from garfish.torch import calibration  # noqa: E402

WIDE = {"initializer_range": 0.06, "max_position_embeddings": 66}
JUDGED = torch.randint(3, 100, (8, 32), generator=torch.Generator().manual_seed(5))
BLOCK = "model.layers.0"
TEXT = text_of(2200)


def saved(model, folder):
    torch.manual_seed(2)
    for name, parameter in model.named_parameters():
        if (
            parameter.ndim == 1
            and name.endswith("weight")
            and any(part in name.lower() for part in ("norm", "ln_"))
        ):
            offset = float(not parameter.any())  # Gemma's norms add 1.
            parameter.data = ((0.7 * torch.randn(parameter.shape)).exp() / 2 - offset).to(parameter)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def calibrated(dense, output, scheme="w4a16", *, text=TEXT, device="cpu", progress=None, **options):
    writer = _core.ModelWriter(dense, output, _core.QuantizeModelOptions(scheme, device=device, **options))
    calibration.calibrate(writer, dense, text=text, device=torch.device(device), progress=progress)
    return {layer.name: layer.note for layer in writer.commit().layers if layer.scheme}


def without_data(dense, output, scheme="w4a16", **options):
    _core.ModelWriter(dense, output, _core.QuantizeModelOptions(scheme, **options)).commit()
    return output


def error_of(folder, model, **options):
    """The median over the tokens, since a few change their experts."""
    found = logits_of(garfish.torch.from_pretrained(folder, device="cpu", **options), JUDGED)
    expected = logits_of(model.float(), JUDGED)
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def changed_tensors(dense, output):
    before, after = (load_file(folder / "model.safetensors") for folder in (dense, output))
    return {name for name in before.keys() & after.keys() if not torch.equal(before[name], after[name])}


def assert_improves(model, work, scheme="w4a16", by=0.85, device="cpu", **options):
    dense = saved(model, work / "dense")
    notes = calibrated(dense, work / "calibrated", scheme, device=device, **options)
    assert not [name for name, note in notes.items() if "not calibrated" in note]
    plain = without_data(dense, work / "plain", scheme, **options)
    assert error_of(work / "calibrated", model) < by * error_of(plain, model)
    return changed_tensors(dense, work / "calibrated")


@pytest.mark.parametrize(
    ("model_type", "settings", "folded"),
    [
        ("llama", {}, {f"{BLOCK}.input_layernorm.weight", f"{BLOCK}.post_attention_layernorm.weight"}),
        ("llama", {"attention_bias": True}, {f"{BLOCK}.self_attn.v_proj.bias"}),
        ("gemma3_text", {}, {f"{BLOCK}.pre_feedforward_layernorm.weight"}),
        ("phi3", {}, {f"{BLOCK}.input_layernorm.weight"}),
        ("gpt2", {}, {"transformer.h.0.ln_1.bias", "transformer.h.0.ln_2.weight"}),
        ("bert", {}, set()),
        ("t5", {"initializer_factor": 1.0}, {"decoder.block.0.layer.2.layer_norm.weight"}),
    ],
)
def test_beats_quantizing_without_data(tmp_path, device, model_type, settings, folded):
    assert folded <= assert_improves(random_model(model_type, **WIDE | settings), tmp_path, device=device)


@pytest.mark.parametrize(
    "family", ["mixtral", "qwen2_moe", "granitemoe", "gpt_oss", "llama4_text", "nemotron_h"]
)
def test_experts_beat_those_without_data(tmp_path, device, family):
    assert_improves(mixture_model(family, max_position_embeddings=66), tmp_path, device=device)


@pytest.mark.parametrize("scheme", ["nvfp4a16", "mxfp4a16", garfish.Scheme("w4a16", group_size=32)], ids=str)
def test_other_grids(tmp_path, device, scheme):
    assert_improves(random_model(**WIDE), tmp_path, scheme, device=device)


@pytest.mark.parametrize("is_in_the_file", [False, True])
def test_a_tied_head(tmp_path, is_in_the_file):
    model = random_model(**WIDE, tie_word_embeddings=True)
    dense = saved(model, tmp_path / "dense")
    if is_in_the_file:
        edit_tensors(dense, lambda tensors: tensors.update({"lm_head.weight": model.lm_head.weight.detach()}))
    assert "not calibrated" not in calibrated(dense, tmp_path / "out", include=["lm_head"])["lm_head"]
    assert "model.embed_tokens.weight" not in changed_tensors(dense, tmp_path / "out")
    plain = without_data(dense, tmp_path / "plain", include=["lm_head"])
    assert error_of(tmp_path / "out", model) < 0.85 * error_of(plain, model)


@pytest.mark.parametrize("make", [random_model, mixture_model])
@pytest.mark.parametrize(
    ("scheme", "most_error"),
    [
        ("nvfp4", 0.4),
        (garfish.Scheme("fp8", input_rounding="fp8_static"), 0.15),
        (garfish.Scheme("fp8", input_rounding="fp8_static", group_outputs=0), 0.15),
        ("fp8", 0.15),
        ("w4a8", 0.3),
        ("w8a16", 0.03),
    ],
    ids=str,
)
def test_schemes_that_round_activations_or_have_8_bits(tmp_path, make, scheme, most_error):
    model = make(**WIDE | {"num_hidden_layers": 1})
    calibrated(saved(model, tmp_path / "dense"), tmp_path / "out", scheme)
    assert error_of(tmp_path / "out", model) < most_error


def test_transformers_own_loader_runs_the_result(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = random_model(**WIDE, attention_bias=True)
    dense = saved(model, tmp_path / "dense")
    calibrated(dense, tmp_path / "out")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    own = logits_of(garfish.torch.from_pretrained(tmp_path / "out", device="cpu"), JUDGED)
    assert (logits_of(stock, JUDGED) - own).norm() < (logits_of(model, JUDGED) - own).norm() / 3
    assert stock.generate(JUDGED[:1], min_new_tokens=4, max_new_tokens=4).shape == (1, 36)


def test_no_scale_is_folded_where_the_block_would_change(tmp_path):
    # A norm that also feeds a dense layer, or a router.
    changed = assert_improves(random_model(**WIDE), tmp_path / "skip", skip=["layers.0.self_attn.k_proj"])
    assert f"{BLOCK}.input_layernorm.weight" not in changed
    assert "model.layers.1.input_layernorm.weight" in changed
    changed = assert_improves(mixture_model("qwen2_moe", max_position_embeddings=66), tmp_path / "router")
    assert f"{BLOCK}.post_attention_layernorm.weight" not in changed
    # Values that are clamped after their projection, although the samples stay under the limit.
    for limit in (None, 20.0):
        model = random_model("olmo", **WIDE, attention_bias=True, clip_qkv=limit)
        changed = assert_improves(model, tmp_path / f"clip-{limit}", by=1)
        assert (f"{BLOCK}.self_attn.v_proj.bias" in changed) == (limit is None)


def test_no_scale_is_folded_into_what_an_indexer_reads(tmp_path):
    """It stays dense, and with fewer tokens than it may choose it has no effect on the block's result."""
    config = tiny_config("deepseek_v32", vocab_size=100, **WIDE)
    torch.manual_seed(1)
    dense = saved(transformers.AutoModelForCausalLM.from_config(config).bfloat16(), tmp_path / "dense")
    calibrated(dense, tmp_path / "out")
    changed = changed_tensors(dense, tmp_path / "out")
    assert f"{BLOCK}.post_attention_layernorm.weight" in changed
    assert not changed & {f"{BLOCK}.input_layernorm.weight", f"{BLOCK}.self_attn.q_a_layernorm.weight"}


def test_an_expert_with_few_tokens_goes_without_data(tmp_path):
    model = mixture_model("gpt_oss", max_position_embeddings=66)
    model.get_submodule(f"{BLOCK}.mlp.router").bias.data[3] = -100
    dense = saved(model, tmp_path / "dense")
    notes = calibrated(dense, tmp_path / "out")
    unseen = {name for name, note in notes.items() if "not calibrated: it saw 0 tokens" in note}
    assert unseen == {f"{BLOCK}.mlp.experts.3.{each}_proj" for each in ("gate", "up", "down")}
    found, plain = (
        load_file(each / "model.safetensors")
        for each in (tmp_path / "out", without_data(dense, tmp_path / "plain"))
    )
    assert all(torch.equal(found[f"{name}.weight_packed"], plain[f"{name}.weight_packed"]) for name in unseen)


def test_its_own_text_gives_the_same_bytes_each_time(tmp_path, device):
    model = random_model(**WIDE | {"max_position_embeddings": 34})
    model.generation_config = transformers.GenerationConfig(
        do_sample=True, top_k=1, eos_token_id=list(range(50))
    )
    dense = saved(model, tmp_path / "dense")
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        calibrated(dense, tmp_path / str(seed), text=None, device=device)
        assert torch.equal(torch.get_rng_state(), state)
    assert (tmp_path / "1/model.safetensors").read_bytes() == (tmp_path / "2/model.safetensors").read_bytes()
    assert error_of(tmp_path / "1", model) < 0.85 * error_of(without_data(dense, tmp_path / "plain"), model)


def test_samples_come_from_all_of_a_long_text(tmp_path):
    model = random_model(**WIDE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved(model, tmp_path))
    for words in (10_000, 100_000):
        rows = calibration.samples_of(f"{text_of(words, ['w1'])} {text_of(words, ['w2'])}", model, tokenizer)
        assert rows.shape == (128, 64)
        assert (rows[:, 0] == 1).all()
        assert (rows[:, 1:] == 5).float().mean() == pytest.approx(0.5, abs=0.02)


def test_what_cannot_be_calibrated_is_refused(tmp_path):
    threads = threading.active_count()
    albert = transformers.AlbertConfig(
        hidden_size=64, intermediate_size=64, num_attention_heads=2, vocab_size=100
    )
    model = random_model(**WIDE)
    with pytest.raises(ValueError, match="the text has 100 tokens, but calibration needs at least 2048"):
        calibrated(saved(model, tmp_path / "llama"), tmp_path / "out", text=text_of(100))
    with pytest.raises(ValueError, match="BertForMaskedLM cannot write text of its own; give a text file"):
        calibrated(saved(random_model("bert"), tmp_path / "bert"), tmp_path / "out", text=None)
    with pytest.raises(NotImplementedError, match="several times, so one scale may not suit its inputs"):
        calibrated(saved(transformers.AlbertModel(albert), tmp_path / "albert"), tmp_path / "out", "nvfp4")
    with pytest.raises(NotImplementedError, match="the model's code changes the weights of"):
        calibrated(saved(random_model("rwkv", rescale_every=1), tmp_path / "rwkv"), tmp_path / "out")
    model.model.embed_tokens.weight.data[7, 0] = torch.inf
    with pytest.raises(ValueError, match=f"the inputs of '{BLOCK}.self_attn.q_proj' are not finite"):
        calibrated(saved(model, tmp_path / "infinite"), tmp_path / "out")
    assert threading.active_count() == threads
    assert not (tmp_path / "out").exists()


def test_progress_can_end_the_work(tmp_path):
    seen = []

    def progress(*step):
        seen.append(step)
        if len(seen) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calibrated(saved(random_model(**WIDE), tmp_path / "dense"), tmp_path / "out", progress=progress)
    assert seen == [(f"model.layers.{block}.self_attn.q_proj", 7 * block, 14) for block in range(2)]
    assert not (tmp_path / "out").exists()
