"""A dozen unlike types of model, quantized by the command. tests/slow/test_every_model.py has all types."""

import pytest

transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

from model_trials import CAUSAL, IMAGE_TEXT, RefusedError, Trial  # noqa: E402

from garfish.torch import Linear  # noqa: E402

SEQ2SEQ = transformers.AutoModelForSeq2SeqLM


def check_both_loaders(trial, refusal):
    model = trial.check_garfish()
    if refusal:
        with pytest.raises(RefusedError, match=f"transformers cannot load {refusal}"):
            trial.check_transformers()
    else:
        trial.check_transformers()
    return model


@pytest.mark.parametrize(
    ("auto_class", "model_type", "refusal"),
    [
        (CAUSAL, "falcon", None),
        (CAUSAL, "exaone", None),
        (CAUSAL, "mamba", None),
        (CAUSAL, "gemma3n_text", None),
        (CAUSAL, "gpt_bigcode", None),
        (CAUSAL, "zaya", None),
        (CAUSAL, "gpt2", "Conv1D"),
        (CAUSAL, "qwen3_next", None),
        (CAUSAL, "sarvam_moe", None),
        (CAUSAL, "olmo_hybrid", None),
        (CAUSAL, "hrm_text", "models of the type hrm_text"),
        (CAUSAL, "granitemoehybrid", "experts that were stacked"),
        (IMAGE_TEXT, "gemma3", None),
        (IMAGE_TEXT, "qwen3_5", None),
        (IMAGE_TEXT, "llama4", None),
        (SEQ2SEQ, "t5", None),
    ],
)
def test_it_matches_the_dense_model_or_transformers_stops(garfish, tmp_path, auto_class, model_type, refusal):
    trial = Trial.of(auto_class, model_type, tmp_path)
    trial.quantize(garfish)
    check_both_loaders(trial, refusal)


@pytest.mark.parametrize(
    ("model_type", "options", "refusal"),
    [
        ("qwen2_moe", "--zero-kind point", "experts with zero points"),
        ("qwen2_moe", "--skip experts", None),
        ("sarvam_moe", "--include query_key_value", "a quantized query_key_value"),
    ],
)
def test_a_mixture_with_options(garfish, tmp_path, model_type, options, refusal):
    trial = Trial.of(CAUSAL, model_type, tmp_path)
    trial.quantize(garfish, *options.split())
    check_both_loaders(trial, refusal)


def test_a_mixture_that_also_has_code_of_its_own(garfish, tmp_path):
    """That code may have plain layers for the experts, which only their names can give another scheme."""
    trial = Trial.of(CAUSAL, "deepseek_v3", tmp_path, auto_map={"AutoModel": "modeling.Model"})
    trial.quantize(garfish)
    assert '"dequantize"' not in (trial.output / "config.json").read_text()
    trial.check_transformers()


@pytest.mark.parametrize(
    ("auto_class", "model_type", "tied", "refusal"),
    [
        (CAUSAL, "llama", False, None),
        (CAUSAL, "llama", True, None),
        (CAUSAL, "gpt_neox", False, None),
        (CAUSAL, "gpt2", True, "Conv1D"),
        (IMAGE_TEXT, "gemma3", True, None),
    ],
)
def test_a_quantized_head(garfish, tmp_path, auto_class, model_type, tied, refusal):
    trial = Trial.of(auto_class, model_type, tmp_path, tie_word_embeddings=tied)
    trial.quantize(garfish, "--include", "lm_head")
    assert isinstance(check_both_loaders(trial, refusal).get_output_embeddings(), Linear)
