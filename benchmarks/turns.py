"""Runs cases in processes that all prepare at once, and then measure one at a time on a quiet machine."""

import contextlib
import math
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

Case = TypeVar("Case")
Measure = Callable[[], dict[str, Any]]


def _serve(prepare: Callable[[Case], Measure], case: Case, parent: Connection) -> None:
    os.setpgrp()  # So that the processes which it starts end with it.
    os.dup2(2, 1)  # Standard output is for the results.
    try:
        measure = prepare(case)
        parent.send(None)
        parent.recv()
        parent.send(measure())
    except Exception as error:
        traceback.print_exc()
        parent.send({"error": repr(error)})
    parent.recv()


def _answer(child: Connection, deadline: float) -> dict[str, Any] | None:
    if not child.poll(max(deadline - time.monotonic(), 0)):
        return {"error": "it took too long"}
    try:
        answer: dict[str, Any] | None = child.recv()
    except (EOFError, ConnectionResetError):
        return {"error": "its process died"}
    return answer


def _end(process: BaseProcess) -> None:
    if process.pid is not None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def in_turns(
    prepare: Callable[[Case], Measure],
    cases: Sequence[Case],
    limit_seconds: float,
    total_seconds: float = math.inf,
) -> Iterator[tuple[Case, dict[str, Any]]]:
    """Yields each case with what its measuring function returns, or with its "error".

    The limit is for preparing them all, and for measuring each. Nothing outlasts the total.
    """
    end = time.monotonic() + total_seconds

    def next_deadline() -> float:
        return min(time.monotonic() + limit_seconds, end)

    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as cleanup:
        children, processes = [], []
        for case in cases:
            own, other = context.Pipe()
            processes.append(context.Process(target=_serve, args=(prepare, case, other)))
            processes[-1].start()
            cleanup.callback(_end, processes[-1])
            other.close()
            children.append(own)
        deadline, ready = next_deadline(), []
        for case, child, process in zip(cases, children, processes, strict=True):
            if (failure := _answer(child, deadline)) is None:
                ready.append((case, child, process))
            else:
                _end(process)
                yield case, failure
        for case, child, process in ready:
            with contextlib.suppress(BrokenPipeError):  # The answer then says that it died.
                child.send(None)
            result = _answer(child, next_deadline()) or {}
            if "error" in result:
                _end(process)  # It may still be running, or hold memory that the next one needs.
            yield case, result
