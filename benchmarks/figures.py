#!/usr/bin/env python3
"""Measures the GPU's figures in docs/performance.md, saves them, and writes the page's tables and plot.

Measuring needs a Hopper GPU, Garfish's Python package, PyTorch, vLLM with its Humming and DeepGEMM, and nvcc.
Writing needs only matplotlib. Each part is saved when it ends, and one that fails does not stop the others.
"""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from figure_parts import PARTS, Part, Reading
from figure_tables import PLOT, Figures, fill_page, speed_ups

BENCHMARKS = Path(__file__).resolve().parent
CHECKOUT = BENCHMARKS.parent
MOST_COMPILING_SECONDS = 360
GRACE_SECONDS = 10  # For a Python program to end after its own deadline, which does not count its imports.


class Process:
    """A program and all that it starts. It writes to the files STEM.out and STEM.err."""

    def __init__(self, command: Sequence[object], stem: Path, niceness: int = 0) -> None:
        def detach() -> None:
            os.setpgrp()
            os.nice(niceness)

        with stem.with_suffix(".out").open("w") as output, stem.with_suffix(".err").open("w") as errors:
            self._process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                preexec_fn=detach,
            )

    def wait(self, seconds: float) -> int | None:
        """Gives its exit status, or None if it had to be stopped."""
        try:
            return self._process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            return None
        finally:
            self.stop()

    def stop(self) -> None:
        """It is interrupted first, so that it can end the processes that it put in other groups."""
        if self._process.returncode is None:
            self._process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(3)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def command_of(part: Part, programs: Path) -> list[object]:
    program = [sys.executable, BENCHMARKS / part.program] if part.is_python else [programs / part.program]
    return [*program, *part.arguments]


def run_part(part: Part, programs: Path, stem: Path, seconds: float) -> Reading:
    """What it measured before any failure is kept."""
    command, result = command_of(part, programs), stem.with_suffix(".json" if part.is_python else ".out")
    result.unlink(missing_ok=True)
    if part.is_python:
        command += ["--deadline", seconds, "-o", result]
    try:
        status = Process(command, stem).wait(seconds + GRACE_SECONDS * part.is_python)
    except OSError as error:
        return Reading("", failures=[f"it cannot start: {error}"])
    try:
        reading = part.read(result.read_text())
    except (OSError, ValueError) as error:
        reading = Reading("", failures=[] if status != 0 else [f"its results cannot be read: {error}"])
    if status is None:
        reading.failures.append(f"it was stopped after {seconds:.0f} s")
    elif status != 0 and not reading.failures:
        last_lines = stem.with_suffix(".err").read_text(errors="replace").strip().splitlines()[-1:]
        reading.failures.append(" ".join([f"it ended early, with status {status}:", *last_lines])[:200])
    elif not reading.times and not reading.failures:
        reading.failures.append("it gave no times")
    return reading


def save(figures: Figures, file: Path) -> None:
    """With a line for each series of times."""
    text = json.dumps({name: figures[name] for name in PARTS if name in figures})
    unfinished = file.with_name(f"{file.name}.tmp")
    unfinished.write_text(re.sub(r' ?("[^"]+": \{"(?:device|\d+)":)', r"\n\1", text) + "\n")
    unfinished.replace(file)


def measure(arguments: argparse.Namespace, figures: Figures, driver: str) -> list[str]:
    """Gives the names of the parts that failed. One that measured nothing keeps its earlier figures."""
    start, logs = time.monotonic(), arguments.logs
    logs.mkdir(parents=True, exist_ok=True)
    parts = {name: part for name, part in PARTS.items() if name in arguments.parts}
    failed = []

    def seconds_until(since_start: float) -> float:
        return float(min(since_start, arguments.deadline)) - (time.monotonic() - start)

    with contextlib.ExitStack() as cleanup:
        compilers: dict[str, Process] = {}
        for name, part in parts.items():
            if part.compiles:
                # The kernels that are needed later yield to those that are needed sooner.
                command = [*command_of(part, arguments.programs), "--compile-only"]
                compilers[name] = Process(command, logs / f"{name}-compiling", niceness=3 * len(compilers))
                cleanup.callback(compilers[name].stop)
        for name, part in parts.items():
            if name in compilers:  # The part compiles whatever is then missing, or reports why it cannot.
                compilers[name].wait(seconds_until(MOST_COMPILING_SECONDS))
            began, seconds = time.monotonic() - start, min(part.most_seconds, seconds_until(math.inf))
            if seconds > 0:
                reading = run_part(part, arguments.programs, logs / name, seconds)
            else:
                reading = Reading("", failures=["the deadline came before its turn"])
            outcome = "failed" if reading.failures else "done"
            print(f"{name}: {outcome}, from {began:.0f} to {time.monotonic() - start:.0f} s", flush=True)
            if reading.failures:
                failed.append(name)
                del reading.failures[5:]  # A missing peer fails on every layer.
                print(*(f"  {failure}" for failure in reading.failures), sep="\n", flush=True)
            if reading.times:
                figures[name] = {"device": reading.device, "driver": driver} | dataclasses.asdict(reading)
                save(figures, arguments.results)
    return failed


def write(figures: Figures, page: Path) -> None:
    page.write_text(fill_page(page.read_text(), figures))
    if lines := speed_ups(figures):
        from plot import draw  # Here, so that a machine without matplotlib can still measure.

        draw(lines, page.with_name(PLOT))


def driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True).split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError):
        sys.exit("error: nvidia-smi finds no GPU to measure. --write-only needs none.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="measure only these")
    choice.add_argument("--write-only", action="store_true", help="measure nothing")
    parser.add_argument("--deadline", type=float, default=math.inf, help="seconds after which measuring ends")
    for option, default, meaning in (
        ("--programs", "build/benchmarks", "the folder of llama_block and tensorrt_plugins"),
        ("--logs", "build/figures", "the folder for all that each benchmark writes"),
        ("--results", "benchmarks/figures.json", "the saved figures"),
        ("--page", "docs/performance.md", "the page to write into"),
    ):
        parser.add_argument(option, type=Path, default=CHECKOUT / default, help=f"{meaning} ({default})")
    arguments = parser.parse_args()
    if not arguments.deadline > 0:
        parser.error("--deadline must be more than 0")
    if not arguments.results.parent.is_dir():
        parser.error(f"{arguments.results} must be in a folder that exists")
    if arguments.write_only and not arguments.results.exists():
        parser.error(f"{arguments.results} does not exist")
    arguments.programs = arguments.programs.resolve()  # A bare name would be looked up on the PATH.
    return arguments


def load(file: Path) -> Figures:
    try:
        figures = json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError:
        figures = None
    if not isinstance(figures, dict) or not figures.keys() <= PARTS.keys():
        raise ValueError(f"{file} was not saved by figures.py")
    return figures


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the benchmarks end too.
    try:
        figures = load(arguments.results)
        failed = [] if arguments.write_only else measure(arguments, figures, driver_version())
        write(figures, arguments.page)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("error: interrupted. The parts that had ended are saved.")
    if failed:
        sys.exit(
            f"error: see the logs in {arguments.logs}, and run this again with --parts {' '.join(failed)}"
        )


if __name__ == "__main__":
    main()
