"""vLLM runs what `garfish quantize` writes when it calibrates, or when layers are not plain linear ones."""

import pytest
import torch
import transformers
from engines import ON_GPU, in_own_process, run_once
from tiny_models import tiny_model
from word_texts import save_tokenizer, text_of

from garfish.torch import from_pretrained


def test_conv1d_layers_whose_config_stops_transformers(garfish, tmp_path):
    dense = tiny_model(transformers.AutoModelForCausalLM, "gpt2", n_head=2, activation_function="relu")
    dense.half().save_pretrained(tmp_path / "dense")
    garfish("quantize", tmp_path / "dense", "-o", tmp_path / "model")
    tokens, scores = in_own_process(run_once, tmp_path / "model", {})
    places, candidates, found = zip(*scores, strict=True)
    with torch.no_grad():
        expected = dense.float()(torch.tensor([tokens])).logits[0].log_softmax(-1)[places, candidates]
    assert (torch.tensor(found) - expected).abs().max() < 0.02


@pytest.mark.parametrize("scheme", ["w4a16", "nvfp4", "fp8 --input-rounding fp8_static"])
def test_a_calibrated_model(garfish, tmp_path, scheme):
    if not ON_GPU and scheme != "nvfp4":
        pytest.skip("the other schemes need a GPU, since an engine takes most of a minute on a CPU")
    sizes = {
        "hidden_size": 256,
        "head_dim": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_hidden_layers": 1,
    }
    dense = tiny_model(transformers.AutoModelForCausalLM, "llama", **sizes)
    dense.bfloat16().save_pretrained(tmp_path / "dense")
    save_tokenizer(tmp_path / "dense")
    (tmp_path / "text").write_text(text_of(2200))
    options = ["--scheme", *scheme.split(), "--calibrate", tmp_path / "text"]
    garfish("quantize", tmp_path / "dense", "-o", tmp_path / "model", *options)

    tokens, scores = in_own_process(run_once, tmp_path / "model", {"enforce_eager": True})
    places, candidates, found = zip(*scores, strict=True)
    with torch.no_grad():
        own, exact = (
            model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)[places, candidates]
            for model in (from_pretrained(tmp_path / "model", device="cpu"), dense.float())
        )
    assert (torch.tensor(found) - exact).norm() < 1.5 * (own - exact).norm()
