"""Runs whole engines, each in a process of its own that never imports Garfish itself."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers
from safetensors.torch import load_file

ON_GPU = os.environ.get("GARFISH_REQUIRE_GPU") == "1"
TOKENS = list(range(3, 27))
ENGINE = {
    "max_model_len": 128,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 128,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.02,
    "enable_prefix_caching": False,
    "enforce_eager": not ON_GPU,
}


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result(timeout=900)


def start(folder, **options):
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    from vllm import LLM

    return LLM(str(folder), skip_tokenizer_init=True, **ENGINE | options)


def scores_of(engine, **options):
    """All tokens, and (place, next token, log-probability) for the likeliest at each place."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=4, logprobs=5, prompt_logprobs=5, detokenize=False, ignore_eos=True
    )
    (result,) = engine.generate({"prompt_token_ids": TOKENS}, sampling, use_tqdm=False, **options)
    places = enumerate([*result.prompt_logprobs[1:], *result.outputs[0].logprobs])
    scores = [
        (place, token, each.logprob) for place, likeliest in places for token, each in likeliest.items()
    ]
    return [*TOKENS, *result.outputs[0].token_ids], scores


def dense_model(folder, weights):
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    dtype = config.dtype
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    tensors = {
        name: torch.zeros_like(each) for name, each in model.state_dict().items() if "o_proj.bias" in name
    }
    tensors |= load_file(folder / "model.safetensors") | weights
    model.load_state_dict({name: tensors[name] for name in dict(model.named_parameters())}, strict=False)
    return model, dtype


def assert_matches_transformers(result, folder, weights):
    """The log-probabilities are about as near to float32's as those of transformers in the model's type."""
    (tokens, scores), (model, dtype) = result, dense_model(folder, weights)
    places, candidates, found = zip(*scores, strict=True)

    def expected():
        with torch.no_grad():
            return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)[places, candidates]

    exact = expected()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    assert (torch.tensor(found) - exact).norm() <= 2 * (expected() - exact).norm()


def run_once(folder, options):
    return scores_of(start(folder, **options))
