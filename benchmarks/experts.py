#!/usr/bin/env python3
"""Times whole layers of experts, from ids to y, on Garfish and its peers in one run and by one method.

A time is the median of five replays of a CUDA graph, after a rest. Each call in it has a routing of its own,
and weights that have left the cache. It needs a GPU and Garfish, and vLLM and Humming for the peers.
"""

import argparse
import itertools
import json
import math
import statistics
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from graph_timing import SHORTEST_REPLAY_US, Graph, describe_machine, time_in_turns
from peer_experts import PEERS, Forward, Parts
from random_experts import FORMATS, MODELS, Layer, Routing, random_routing
from turns import Measure, in_turns

DEVICE = "cuda:0"
COLD_BYTES = 512 << 20  # Of other weights, which are read before any are read again.
BYTES_PER_US, FLOPS_PER_US = 3.1e6, 1500e6  # An H100's best. They only decide how many calls a graph has.
REST_SECONDS = 0.08
CHECKED_ROWS = 64
MOST_ERROR = {"int4": 0.015, "mxfp4": 0.015, "fp8": 0.07}  # FP8 rounds the activations too, twice.

Row = dict[str, Any]


@dataclass(frozen=True)
class Case:
    model: str
    format: str
    peer: str
    token_counts: Sequence[int]


class Point:
    """The calls of one graph, which are the same for every peer."""

    expected: torch.Tensor

    def __init__(self, layer: Layer, tokens: int) -> None:
        self.tokens = tokens
        shape, generator = layer.shape, torch.Generator().manual_seed(tokens)
        draw = partial(random_routing, shape, tokens, generator)
        expert_weights = 3 * shape.hidden * shape.width
        touched = [
            len(draw().ids.unique()) * expert_weights * layer.format.bytes_per_weight for _ in range(8)
        ]
        self.copies = 1 + math.ceil(COLD_BYTES / min(touched))
        flops = 2 * tokens * shape.top_k * expert_weights
        least_us = max(statistics.mean(touched) / BYTES_PER_US, flops / FLOPS_PER_US)
        # With few tokens, calls differ in how many experts they touch, and it takes many to even that out.
        least_calls = max(SHORTEST_REPLAY_US / least_us, 16 if tokens <= 16 else 2)
        calls = self.copies * math.ceil(least_calls / self.copies)
        ids, weights = (
            torch.stack(each).to(DEVICE) for each in zip(*(draw() for _ in range(calls)), strict=True)
        )
        # Copies are aligned as an engine's would be, which Triton's kernels are compiled for.
        self.routings = [Routing(a.clone(), b.clone()) for a, b in zip(ids, weights, strict=True)]
        self.x = torch.randn(tokens, shape.hidden, generator=generator).to(DEVICE, torch.bfloat16)
        self.rows = torch.linspace(0, tokens - 1, min(tokens, CHECKED_ROWS), device=DEVICE).long()

    def error_of(self, y: torch.Tensor) -> float:
        """That of the last call's result."""
        difference = y[self.rows].float() - self.expected
        return float(difference.norm() / self.expected.norm()) if y.isfinite().all() else math.inf


def add_expectations(layer: Layer, points: Sequence[Point]) -> None:
    """For all points at once, since that expands each expert only once."""
    checked = [[each[point.rows] for each in (point.x, *point.routings[-1])] for point in points]
    x, ids, weights = map(torch.cat, zip(*checked, strict=True))
    results = layer.expected(x, Routing(ids, weights)).split([len(point.rows) for point in points])
    for point, expected in zip(points, results, strict=True):
        point.expected = expected


def time_point(point: Point, forward: Forward, copies: Sequence[Parts], most_error: float) -> Row:
    turns = zip(itertools.cycle(copies[: point.copies]), point.routings)
    torch.cuda.empty_cache()  # Frees the last graph's memory.
    graph = Graph([partial(forward, parts, point.x, routing) for parts, routing in turns])
    time.sleep(REST_SECONDS)
    y = graph.result()
    (us,) = time_in_turns([graph], 5)
    if not (error := point.error_of(y)) < most_error:
        return {"failure": f"its result is {error:.1%} off"}
    return {"us": round(us, 2), "error": round(error, 4)}


