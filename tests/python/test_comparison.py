"""`compare` and `quantize_model`, as functions and as commands."""

import shutil
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import tokenizers  # noqa: E402
from small_models import UP, edit_tensors, random_model, weights_in  # noqa: E402

import garfish.torch  # noqa: E402
from garfish.torch import compare, quantize_model  # noqa: E402

WORDS = [f"w{index}" for index in range(100)]
IDS = torch.randint(3, 100, (150,), generator=torch.Generator().manual_seed(0))
WINDOW = 64


def save_with_tokenizer(model, folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    model = random_model(max_position_embeddings=WINDOW, initializer_range=0.1)
    return save_with_tokenizer(model, tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def quantized(dense, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    quantize_model(dense, folder, device="cpu")
    return folder


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "text.txt"
    file.write_text(" ".join(WORDS[each] for each in IDS))
    return file


def run(*arguments):
    command = [sys.executable, "-m", "garfish", *map(str, arguments), "--device", "cpu"]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_function_writes_what_the_command_does(command, dense, tmp_path):
    command("quantize", dense, "-o", tmp_path / "a", "--scheme", "w8a16", "--skip", "down_proj")
    report = quantize_model(dense, tmp_path / "b", "w8a16", skip="down_proj")
    assert sum(layer.scheme is not None for layer in report.layers) == 12
    for file in (tmp_path / "a").iterdir():
        assert file.read_bytes() == (tmp_path / "b" / file.name).read_bytes()
    with pytest.raises(OSError, match="exists already"):
        quantize_model(dense, tmp_path / "b")


def test_the_figures_are_those_of_the_dequantized_model(dense, quantized, text, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)
    windows = IDS[: 2 * WINDOW].view(2, WINDOW)
    with torch.no_grad():
        before = model(windows, labels=windows)
        for name, weights in weights_in(quantized).items():
            model.get_submodule(name).weight.copy_(torch.from_dlpack(weights.dequantize()))
        after = model(windows, labels=windows)
    p, q = (torch.distributions.Categorical(logits=each.logits[:, :-1]) for each in (before, after))
    expected = garfish.torch.Comparison(
        2 * (WINDOW - 1),
        torch.distributions.kl_divergence(p, q).mean().item(),
        before.loss.exp().item(),
        after.loss.exp().item(),
        (p.mode == q.mode).float().mean().item(),
    )
    assert compare(dense, quantized, text_file=text, device=device) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gemma", {}), ("mixtral", {"num_local_experts": 4}), ("gpt_oss", {"num_local_experts": 4})],
)
def test_weights_that_quantize_exactly_lose_only_by_rounded_activations(
    tmp_path, text, device, model_type, settings
):
    model = random_model(model_type, max_position_embeddings=WINDOW, **settings)
    for name, parameter in model.named_parameters():
        if "proj" in name and "bias" not in name:
            parameter.data = parameter.sign() * 448 * 2**-13
    dense = save_with_tokenizer(model, tmp_path / "dense")
    divergences = {}
    for scheme in ("fp8a16", "fp8"):
        quantize_model(dense, tmp_path / scheme, scheme)
        divergences[scheme] = compare(dense, tmp_path / scheme, text_file=text, device=device).kl_divergence
    assert divergences["fp8a16"] < 1e-10
    assert divergences["fp8"] > 1e-6


def test_the_command_prints_the_functions_figures(dense, quantized, text):
    figures = compare(dense, quantized, text_file=text, windows=1, device="cpu")
    lines = run("compare", dense, quantized, "--text", text, "--windows", 1).stdout.splitlines()
    assert lines[1:3] == [f"Text: 63 tokens of {text}", f"KL divergence: {figures.kl_divergence:.4g}"]
    assert lines[3].startswith(f"Perplexity: {figures.dense_perplexity:.3f} -> ")
    assert lines[4] == f"Top-1 agreement: {figures.top1_agreement:.2%}"


def test_a_text_of_less_than_a_window_is_a_short_one(dense, quantized, tmp_path):
    (tmp_path / "text").write_text("w3 w4 w5")
    assert compare(dense, quantized, text_file=tmp_path / "text").tokens == 2


def test_what_cannot_be_compared_is_refused(dense, quantized, text, tmp_path):
    encoder = save_with_tokenizer(random_model("bert"), tmp_path / "encoder")
    other = save_with_tokenizer(random_model(vocab_size=120), tmp_path / "other")
    partial = shutil.copytree(dense, tmp_path / "partial")
    edit_tensors(partial, lambda tensors: tensors.pop(f"{UP}.weight"))
    for model_type in ("llama", "gemma"):  # For the second, transformers makes up a tokenizer.
        random_model(model_type).save_pretrained(tmp_path / model_type)
    for models, options, words in [
        ((dense, quantized), {"windows": 3}, "it has 150 tokens, and needs 192"),
        ((dense, quantized), {"windows": 0}, "at least 1"),
        ((quantized, dense), {}, "the dense model comes first"),
        ((dense, dense), {}, "is not quantized"),
        ((dense, tmp_path / "absent"), {}, "does not exist"),
        ((encoder, quantized), {}, "only causal language models"),
        ((other, quantized), {}, "another vocabulary"),
        ((partial, quantized), {}, f"partial' lacks tensors .*{UP}"),
        ((tmp_path / "llama", quantized), {}, "has no usable tokenizer"),
        ((tmp_path / "gemma", quantized), {}, "has no usable tokenizer"),
    ]:
        with pytest.raises((ValueError, NotImplementedError, OSError), match=words):
            compare(*models, text_file=text, **options)


@pytest.fixture(scope="module")
def long_text(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "long.txt"
    ids = torch.randint(3, 100, (4096,), generator=torch.Generator().manual_seed(1))
    file.write_text(" ".join(WORDS[each] for each in ids), encoding="utf-16")
    return file


def test_the_command_calibrates_as_the_function_does(dense, long_text, tmp_path):
    result = run(
        "quantize",
        dense,
        "--calibrate",
        long_text,
        "-o",
        tmp_path / "a",
        "--scheme",
        "nvfp4",
        "--skip",
        "o_proj",
    )
    assert "Quantized 12 layers" in result.stdout, result.stderr
    assert " left" in result.stderr
    quantize_model(dense, tmp_path / "b", "nvfp4", calibrate=long_text, skip=["o_proj"], device="cpu")
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


def test_without_texts_the_model_writes_them(dense, quantized, tmp_path):
    quantize_model(dense, tmp_path, calibrate=True)
    calibrated, plain = (compare(dense, each) for each in (tmp_path, quantized))
    assert calibrated.tokens == 4 * (WINDOW - 1)
    assert calibrated.dense_perplexity == plain.dense_perplexity
    assert calibrated.kl_divergence < plain.kl_divergence


def test_a_bad_text_gets_one_line_and_no_output(dense, tmp_path):
    (tmp_path / "empty").touch()
    result = run("quantize", dense, "-o", tmp_path / "output", "--calibrate", tmp_path / "empty")
    assert (result.returncode, result.stderr) == (1, f"garfish: '{tmp_path / 'empty'}' is empty\n")
    (tmp_path / "short").write_text("w3 w4")
    with pytest.raises(ValueError, match="tokens"):
        quantize_model(dense, tmp_path / "output", calibrate=tmp_path / "short")
    with pytest.raises(ValueError, match="calibrate is empty"):
        quantize_model(dense, tmp_path / "output", calibrate="")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["empty", "short"]
