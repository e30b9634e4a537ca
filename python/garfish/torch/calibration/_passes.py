"""Runs a model's own `forward` on several batches in step, so that each block is needed only once.

Each batch has a thread, which stops before every block and is given that block's result. So whatever a model
computes between its blocks, or passes from one to the next, needs no code here. One thread runs at a time.
"""

import contextlib
import copy
import functools
import queue
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import Cache

_BATCH_TOKENS = 4096
_PROBE_TOKENS = 32


class Call(NamedTuple):
    block: torch.nn.Module
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def run(self) -> object:
        """It can be repeated, although some blocks add to their input in place, or fill a cache unasked."""
        first = [each.clone() if isinstance(each, torch.Tensor) else each for each in self.arguments[:1]]
        options = {
            key: copy.deepcopy(each) if isinstance(each, Cache) else each
            for key, each in self.options.items()
        }
        return self.block(*first, *self.arguments[1:], **options)


class _Abandoned(BaseException):
    """Unwinds a pass whose result is not needed. No model's code catches it."""


class _Pass(threading.Thread):
    """Within its context, `call` is that of the block before which it waits, or None at the model's end."""

    call: Call | None = None

    def __init__(self, forward: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self._forward = forward
        self._calls: queue.SimpleQueue[Call | Exception | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[object] = queue.SimpleQueue()

    def __enter__(self) -> "_Pass":
        self.start()
        self._wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._results.put(_Abandoned)
        self.join()

    def resume(self, result: object) -> None:
        self._results.put(result)
        self._wait()

    def _wait(self) -> None:
        call = self._calls.get()
        if isinstance(call, Exception):
            raise call
        self.call = call

    def run(self) -> None:
        try:
            with torch.no_grad(), contextlib.suppress(_Abandoned):
                self._forward()
        except Exception as error:
            self._calls.put(error)
        else:
            self._calls.put(None)

    def stop_before(self, call: Call) -> object:
        self._calls.put(call)
        if (result := self._results.get()) is _Abandoned:
            raise _Abandoned
        return result


@contextlib.contextmanager
def _stopping_before(blocks: Collection[torch.nn.Module]) -> Iterator[None]:
    """Makes passes stop before these modules. Any other thread runs them as usual."""

    def forward(block: torch.nn.Module, *arguments: object, **options: object) -> object:
        if isinstance(thread := threading.current_thread(), _Pass):
            return thread.stop_before(Call(block, arguments, options))
        return type(block).forward(block, *arguments, **options)

    for block in blocks:
        block.forward = functools.partial(forward, block)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


class Passes:
    """A probe of a few tokens, which shows how a block is built, and then two passes for each batch.

    One of those is for the dense model, and the other for the quantized one.
    """

    def __init__(self, passes: list[_Pass]) -> None:
        self._passes = passes

    def next_block(self) -> torch.nn.Module | None:
        blocks = {each.call.block if each.call else None for each in self._passes}
        if len(blocks) > 1:
            raise NotImplementedError("the model runs other blocks for some samples than for others")
        return blocks.pop()

    def calls(self) -> tuple[Call, list[Call], list[Call]]:
        """Those of that block: the probe's, the dense model's and the quantized model's."""
        probe, *calls = (each.call for each in self._passes if each.call)
        return probe, calls[: len(calls) // 2], calls[len(calls) // 2 :]

    def resume(self, results: Sequence[object]) -> None:
        """Takes the results of the calls, in that order."""
        for each, result in zip(self._passes, results, strict=True):
            each.resume(result)


@contextlib.contextmanager
def started_passes(
    forward: Callable[[torch.Tensor], object], blocks: Collection[torch.nn.Module], samples: torch.Tensor
) -> Iterator[Passes]:
    batches = samples.split(max(_BATCH_TOKENS // samples.shape[1], 1))
    with _stopping_before(blocks), contextlib.ExitStack() as threads:
        all_tokens = (samples[:1, :_PROBE_TOKENS], *batches, *batches)
        yield Passes([threads.enter_context(_Pass(functools.partial(forward, each))) for each in all_tokens])


class _Reached(BaseException):
    """Ends a block's call early, and holds the arguments of the module that it has reached."""


def arguments_of(module: torch.nn.Module, call: Call) -> tuple[Any, ...] | None:
    """What the call passes to a module in its block, if it reaches that. It runs no further."""

    def stop(_: torch.nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        raise _Reached(*arguments, *options.values())

    with module.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            call.run()
        except _Reached as reached:
            return reached.args
    return None


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)
