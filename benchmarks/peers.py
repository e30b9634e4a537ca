"""Times Garfish's W4A16 beside its peers on one GPU, in one run and by one method, and saves the times.

It needs PyTorch, and humming-kernels for that peer. Arguments that it does not know go to `garfish bench`.
"""

import argparse
import importlib.metadata
import itertools
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from peer_layers import PEERS, Peer

# The method is that of `garfish bench`.
ROTATED_BYTES = 256 << 20
SHORTEST_REPLAY_US = 1000
REST_SECONDS = 0.08

Row = dict[str, Any]


def replay(calls: Sequence[Callable[[], torch.Tensor]], replays: int) -> tuple[float, torch.Tensor]:
    """The median microseconds of a graph of the calls, and the last call's output."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls[:-1]:
            call()  # Its output is dropped, so that every call writes to the same memory, as Garfish's do.
        output = calls[-1]()
    output.fill_(math.nan)
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for end in ends:
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(
        start.elapsed_time(end) for start, end in itertools.pairwise(ends)
    ), output


def time_peer(peer: Peer, tokens: int) -> float:
    x = peer.round_input(torch.randn(tokens, peer.weights.shape[1], device="cuda"))
    copies = math.ceil(ROTATED_BYTES / sum(part.nbytes for part in peer.parts))
    period = [peer.bind(x, [part.clone() for part in peer.parts]) for _ in range(copies)]
    period[0]()  # Compiles and loads what it needs, which a capture cannot.
    time.sleep(REST_SECONDS)
    calls = period * math.ceil(SHORTEST_REPLAY_US / replay(period, 1)[0])
    us, y = replay(calls, 5)

    rows = torch.linspace(0, tokens - 1, min(tokens, 64), device="cuda").long()
    expected = x.float()[rows] @ peer.weights.T
    if not (y.isfinite().all() and (y[rows].float() - expected).norm() < 0.01 * expected.norm()):
        raise ValueError(f"its output for {tokens} tokens is wrong")
    return us / len(calls)


def add_peers(rows: list[Row]) -> None:
    """Adds each peer's time to the rows of one layer."""
    n, k = rows[0]["n"], rows[0]["k"]
    dense = 0.02 * torch.randn(n, k, device="cuda", dtype=torch.bfloat16)
    for name, make in PEERS.items():
        print(f"{n} x {k}, {name}", file=sys.stderr)
        try:
            peer = make(dense, [row["m"] for row in rows])
            for row in rows:
                if row["m"] <= peer.most_tokens:
                    row[name] = round(time_peer(peer, row["m"]), 2)
        except (ImportError, RuntimeError, ValueError) as error:
            print(f"{name} is left out: {error}", file=sys.stderr)


def installed_versions() -> dict[str, str]:
    found = {package.name: package.version for package in importlib.metadata.distributions()}
    return {name: found[name] for name in ("torch", "humming-kernels") if name in found}


def print_sums(rows: list[Row]) -> None:
    token_counts = sorted({row["m"] for row in rows})
    print(f"{'M':<20}", *(f"{tokens:>8}" for tokens in token_counts))
    for name in ("Garfish", "Garfish, chained", "cuBLASLt bf16", *PEERS):
        sums = [sum(row.get(name, math.nan) for row in rows if row["m"] == tokens) for tokens in token_counts]
        print(f"{name:<20}", *(f"{'-':>8}" if math.isnan(us) else f"{us:8.1f}" for us in sums))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("garfish", type=Path, help="the garfish program")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the JSON file to write")
    arguments, bench_arguments = parser.parse_known_args()
    command = [str(arguments.garfish.resolve()), "bench", "--device", "cuda", "--json", *bench_arguments]
    try:
        report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot run garfish bench: {error}")

    columns = {"Garfish": "us", "Garfish, chained": "chained_us", "cuBLASLt bf16": "cublas_us"}
    rows = [
        {key: row[key] for key in ("n", "k", "m", "tuned")}
        | {name: round(row[key], 2) for name, key in columns.items() if row[key] is not None}
        for row in report["rows"]
    ]
    torch.manual_seed(1)
    for _, layer in itertools.groupby(rows, lambda row: (row["n"], row["k"])):
        add_peers(list(layer))
    result = {"device": report["device"], "versions": installed_versions(), "rows": rows}
    arguments.output.write_text(json.dumps(result).replace(', {"n"', ',\n{"n"').replace("[{", "[\n{") + "\n")
    print_sums(rows)


if __name__ == "__main__":
    main()