def prepare(case: Case) -> Measure:
    torch.set_num_threads(1)
    layer = Layer(MODELS[case.model], case.format, DEVICE)
    points = [Point(layer, tokens) for tokens in case.token_counts]
    add_expectations(layer, points)
    peer = PEERS[case.peer][0](layer, case.token_counts)
    del layer.up, layer.down  # All cases share the GPU's memory.
    rows, ready = [], []
    for point in points:
        for variant, forward in peer.variants(point.tokens).items():
            rows.append({"m": point.tokens, "variant": variant})
            try:
                forward(peer.parts, point.x, point.routings[0])  # Compiles and loads, which a capture cannot.
                ready.append((rows[-1], point, forward))
            except Exception as error:
                traceback.print_exc()
                rows[-1]["failure"] = repr(error)[:200]
        torch.cuda.empty_cache()
    torch.cuda.synchronize()

    def measure() -> dict[str, Any]:
        copies = [[part.clone() for part in peer.parts] for _ in range(max(each.copies for each in points))]
        for row, point, forward in ready:
            row.update(time_point(point, forward, copies, MOST_ERROR[case.format]))
        copies.clear()
        torch.cuda.empty_cache()
        return {"rows": rows}

    return measure


def best_us(rows: Sequence[Row], tokens: int) -> float:
    return float(min((row["us"] for row in rows if row["m"] == tokens and "us" in row), default=math.nan))


def print_line(label: str, values: Sequence[float], digits: int = 1) -> None:
    cells = (f"{'-':>8}" if math.isnan(value) else f"{value:8.{digits}f}" for value in values)
    print(f"{label:<44}", *cells, flush=True)


def print_times(case: Case, rows: Sequence[Row]) -> None:
    """Those of the best variant, in microseconds."""
    times = [best_us(rows, tokens) for tokens in case.token_counts]
    print_line(f"{case.model} {case.format} {case.peer}", times)


def print_leads(rows: Sequence[Row], token_counts: Sequence[int]) -> None:
    def label(row: Row) -> str:
        return f"{row['model']} {row['format']}"

    print_line("The best peer's time over Garfish's", token_counts, 0)
    for name in dict.fromkeys(map(label, rows)):
        ours = [row for row in rows if label(row) == name and row["peer"] == "garfish"]
        theirs = [row for row in rows if label(row) == name and not row["peer"].startswith("garfish")]
        print_line(name, [best_us(theirs, tokens) / best_us(ours, tokens) for tokens in token_counts], 2)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=["4-bit", *FORMATS],
        default=["4-bit"],
        help="4-bit is the model's own",
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 64, 256, 1024, 4096])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--limit", type=float, default=600, help="seconds in which the peers must compile")
    parser.add_argument("--deadline", type=float, default=math.inf, help="seconds after which the run ends")
    parser.add_argument("-o", "--output", type=Path, help="the JSON file to write, with every variant")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    cases = [
        Case(model, name, peer, arguments.tokens)
        for choice in arguments.formats
        for model in arguments.models
        for name in [MODELS[model].four_bits if choice == "4-bit" else choice]
        for peer in arguments.peers
        if name in PEERS[peer][1] and FORMATS[name].divides(MODELS[model])
    ]
    rows: list[Row] = []
    failures: list[Row] = []
    report = describe_machine() | {"failures": failures, "rows": rows}
    print_line(str(report["device"]), arguments.tokens, 0)
    for case, result in in_turns(prepare, cases, arguments.limit, arguments.deadline):
        label, own = {"model": case.model, "format": case.format, "peer": case.peer}, result.get("rows", [])
        rows += [label | row for row in own if "us" in row]
        causes = [f"{row['variant']} at M = {row['m']}: {row['failure']}" for row in own if "failure" in row]
        print_times(case, own)
        for cause in [result["error"]] if "error" in result else causes:
            failures.append(label | {"cause": cause.strip()})
            print(f"  failed: {cause.strip()}", flush=True)
        if arguments.output:
            arguments.output.write_text(json.dumps(report).replace('{"model"', '\n{"model"') + "\n")
    print_leads(rows, arguments.tokens)
    if not rows:
        sys.exit("nothing was timed")
    if failures:
        sys.exit(1)


if __name__ == "__main__":
    main()
