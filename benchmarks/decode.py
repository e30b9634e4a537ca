"""Times transformers' `generate` on a random Llama 3 8B, with Garfish's W4A16 layers and with dense bf16.

Each model and batch size has a process of its own. They compile at the same time, which takes 24 GB of the
GPU's memory for each batch size, and are then timed one at a time while the others sleep.
"""

import argparse
import contextlib
import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    shrink: int
    device: str
    checkpoint: Path

    def __str__(self) -> str:
        return f"{self.model:>5} at batch {self.batch:>2}"


def perform(task: str, case: Case) -> None:
    """Runs in a worker. Imports take many seconds, so all make them at once, and this file makes none."""
    getattr(importlib.import_module("timed_generation"), task)(case)


def succeeded(case: Case, work: Callable[[], Future[None]]) -> bool:
    """One case's failure, even its crash, does not stop the others."""
    try:
        work().result()
    except Exception:
        print(f"{case} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        return False
    return True


def run(cases: list[Case], profile: bool) -> bool:
    began = time.perf_counter()
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        workers = {case: stack.enter_context(ProcessPoolExecutor(1, context)) for case in cases}

        def start(task: str, case: Case) -> Future[None]:
            return workers[case].submit(perform, task, case)

        for case in cases:
            start("set_up", case)
        start("print_versions", cases[0])
        importlib.import_module("random_llama").write_checkpoint(cases[0].shrink, cases[0].checkpoint)
        warming = {case: start("warm_up", case) for case in cases}
        wait(warming.values())
        print(f"Loaded and compiled in {time.perf_counter() - began:.0f} s", flush=True)

        compiled = [case for case in cases if succeeded(case, functools.partial(warming.__getitem__, case))]
        tasks = [("time_compiled", case) for case in compiled] + [("time_eager", case) for case in cases]
        tasks += [("print_breakdown", case) for case in compiled if profile and case.batch == 1]
        results = [succeeded(case, functools.partial(start, task, case)) for task, case in tasks]
    return compiled == cases and all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64], metavar="SIZE")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shrink", type=int, default=1, choices=[1, 2, 4, 8, 16], help="divides all sizes")
    parser.add_argument("--profile", action="store_true", help="list the slowest kernels at batch 1")
    arguments = parser.parse_args()
    threads = max(1, len(os.sched_getaffinity(0)) // (2 * len(arguments.batches)))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))

    with tempfile.TemporaryDirectory() as folder:
        cases = [
            Case(model, batch, arguments.shrink, arguments.device, Path(folder))
            for batch in arguments.batches
            for model in ("w4a16", "bf16")
        ]
        sys.exit(not run(cases, arguments.profile))


if __name__ == "__main__":
    main()
