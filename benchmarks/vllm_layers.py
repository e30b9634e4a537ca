#!/usr/bin/env python3
"""Times the linear layers of a Llama-3-8B block in vLLM, with Garfish and with the kernel that vLLM chooses.

This decides which schemes the plugin takes by default. It needs vLLM, Garfish and a GPU.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from random_llama import write_gaussian
from turns import Measure, in_turns

TOKENS = (1, 16, 64, 256, 1024, 2048, 8192)
BLOCKS = 4  # Together their weights are many times the size of L2.
INTEGERS = [
    f"{name} --group-size {group} --zero-kind {zeros}"
    for name, zeros, groups in (
        ("w4a16", "symmetric", (128, 64, 32, "row")),
        ("w4a16", "point", (128, 64, 32)),
        ("w8a16", "symmetric", (128, "row")),
    )
    for group in groups
]
FLOATS = ["w4a8", "fp8", "fp8 --scale-per block", "fp8a16", "nvfp4a16"]
CASES = [f"{dtype} {scheme}" for scheme in INTEGERS for dtype in ("bfloat16", "float16")]
CASES += [f"bfloat16 {scheme}" for scheme in FLOATS]


def load_layers(folder: str) -> list[torch.nn.Module]:
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model

    config = EngineArgs(model=folder, skip_tokenizer_init=True, enforce_eager=True).create_engine_config()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            initialize_model_parallel(backend="gloo")
        model = get_model(vllm_config=config)
    return [module for name, module in model.named_modules() if name.endswith("_proj")]


def calls_of(layers: list[torch.nn.Module], tokens: int) -> Callable[[], None]:
    widths = {layer.input_size for layer in layers}
    inputs = {k: torch.randn(tokens, k, dtype=layers[0].params_dtype, device="cuda") for k in widths}
    counter = torch.zeros(1, device="cuda")

    def run() -> None:
        for layer in layers:
            layer(inputs[layer.input_size])
            counter.add_(1)  # As in a model, an ordinary kernel keeps the layers from overlapping.

    return run


def block_us(layers: list[torch.nn.Module], tokens: int) -> float:
    run, graph = calls_of(layers, tokens), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    time.sleep(0.05)  # Clocks sag under load.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return float(1000 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / BLOCKS)


def compare(stock: list[torch.nn.Module], ours: list[torch.nn.Module], tokens: int) -> tuple[float, float]:
    """Each goes first once, since the second finds the GPU warmer."""
    times = [block_us(layers, tokens) for layers in (stock, ours, ours, stock)]
    return (times[0] + times[3]) / 2, (times[1] + times[2]) / 2


def prepare(case: str) -> Measure:
    dtype, _, scheme = case.partition(" ")
    torch.set_grad_enabled(False)
    os.environ["GARFISH_VLLM"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        shape = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": None}
        write_gaussian(Path(folder), scheme, dtype=dtype, num_hidden_layers=BLOCKS, vocab_size=256, **shape)
        ours = load_layers(folder)
        os.environ["VLLM_DISABLED_KERNELS"] = kernel_of(ours[0])
        stock = load_layers(folder)
    for tokens in TOKENS:
        calls_of(ours[:4] + stock[:4], tokens)()  # Some kernels are compiled on their first call.
    torch.cuda.empty_cache()

    def measure() -> dict[str, Any]:
        times = [compare(stock, ours, tokens) for tokens in TOKENS]
        torch.cuda.empty_cache()
        return {"kernel": kernel_of(stock[0]), "times": times}

    return measure


def kernel_of(layer: torch.nn.Module) -> str:
    (name,) = [type(each).__name__ for each in vars(layer.scheme).values() if hasattr(each, "apply_weights")]
    return name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="each a type and a scheme: 'float16 w8a16'")
    parser.add_argument("--parallel", type=int, default=10, help="cases that are on the GPU at once")
    parser.add_argument("--limit", type=float, default=900, help="seconds for which they may prepare")
    arguments = parser.parse_args()
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1")
    print(f"{torch.cuda.get_device_name()}: microseconds for a block, as vLLM / Garfish, at M = {TOKENS}")
    for first in range(0, len(arguments.cases), arguments.parallel):
        cases = arguments.cases[first : first + arguments.parallel]
        for case, result in in_turns(prepare, cases, arguments.limit):
            times = [f"{stock:.0f} / {ours:.0f}" for stock, ours in result.get("times", [])]
            print(case, result.get("kernel") or result["error"], *times, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
