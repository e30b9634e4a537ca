#!/usr/bin/env python3
"""Times Garfish, untuned and tuned, beside its peers on many models' layers, and prints the worst ratios.

It needs a GPU, PyTorch and Garfish's Python package. The peers need humming-kernels, vllm and deep_gemm,
which vLLM has in its folder third_party. A peer that is missing or fails is reported and left out.
"""

import argparse
import collections
import contextlib
import json
import math
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from contenders import GARFISH, PORTABLE_GARFISH, Library, Problem
from graph_timing import describe_machine
from layer_contest import Arena, LayerContest
from models import FITTED, HELD_OUT, SHAPES
from peer_layers import PEERS
from sweep_report import print_ratios, print_times

from garfish import Scheme

TOKEN_COUNTS = (1, 3, 16, 24, 48, 100, 200, 300, 700, 2048)


@dataclass(frozen=True)
class Case:
    scheme: Scheme
    peers: Sequence[str]
    models: Sequence[str] = ("llama3-8b", "phi-4")
    token_counts: Sequence[int] = (*TOKEN_COUNTS, 512, 4096)
    has_rounded_input: bool = False
    is_portable: bool = False
    """Its calls are then always plain."""


FP8_BLOCKS = Scheme("fp8", group_size=128, group_outputs=128, input_rounding="fp8_per_group")
CASES = {
    "w4a16": Case(Scheme("w4a16"), ["humming"], FITTED + HELD_OUT, TOKEN_COUNTS),
    "zero-points": Case(Scheme("w4a16", zero_kind="point"), ["humming"], FITTED + HELD_OUT, TOKEN_COUNTS),
    "fp8-output": Case(Scheme("fp8"), ["cublas-fp8"], has_rounded_input=True),
    "fp8-block": Case(FP8_BLOCKS, ["cublas-fp8", "deep-gemm"], has_rounded_input=True),
    "w4a8-fast": Case(Scheme("w4a8-fast"), ["cutlass-w4a8", "cublas"]),
    "w4a8": Case(Scheme("w4a8"), ["cutlass-w4a8", "cublas"]),
    "portable": Case(Scheme("w4a16"), ["marlin", "cublas"], is_portable=True),
}


@dataclass(eq=False)
class Job:
    """One layer of one case."""

    case: str
    model: str
    problem: Problem
    libraries: dict[str, Library]
    compilations: list[Future[None]] = field(default_factory=list)

    @property
    def label(self) -> dict[str, Any]:
        return {"case": self.case, "model": self.model, "n": self.problem.outputs, "k": self.problem.inputs}


def list_jobs(arguments: argparse.Namespace) -> Iterator[Job]:
    for name in dict.fromkeys(arguments.cases):
        case = CASES[name]
        libraries = {"garfish": PORTABLE_GARFISH if case.is_portable else GARFISH}
        libraries |= {
            peer: PEERS[peer] for peer in (case.peers if arguments.peers is None else arguments.peers)
        }
        settings = {
            "token_counts": sorted(set(arguments.tokens or case.token_counts)),
            "chainings": [False]
            if case.is_portable
            else sorted({each == "chained" for each in arguments.launches}),
            "has_rounded_input": case.has_rounded_input,
            "tuning_seconds": arguments.tuning_seconds,
        }
        for model in dict.fromkeys(arguments.models or case.models):
            for shape in SHAPES[model]:
                yield Job(name, model, Problem(case.scheme, *shape, **settings), libraries)


@contextlib.contextmanager
def compiling(jobs: Sequence[Job]) -> Iterator[None]:
    """Starts the jobs' compilations. Each library has its own processes, so that a crash spares the others.

    They are forked, which saves importing PyTorch again, and must happen before this process starts CUDA.
    """
    pools = []
    for library in {each for job in jobs for each in job.libraries.values()}:
        if library.compile is not None:
            count = 1 if library.compiles_once else math.ceil(len(os.sched_getaffinity(0)) / 2)
            pools.append(ProcessPoolExecutor(count, multiprocessing.get_context("fork"), os.nice, (10,)))
            for job in jobs:
                if library in job.libraries.values():
                    job.compilations.append(pools[-1].submit(library.compile, job.problem))
    try:
        yield
    finally:
        for process in multiprocessing.active_children():
            process.kill()
        for pool in pools:
            pool.shutdown()


