"""Times calls in CUDA graphs, by the method that docs/performance.md describes."""

import functools
import importlib.metadata
import importlib.util
import itertools
import math
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

SHORTEST_REPLAY_US = 1000

Call = Callable[[], torch.Tensor]


class Graph:
    """Calls that run back to back. Each must have run before, since a capture cannot compile or load code."""

    def __init__(self, calls: Sequence[Call], pool: object = None) -> None:
        self.calls, self.graph = len(calls), torch.cuda.CUDAGraph()
        # torch.cuda.graph would also empty the allocator's cache, which takes longer than the timing.
        with torch.cuda.stream(_capturing_stream()):
            self.graph.capture_begin(pool)
            try:
                for call in calls[:-1]:
                    call()  # Its output is dropped, so that every call writes to the same memory.
                self.output = calls[-1]()
            finally:
                self.graph.capture_end()

    def result(self) -> torch.Tensor:
        """Replays it, and gives the last call's output. Any graph of the same pool may overwrite that."""
        self.output.fill_(math.nan)
        self.graph.replay()
        return self.output


@functools.cache
def _capturing_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def time_in_turns(graphs: Sequence[Graph], rounds: int) -> list[float]:
    """Each graph's median microseconds for a call.

    Clocks sag under load, so every other round goes backwards. The host enqueues all replays without waiting.
    """
    turns = [graph for index in range(rounds) for graph in (graphs[::-1] if index % 2 else graphs)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(turns) + 1)]
    events[0].record()
    for graph, end in zip(turns, events[1:], strict=True):
        graph.graph.replay()
        end.record()
    torch.cuda.synchronize()
    times: dict[Graph, list[float]] = {graph: [] for graph in graphs}
    for graph, (start, end) in zip(turns, itertools.pairwise(events), strict=True):
        times[graph].append(1000 * start.elapsed_time(end) / graph.calls)
    return [statistics.median(times[graph]) for graph in graphs]


def describe_machine() -> dict[str, Any]:
    """The start of a file of results."""
    # Of two packages with one name, the first is the one that gets imported.
    found = {each.name: each.version for each in reversed(list(importlib.metadata.distributions()))}
    packages: list[str] = ["torch", "humming-kernels", "vllm"]
    versions = {name: found[name] for name in packages if name in found}
    # vLLM's copy of DeepGEMM has no metadata, and importing it is slow.
    if (package := importlib.util.find_spec("deep_gemm")) and package.origin:
        for version in re.findall(r"__version__ = ['\"](.+)['\"]", Path(package.origin).read_text()):
            versions["deep_gemm"] = version
    return {"device": torch.cuda.get_device_name(), "versions": versions}
