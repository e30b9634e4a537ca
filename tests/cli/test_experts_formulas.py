"""What a model's type and config say that its experts compute."""

from dataclasses import replace

import expert_files as make
import pytest
from expert_files import (
    BLOCK_FP8,
    GPT_OSS,
    MODULE,
    PACKED,
    Mixture,
)

DENSE = {"weight": ""}


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "olmoe"},
        {"model_type": "mixtral", "hidden_act": "gelu_pytorch_tanh", "formula": make.geglu_tanh},
        {"model_type": "gemma4_text", "hidden_act": "silu", "formula": make.geglu_tanh},
        GPT_OSS,
        {
            "model_type": "minimax_m3_vl_text",
            "swiglu_alpha": 3,
            "swiglu_limit": 2,
            "formula": make.clamped(2, 3, 1),
        },
        {"model_type": "deepseek_v4", "formula": make.clamped(10)},
        {"model_type": "glm5_next", "swiglu_limit": 1.5, "formula": make.clamped(1.5)},
    ],
    ids=lambda settings: settings["model_type"],
)
def test_the_formula_is_that_of_the_family(expect_mixture, settings):
    expect_mixture(Mixture.of(make.dense, bias=True).with_config(**settings))


@pytest.mark.parametrize("stacked", [False, True])
def test_experts_with_no_gate_at_a_latent_width(expect_mixture, stacked):
    mixture = replace(Mixture.of(make.dense, gated=False), module="backbone.layers.0.mixer.experts")
    mixture = mixture.with_config(make.relu2, model_type="nemotron_h", hidden_size=512, moe_latent_size=64)
    expect_mixture(mixture, mixture.stacked(DENSE, names=("up_proj", "down_proj")) if stacked else None)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2},
        {"model_type": "kimi_linear", "num_experts": 3, "num_experts_per_token": 2},
        {"model_type": "ernie4_5_moe", "moe_num_experts": 3, "moe_k": 2},
        {"model_type": "hunyuan_v1_moe", "num_experts": 3, "moe_topk": [2, 2]},
        {"model_type": "qwen3_5_moe", "text_config": {"num_experts": 3, "top_k_experts": 2}},
        {
            "model_type": "x",
            "text_config": {"model_type": "kimi_k2", "n_routed_experts": 3, "num_experts_per_tok": 2},
        },
    ],
    ids=lambda config: config["model_type"],
)
def test_spellings_of_the_counts(expect_mixture, config):
    expect_mixture(replace(Mixture.of(make.dense), config=config))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "step3p5"}, "'step3p5' model is a mixture-of-experts"),
        ({"model_type": "dbrx", "num_experts": None}, "'dbrx' model is a mixture-of-experts"),
        ({"num_experts": 4}, f"lacks the matrix '{MODULE}.3."),
        ({"num_experts": 2}, f"'{MODULE}.2.down_proj.weight' is of none of the config's 2 experts"),
        ({"num_experts": 1025}, "'num_experts' is 1025, past the limit of 1024"),
        ({"num_experts_per_tok": None}, "'num_experts_per_tok' is missing"),
        ({"num_experts_per_tok": 17}, "past the limit of 16"),
        ({"num_experts_per_tok": [1, 2]}, "differ between layers"),
        ({"hidden_size": 96}, "for a hidden size of 96"),
        ({"hidden_act": "situ"}, "the activation 'situ'"),
        ({"swiglu_limit": 7}, "a clamp in a type of model that has none"),
        ({"model_type": "gpt_oss", "swiglu_limit": -1}, "'swiglu_limit' must be positive"),
        ({"model_type": "gpt_oss", "swiglu_limit": float("inf")}, "'swiglu_limit' must be a finite number"),
        ({"model_type": "nemotron_h"}, "0.gate_proj.weight' has no place"),
        ({"quantization_config": PACKED | {"moe_sparsity_config": {"method": "novice"}}}, "pruned experts"),
        ({"quantization_config": BLOCK_FP8, "expert_dtype": "int2"}, "'expert_dtype' asks for 'int2'"),
    ],
)
def test_refused_configs(refusal_of, settings, cause):
    assert cause in refusal_of(Mixture.of(make.dense).with_config(**settings))


def test_experts_of_a_vision_tower_are_refused(refusal_of):
    assert "outside the language model" in refusal_of(
        replace(Mixture.of(make.dense), module="visual.0.mlp.experts")
    )