class Sweep:
    def __init__(self, jobs: Sequence[Job], output: Path | None, deadline: float) -> None:
        self.jobs, self.output, self.deadline = jobs, output, deadline
        self.points: collections.Counter[str] = collections.Counter()
        for job in jobs:
            self.points[job.case] += len(job.problem.token_counts)
        self.rows: list[dict[str, Any]] = []
        self.failures: list[dict[str, Any]] = []
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.report = describe_machine() | {
            "points": self.points,
            "seconds": self.seconds,
            "failures": self.failures,
            "rows": self.rows,
        }
        self.arena = Arena()

    def run(self) -> None:
        """Takes the first job whose compilations have ended. If one failed, timing meets the same error."""
        left = list(self.jobs)
        while left and time.monotonic() < self.deadline:
            compilations = {each for job in left for each in job.compilations if not each.done()}
            if job := next((job for job in left if compilations.isdisjoint(job.compilations)), None):
                left.remove(job)
                self._time_layer(job)
                self._save()
                # Garfish allocates for itself, so PyTorch's cache must not take all of the memory.
                if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0]:
                    with self._counting("freeing memory"):
                        torch.cuda.empty_cache()
            else:
                with self._counting("waiting for compilers"):
                    wait(compilations, 1, FIRST_COMPLETED)

    def _time_layer(self, job: Job) -> None:
        def report_failure(library: str, cause: str) -> None:
            self.failures.append(job.label | {"library": library, "cause": cause})
            traceback.print_exc()

        print(*job.label.values(), file=sys.stderr, flush=True)
        contest = LayerContest(job.problem, self.arena, report_failure)
        for name, library in job.libraries.items():
            with self._counting(
                "making and tuning Garfish's layers" if name == "garfish" else "making the peers'"
            ):
                contest.enter(name, library)
        with self._counting("timing"):
            for tokens in job.problem.token_counts:
                if time.monotonic() < self.deadline:
                    self.rows.append(job.label | {"m": tokens} | contest.time(tokens))

    def _save(self) -> None:
        if self.output:
            unfinished = self.output.with_name(f"{self.output.name}.tmp")
            unfinished.write_text(json.dumps(self.report).replace('{"case"', '\n{"case"') + "\n")
            unfinished.replace(self.output)

    @contextlib.contextmanager
    def _counting(self, activity: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.seconds[activity] = round(self.seconds[activity] + time.monotonic() - start, 2)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--models", nargs="+", choices=SHAPES, help="instead of each case's own")
    parser.add_argument("--tokens", nargs="+", type=int, metavar="M", help="instead of each case's own")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="instead of each case's own")
    parser.add_argument("--launches", nargs="+", choices=["plain", "chained"], default=["chained"])
    parser.add_argument("--tuning-seconds", type=float, default=0.6, help="for each layer; 0 for no tuning")
    parser.add_argument("--deadline", type=float, default=math.inf, help="seconds after which the run ends")
    parser.add_argument(
        "--compile-only", action="store_true", help="fill the peers' caches, and time nothing"
    )
    parser.add_argument("-o", "--output", type=Path, help="the JSON file to write, after each layer")
    arguments = parser.parse_args()
    if min(arguments.tokens or [1]) < 1:
        parser.error("each M must be at least 1")
    if not 0 <= arguments.tuning_seconds < math.inf:
        parser.error("--tuning-seconds must be finite, and 0 or more")
    if arguments.output and (arguments.output.is_dir() or not arguments.output.parent.is_dir()):
        parser.error(f"{arguments.output} must be a file in a folder that exists")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    start, jobs = time.monotonic(), list(list_jobs(arguments))
    with compiling(jobs):
        if arguments.compile_only:
            compilations = [each for job in jobs for each in job.compilations]
            done = wait(compilations, None if math.isinf(arguments.deadline) else arguments.deadline).done
            errors = [repr(error) for each in done if (error := each.exception())]
            print(
                f"{len(done) - len(errors)} of {len(compilations)} compilations are done.",
                *set(errors),
                sep="\n",
            )
            return
        torch.manual_seed(1)
        sweep = Sweep(jobs, arguments.output, start + arguments.deadline)
        sweep.seconds["starting"] = round(time.monotonic() - start, 2)
        try:
            sweep.run()
        finally:
            if len({job.model for job in jobs}) == 1:
                print_times(sweep.report)
            print_ratios(sweep.report)
    if sweep.failures or len(sweep.rows) < sweep.points.total():
        sys.exit(1)


if __name__ == "__main__":
    main()
