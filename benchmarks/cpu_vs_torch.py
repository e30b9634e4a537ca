"""Compares W4A16 on the CPU with PyTorch's dense fp32, on the four layers of a Llama 3 8B block.

Both use every core that this process may run on, and both read weights that are in no cache. Each time is the
median over rounds in which the two take turns, so that a change in the machine's load reaches both.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch  # type: ignore[import-not-found, unused-ignore]

ROTATED_BYTES = 256 << 20  # As in `garfish bench`.
SECONDS_PER_CASE = 0.2

Case = tuple[int, int, int]  # M, N, K


def time_garfish(program: Path, tokens: str) -> tuple[str, dict[Case, float]]:
    command = [str(program), "bench", "--device", "cpu", "--untuned", "--m", tokens, "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return report["device"], {(row["m"], row["n"], row["k"]): row["us"] for row in report["rows"]}


def time_torch(m: int, n: int, k: int) -> float:
    first = torch.randn(n, k)
    copies = [first, *(first.clone() for _ in range(math.ceil(ROTATED_BYTES / first.nbytes) - 1))]
    x = torch.randn(m, k)
    torch.nn.functional.linear(x, copies[-1])
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds) < SECONDS_PER_CASE:
        start = time.perf_counter()
        torch.nn.functional.linear(x, copies[len(seconds) % len(copies)])
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("garfish", type=Path, help="the garfish program")
    parser.add_argument("--m", default="1,16,128", help="numbers of tokens (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="COUNT")
    arguments = parser.parse_args()

    ours: dict[Case, list[float]] = defaultdict(list)
    theirs: dict[Case, list[float]] = defaultdict(list)
    for _ in range(arguments.rounds):
        try:
            device, times = time_garfish(arguments.garfish.resolve(), arguments.m)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"cannot run garfish bench: {error}")
        torch.set_num_threads(int(re.findall(r"(\d+) thread", device)[-1]))
        for case, us in times.items():
            ours[case].append(us)
            theirs[case].append(time_torch(*case))

    print(f"{device}; PyTorch {torch.__version__}; microseconds a call")
    print(f"{'M':>5} {'N x K':>14} {'W4A16':>10} {'fp32':>10} {'Speed-up':>9}")
    for m, n, k in sorted(ours):
        us, dense_us = statistics.median(ours[m, n, k]), statistics.median(theirs[m, n, k])
        print(f"{m:>5} {f'{n} x {k}':>14} {us:>10.0f} {dense_us:>10.0f} {dense_us / us:>8.2f}x")


if __name__ == "__main__":
    main()
