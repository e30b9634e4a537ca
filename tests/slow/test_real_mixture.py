"""A real mixture of experts, quantized by the command and run through `garfish.torch`."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from_pretrained = pytest.importorskip("garfish.torch").from_pretrained

TEXT = (
    "The garfish is a long, slender fish that lives near the surface of the sea, where it hunts sprats and"
    " sand eels. In spring it comes close to the coast to lay its eggs among the weeds, and in autumn it"
    " returns to open water. Its bones are green, which puts some people off, although the colour is"
    " harmless. Anglers like it because it leaps out of the water when it is hooked. It is usually fried,"
    " baked or smoked, and is best eaten on the day that it was caught."
)


def log_probabilities(model, tokens):
    with torch.no_grad():
        return model(tokens, use_cache=False).logits[0].float().log_softmax(-1)


@pytest.fixture(scope="module")
def tokenizer(real_mixture):
    return transformers.AutoTokenizer.from_pretrained(real_mixture)


@pytest.fixture(scope="module")
def tokens(tokenizer):
    return tokenizer(TEXT, return_tensors="pt").input_ids


@pytest.fixture(scope="module")
def expected(real_mixture, tokens):
    dense = transformers.AutoModelForCausalLM.from_pretrained(real_mixture, dtype=torch.float32)
    return log_probabilities(dense, tokens)


@pytest.mark.parametrize(("options", "most_nats"), [("w4a16", 0.3), ("w8a16 --method absmax", 0.01)])
def test_it_answers_and_stays_near_the_dense_model(
    garfish, real_mixture, tokenizer, tokens, expected, options, most_nats, tmp_path
):
    garfish("quantize", real_mixture, "-o", tmp_path / "model", "--scheme", *options.split())
    model = from_pretrained(tmp_path / "model", device="cpu")
    (tmp_path / "model" / "model.safetensors").unlink()  # pytest keeps its folders, and this is a gigabyte.
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])
    found = log_probabilities(model, tokens)
    assert torch.nn.functional.kl_div(found, expected, reduction="batchmean", log_target=True) < most_nats
