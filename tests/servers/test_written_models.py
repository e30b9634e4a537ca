"""vLLM runs what `garfish quantize` writes of layers that are not stored as plain linear ones."""

import torch
import transformers
from engines import in_own_process, run_once
from tiny_models import tiny_model


def test_conv1d_layers_whose_config_stops_transformers(garfish, tmp_path):
    dense = tiny_model(transformers.AutoModelForCausalLM, "gpt2", n_head=2, activation_function="relu")
    dense.half().save_pretrained(tmp_path / "dense")
    garfish("quantize", tmp_path / "dense", "-o", tmp_path / "model")
    tokens, scores = in_own_process(run_once, tmp_path / "model", {})
    places, candidates, found = zip(*scores, strict=True)
    with torch.no_grad():
        expected = dense.float()(torch.tensor([tokens])).logits[0].log_softmax(-1)[places, candidates]
    assert (torch.tensor(found) - expected).abs().max() < 0.02
