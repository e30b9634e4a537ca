"""What each process of decode.py does with its model."""

import functools
import gc
import importlib
import sys
import time
from collections.abc import Callable

import torch
import transformers
from decode import Case
from random_llama import llama_config

import garfish.torch

PROMPT_TOKENS = 32
NEW_TOKENS = 96
EAGER_TOKENS = 24
UNTIMED_STEPS = 8  # They hold the prompt, and the recording of a CUDA graph for the call's new cache.
PROFILED_STEPS = 8
MOST_ERROR = 0.25  # Unrelated logits would be 141% apart.


class Stopwatch:
    """A logits processor that changes nothing. The host may run ahead, so it waits at both ends."""

    def __init__(self, last_step: int) -> None:
        self.step, self.last_step = 0, last_step

    def __call__(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        self.step += 1
        if self.step in (UNTIMED_STEPS, self.last_step) and logits.is_cuda:
            torch.cuda.synchronize()
        if self.step == UNTIMED_STEPS:
            self.start = time.perf_counter()
        if self.step == self.last_step:
            seconds = time.perf_counter() - self.start
            self.tokens_per_second = len(tokens) * (self.step - UNTIMED_STEPS) / seconds
            self.tokens, self.logits = tokens, logits
        return logits


@functools.cache
def model_of(case: Case) -> transformers.PreTrainedModel:
    if case.model == "bf16":
        config = transformers.AutoConfig.for_model(**llama_config(case.shrink))
        with torch.device(case.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    else:
        model = garfish.torch.from_pretrained(case.checkpoint, device=case.device)
    if case.device == "cpu":  # transformers compiles there only when told to.
        model.generation_config.compile_config = transformers.CompileConfig()
        model.generation_config.compile_config._compile_all_devices = True
    return model


def generate(case: Case, count: int, *processors: Callable[..., torch.Tensor], eager: bool = False) -> None:
    model = model_of(case)
    prompt = torch.randint(model.config.vocab_size, (case.batch, PROMPT_TOKENS), device=case.device)
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=count,
        cache_implementation="static",
        disable_compile=eager,
        logits_processor=list(processors),
    )


def set_up(case: Case) -> None:
    """What can be done before the checkpoint has been written."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    importlib.import_module("transformers.models.llama.modeling_llama")
    torch.zeros(1, device=case.device)


def print_versions(case: Case) -> None:
    device = torch.cuda.get_device_name() if case.device == "cuda" else "CPU"
    print(f"{device}; PyTorch {torch.__version__}; transformers {transformers.__version__}", flush=True)


def warm_up(case: Case) -> None:
    """The first call is the longest, since later ones keep the size of its cache."""
    gc.disable()  # Compiling makes millions of objects.
    generate(case, NEW_TOKENS)
    gc.freeze()
    gc.enable()


def time_eager(case: Case) -> None:
    generate(case, EAGER_TOKENS, watch := Stopwatch(EAGER_TOKENS), eager=True)
    print(f"{case}, eager:    {watch.tokens_per_second:8.1f} tokens/s", flush=True)


def time_compiled(case: Case) -> None:
    """Also compares the last logits with those of one eager pass over the first sequence."""
    model = model_of(case)
    if case.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    generate(case, NEW_TOKENS, watch := Stopwatch(NEW_TOKENS))
    memory = f"weights {model.get_memory_footprint() / 1e9:.2f} GB"
    if case.device == "cuda":
        memory += f", peak {torch.cuda.max_memory_allocated() / 1e9:.2f} GB"
    with torch.no_grad():
        expected = model(watch.tokens[:1], logits_to_keep=1).logits[0, -1].float()
    error = float((watch.logits[0] - expected).norm() / expected.norm())
    speed = f"{watch.tokens_per_second:8.1f} tokens/s"
    print(f"{case}, compiled: {speed}, {memory}, logits {error:.1%} from eager", flush=True)
    if not error < MOST_ERROR:
        raise RuntimeError("the compiled model is wrong")
    if case.device == "cuda" and torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
        raise RuntimeError("the compiled model did not run in CUDA graphs")


def print_breakdown(case: Case) -> None:
    schedule = torch.profiler.schedule(wait=UNTIMED_STEPS, warmup=1, active=PROFILED_STEPS, repeat=1)

    def end_step(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        logits.cpu()  # So that a step's kernels fall within it.
        profiler.step()
        return logits

    with torch.profiler.profile(schedule=schedule) as profiler:
        generate(case, UNTIMED_STEPS + 2 + PROFILED_STEPS, end_step)
    events = profiler.key_averages()
    graphs = sum(event.count for event in events if "GraphLaunch" in event.key) / PROFILED_STEPS
    kernels = [
        (event.self_device_time_total / PROFILED_STEPS, event.count / PROFILED_STEPS, event.key)
        for event in events
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    ]
    total = sum(us for us, _, _ in kernels)
    print(f"{case}, a step: {graphs:g} graph launches, {total:.0f} us of kernels, overlaps counted twice")
    for us, count, kernel in sorted(kernels, reverse=True)[:10]:
        print(f"{us:8.0f} us in {count:5.1f} of {kernel[:130]}")
    sys.stdout.flush()
