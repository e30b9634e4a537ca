"""Times Garfish beside its peers on one GPU, in one run and by one method, and saves the times.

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
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peer_layers import HUMMING_WEIGHTS, Call, MakePeer, Peer, peers_of

# The method is that of `garfish bench`.
LEAST_COPIED_BYTES = 256 << 20
SHORTEST_REPLAY_US = 1000
REST_SECONDS = 0.08

COLUMNS = {"Garfish": "us", "Garfish, chained": "chained_us", "cuBLASLt bf16": "cublas_us"}

Row = dict[str, Any]


def replay(calls: Sequence[Call], replays: int) -> tuple[float, torch.Tensor]:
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

    def bind_copies(count: int) -> list[Call]:
        return [peer.bind(x, [part.clone() for part in peer.parts]) for _ in range(count)]

    calls = bind_copies(math.ceil(LEAST_COPIED_BYTES / sum(part.nbytes for part in peer.parts)))
    calls[0]()  # Compiles and loads what it needs, which a capture cannot.
    calls += bind_copies(int(len(calls) * SHORTEST_REPLAY_US / replay(calls, 3)[0]) + 1 - len(calls))
    time.sleep(REST_SECONDS)
    us, y = replay(calls, 5)

    rows = torch.linspace(0, tokens - 1, min(tokens, 64), device="cuda").long()
    expected = x.float()[rows] @ peer.weights.T
    if not (y.isfinite().all() and (y[rows].float() - expected).norm() < 0.01 * expected.norm()):
        raise ValueError(f"its output for {tokens} tokens is wrong")
    return us / len(calls)


def add_peers(rows: list[Row], peers: dict[str, MakePeer]) -> None:
    """Adds each peer's time to the rows of one layer."""
    n, k = rows[0]["n"], rows[0]["k"]
    dense = 0.02 * torch.randn(n, k, device="cuda", dtype=torch.bfloat16)
    for name, make in peers.items():
        print(f"{n} x {k}, {name}", file=sys.stderr)
        try:
            peer = make(dense, [row["m"] for row in rows])
            for row in rows:
                if peer.takes(row["m"]):
                    row[name] = round(time_peer(peer, row["m"]), 2)
        except (AssertionError, ImportError, RuntimeError, ValueError) as error:
            print(f"{name} is left out: {error}", file=sys.stderr)


def installed_versions() -> dict[str, str]:
    packages = reversed(
        list(importlib.metadata.distributions())
    )  # Of two with one name, the first is imported.
    found = {package.name: package.version for package in packages}
    return {name: found[name] for name in ("torch", "humming-kernels", "vllm") if name in found}


def print_sums(rows: list[Row], names: list[str]) -> None:
    token_counts = sorted({row["m"] for row in rows})
    print(f"{'M':<20}", *(f"{tokens:>8}" for tokens in token_counts))
    for name in names:
        sums = [sum(row.get(name, math.nan) for row in rows if row["m"] == tokens) for tokens in token_counts]
        print(f"{name:<20}", *(f"{'-':>8}" if math.isnan(us) else f"{us:8.1f}" for us in sums))


def time_garfish(command: list[str], runs: int) -> tuple[str, list[Row]]:
    """The GPU's name, and each layer's median times."""
    try:
        reports = [json.loads(subprocess.check_output(command)) for _ in range(runs)]
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot run garfish bench: {error}")
    return reports[0]["device"], [
        {key: rows[0][key] for key in ("n", "k", "m", "tuned")}
        | {
            name: round(statistics.median(row[key] for row in rows), 2)
            for name, key in COLUMNS.items()
            if rows[0][key] is not None
        }
        for rows in zip(*(report["rows"] for report in reports), strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("garfish", type=Path, help="the garfish program")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--scheme", choices=HUMMING_WEIGHTS, default="w4a16")
    parser.add_argument("--scale-per", choices=["output", "block", "tensor"], help="for the scheme fp8")
    parser.add_argument("--runs", type=int, choices=range(1, 10), default=1, help="of garfish bench")
    parser.add_argument("--peer", action="append", help="time only this peer; may be repeated")
    arguments, bench_arguments = parser.parse_known_args()
    if arguments.scale_per:
        bench_arguments += ["--scale-per", arguments.scale_per]
    peers = peers_of(arguments.scheme, arguments.scale_per or "output")
    if unknown := set(arguments.peer or []) - set(peers):
        parser.error(f"unknown peer {min(unknown)!r}; {arguments.scheme} has {list(peers)}")
    peers = {name: peers[name] for name in arguments.peer or peers}

    bench = [str(arguments.garfish.resolve()), "bench", "--device", "cuda", "--json"]
    device, rows = time_garfish([*bench, "--scheme", arguments.scheme, *bench_arguments], arguments.runs)
    torch.manual_seed(1)
    for _, layer in itertools.groupby(rows, lambda row: (row["n"], row["k"])):
        add_peers(list(layer), peers)
    result = {"device": device, "versions": installed_versions(), "runs": arguments.runs, "rows": rows}
    arguments.output.write_text(json.dumps(result).replace(', {"n"', ',\n{"n"').replace("[{", "[\n{") + "\n")
    print_sums(rows, [*COLUMNS, *peers])


if __name__ == "__main__":
    main()
