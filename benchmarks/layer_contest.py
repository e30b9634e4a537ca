"""Times libraries side by side on one layer, and checks their outputs."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from contenders import DEVICE, Contender, Library, Parts, Problem, Variant
from graph_timing import SHORTEST_REPLAY_US, Graph, time_in_turns

LEAST_COPIED_BYTES = 256 << 20
# About the best that a Hopper GPU does. These only decide how many calls a graph has.
LAUNCH_US, BYTES_PER_US, FLOPS_PER_US = 1.5, 3.5e6, 1000e6
ROUNDS = 4
CHECKED_ROWS = 32


def _copies_of(part: torch.Tensor, count: int) -> Parts:
    """In one allocation, each aligned as the allocator would."""
    spacing = (part.nbytes + -part.nbytes % 512) // part.itemsize
    copies: Parts = (
        part.new_empty_strided((count, *part.shape), (spacing, *part.stride())).copy_(part).unbind()
    )
    return copies


class _Entrant:
    """A contender with a copy of its weights for each call of a graph, so that no cache holds them."""

    def __init__(self, contender: Contender, problem: Problem) -> None:
        self.contender = contender
        count = self._calls(min(problem.token_counts))
        self.copies = list(zip(*(_copies_of(part, count) for part in contender.parts), strict=True))

    def _calls(self, tokens: int) -> int:
        size, flops = (
            sum(part.nbytes for part in self.contender.parts),
            2 * tokens * self.contender.weights.numel(),
        )
        call_us = LAUNCH_US + max(size / BYTES_PER_US, flops / FLOPS_PER_US)
        return math.ceil(max(LEAST_COPIED_BYTES / size, SHORTEST_REPLAY_US / call_us))

    def capture(self, variant: Variant, tokens: int, pool: object) -> Graph:
        calls = [partial(variant.multiply, parts) for parts in self.copies[: self._calls(tokens)]]
        calls[0]()
        return Graph(calls, pool)

    def check(self, x: torch.Tensor, graph: Graph) -> None:
        rows = torch.linspace(0, len(x) - 1, min(len(x), CHECKED_ROWS), device=x.device).long()
        expected, y = x.float()[rows] @ self.contender.weights.T, graph.result()
        error = float((y[rows].float() - expected).norm() / expected.norm())
        if not (y.isfinite().all() and error < self.contender.most_error):
            raise ValueError(f"its output is wrong, by {error:.1%} in the rows that were compared")


class Arena:
    """What lasts from layer to layer: the graphs' memory, and when the GPU will have rested."""

    def __init__(self) -> None:
        # PyTorch keeps a pool only as long as one of its graphs.
        self._keeper = Graph([partial(torch.zeros, 1, device=DEVICE)])
        self.pool = self._keeper.graph.pool()
        self._rested_at = 0.0

    def time(self, graphs: list[Graph]) -> list[float]:
        """The GPU first rests for as long as the last timing kept it busy."""
        time.sleep(max(self._rested_at - time.monotonic(), 0))
        start = time.monotonic()
        times = time_in_turns(graphs, ROUNDS)
        self._rested_at = 2 * time.monotonic() - start
        return times


class LayerContest:
    """A library that fails is reported by its name, and left out of that layer or that number of tokens."""

    def __init__(self, problem: Problem, arena: Arena, report_failure: Callable[[str, str], None]) -> None:
        self._problem, self._arena, self._report_failure = problem, arena, report_failure
        self._entrants: dict[str, _Entrant] = {}
        shape = (problem.outputs, problem.inputs)
        self._dense = torch.empty(shape, device=DEVICE, dtype=torch.bfloat16).normal_(0, 0.02)

    def enter(self, name: str, library: Library) -> None:
        with self._reporting_failure(name):
            self._entrants[name] = _Entrant(library.make(self._problem, self._dense), self._problem)

    def time(self, tokens: int) -> dict[str, Any]:
        """Each variant's microseconds by its name, and their "tactics"."""
        values = torch.randn(tokens, self._problem.inputs, device=DEVICE)
        variants: dict[str, Variant] = {}
        graphs: dict[Variant, Graph] = {}
        for name, entrant in self._entrants.items():
            with self._reporting_failure(name, f"at M = {tokens}, "):
                x = entrant.contender.round_input(values)
                own = entrant.contender.variants(x)
                variants |= own
                for variant in dict.fromkeys(own.values()):
                    graph = entrant.capture(variant, tokens, self._arena.pool)
                    entrant.check(x, graph)
                    graphs[variant] = graph
        times = dict(zip(graphs, self._arena.time(list(graphs.values())), strict=True))
        return {name: round(times[each], 2) for name, each in variants.items() if each in times} | {
            "tactics": {name: each.tactic for name, each in variants.items() if each.tactic}
        }

    @contextlib.contextmanager
    def _reporting_failure(self, name: str, where: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._report_failure(name, f"{where}{type(error).__name__}: {error}")
            torch.cuda.synchronize()  # Raises if a kernel has faulted, after which nothing can run.
