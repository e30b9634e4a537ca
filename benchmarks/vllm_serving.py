#!/usr/bin/env python3
"""Times vLLM on a model of Llama-3-8B's or Qwen3-30B-A3B's shape, with Garfish and with its own back ends.

It needs vLLM, Garfish and a GPU. docs/performance.md has the method.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from random_llama import write_gaussian
from random_qwen import write_mixture
from turns import Measure, in_turns

BATCHES, PROMPT, PREFILL = (1, 16, 64), 256, 2048
SCHEMES = {
    "w4a16": "w4a16 --zero-kind symmetric",
    "zero-points": "w4a16",
    "fp8-block": "fp8 --scale-per block",
    "fp8": "fp8",
}
EXPERTS = "experts"  # In place of a scheme: Qwen's shape in 4 bits.
# "default" is vLLM's own choice. Any other name but "garfish" is one for --linear-backend and --moe-backend.
CASES = [
    *(f"w4a16:{backend}" for backend in ("garfish", "default", "humming", "marlin", "triton")),
    *(f"zero-points:{backend}" for backend in ("garfish", "default")),
    *(f"fp8-block:{backend}" for backend in ("garfish", "default")),
    *(f"{EXPERTS}:{backend}" for backend in ("garfish", "default", "humming", "marlin")),
]
ENGINE = {
    "max_model_len": PREFILL + PROMPT,
    "max_num_seqs": max(BATCHES),
    "max_num_batched_tokens": PREFILL,
    "kv_cache_memory_bytes": 3400 << 20,  # Fixed, so that engines can share the GPU.
    "gpu_memory_utilization": 0.05,
    "compilation_config": {"cudagraph_capture_sizes": BATCHES},
}


@dataclass
class Case:
    model: Path
    backend: str
    options: dict[str, Any]

    def environment(self) -> dict[str, str]:
        """Garfish is untuned."""
        mode = "1" if self.backend == "garfish" else "0"
        return {"GARFISH_VLLM": mode, "GARFISH_CACHE": str(self.model / "no-tuning.json")}

    def backends(self) -> dict[str, str]:
        name = "auto" if self.backend in ("garfish", "default") else self.backend
        return {"linear_backend": name, "moe_backend": name if self.model.name == EXPERTS else "auto"}


def prepare(case: Case) -> Measure:
    os.environ.update(case.environment())
    began = time.perf_counter()
    from vllm import LLM, SamplingParams

    own = {**case.backends(), "worker_extension_cls": "vllm_probe.Probe"}
    engine = LLM(str(case.model), skip_tokenizer_init=True, **ENGINE | own | case.options)
    start_s = time.perf_counter() - began
    generator = random.Random(0)

    def prompt(length: int) -> dict[str, list[int]]:
        return {"prompt_token_ids": [generator.randrange(3, 2048) for _ in range(length)]}

    def generate_ms(prompts: list[dict[str, list[int]]], tokens: int) -> float:
        sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        began = time.perf_counter()
        engine.generate(prompts, sampling, use_tqdm=False)
        return 1000 * (time.perf_counter() - began)

    def ask(method: str, *arguments: object) -> Any:  # noqa: ANN401
        return engine.collective_rpc(method, args=arguments)[0]

    def step_ms(batch: int) -> float:
        ask("start_run", None)
        generate_ms(prompts[:batch], 136)
        return float(ask("step_ms", batch))

    def graph_ms(batch: int) -> float:
        ask("start_run", 64)
        generate_ms(prompts[:batch], 72)
        return float(ask("timed_graph_ms"))

    def measure() -> dict[str, Any]:
        return {
            "step_ms": [statistics.median(step_ms(batch) for _ in range(5)) for batch in BATCHES],
            "graph_ms": [graph_ms(batch) for batch in BATCHES],
            "prefill_ms": statistics.median(generate_ms([prompt(PREFILL)], 1) for _ in range(5)),
            "start_s": start_s,
            **ask("loading_costs"),
        }

    prompts = [prompt(PROMPT) for _ in range(max(BATCHES))]
    for batch in BATCHES:  # This also puts the prompts in the prefix cache.
        generate_ms(prompts[:batch], 8)
    generate_ms([prompt(PREFILL)], 1)
    ask("attach_probe")
    return measure


def report(case: Case, result: dict[str, Any]) -> None:
    rounded = json.loads(json.dumps(result), parse_float=lambda text: round(float(text), 3))
    print(json.dumps({"case": f"{case.model.name}:{case.backend}", **rounded}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=CASES, help=f"SCHEME:BACKEND, with a scheme of {[*SCHEMES, EXPERTS]}"
    )
    parser.add_argument("--blocks", type=int, default=8, help="of the model with experts, which has 48")
    parser.add_argument("--parallel", type=int, default=5, help="engines that are on the GPU at once")
    parser.add_argument("--limit", type=float, default=900, help="seconds in which they must start")
    parser.add_argument(
        "--engine", type=json.loads, default={}, help="further arguments of vllm.LLM, as JSON"
    )
    arguments = parser.parse_args()
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", PYTHONPATH=paths)
    print(json.dumps({"device": torch.cuda.get_device_name(), "batches": BATCHES}), flush=True)
    with tempfile.TemporaryDirectory() as work:
        names = [name.split(":") for name in arguments.cases]
        cases = [Case(Path(work, scheme), backend, arguments.engine) for scheme, backend in names]
        for model in {case.model for case in cases}:
            model.mkdir()
            if model.name == EXPERTS:
                write_mixture(model, arguments.blocks)
            else:
                write_gaussian(model, SCHEMES[model.name])
        for first in range(0, len(cases), arguments.parallel):
            for case, result in in_turns(prepare, cases[first : first + arguments.parallel], arguments.limit):
                report(case, result)


if __name__ == "__main__":
    main()
