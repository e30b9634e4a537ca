"""Layers that are split along their inputs over the ranks of a `torch.distributed` group."""

import functools
import itertools
import time
import weakref
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from garfish import _core
from garfish._core import Scheme, Weights
from garfish.torch._dispatch import define
from garfish.torch._linear import DEFAULT_SCHEME, Linear, weights_of
from garfish.torch._operator import fake, run

# An operator cannot take an object, so it takes a name.
_communicators: "weakref.WeakValueDictionary[str, Communicator]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _wait(work: dist.Work, seconds: float) -> None:
    """Polls, since Ctrl-C cannot interrupt `work.wait`."""
    start = time.monotonic()
    while not work.is_completed():
        waited = time.monotonic() - start
        if waited > seconds:
            raise TimeoutError(f"another rank did not answer within {round(1000 * seconds)} ms")
        time.sleep(min(waited / 16, 0.005))
    work.wait()  # It raises what went wrong.


def _all_gather(group: dist.ProcessGroup, device: torch.device, own: bytes, seconds: float) -> list[bytes]:
    message = torch.frombuffer(bytearray(own), dtype=torch.uint8).to(device)
    messages = [bytearray(len(own)) for _ in range(group.size())]
    gathered = [torch.empty_like(message) for _ in messages]
    _wait(dist.all_gather(gathered, message, group, async_op=True), seconds)
    for each, tensor in zip(messages, gathered, strict=True):
        torch.frombuffer(each, dtype=torch.uint8).copy_(tensor)
    return [bytes(each) for each in messages]


class Communicator(_core.Communicator):
    """A `garfish.Communicator` for the ranks of a process group, which any number of layers may share."""

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        device: torch.device | str,
        max_tokens: int,
        max_outputs: int,
        **options: Any,  # noqa: ANN401
    ) -> None:
        """Every rank of `group`, or of the default group, calls this. The rest is as in the base class."""
        group = group or dist.group.WORLD
        if group is None or dist.get_rank(group) < 0:
            raise ValueError("group must be a process group that holds this process; see init_process_group")
        order = torch.zeros(1, dtype=torch.uint8, device=device)
        carrier = torch.device("cpu") if "cpu:" in dist.get_backend_config(group) else order.device
        ranks = _core.Group(group.rank(), group.size(), functools.partial(_all_gather, group, carrier))
        super().__init__(ranks, str(order.device), max_tokens, max_outputs, **options)

        # Each call claims to change this tensor. A compiler can then neither drop calls nor reorder them,
        # which it might do differently on each rank.
        self._order = order
        torch._dynamo.mark_static_address(order)
        self._name = f"communicator {next(_numbers)}"
        _communicators[self._name] = self

    def __deepcopy__(self, memo: object) -> "Communicator":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator belongs to running processes; save its layers with state_dict")


def _run_and_sum(
    x: torch.Tensor,
    packed: torch.Tensor,
    description: str,
    residual: torch.Tensor | None,
    communicator: str,
    order: torch.Tensor,
) -> torch.Tensor:
    if (found := _communicators.get(communicator)) is None:
        raise ValueError(f"this process has no {communicator!r}")
    return run(x, packed, description, residual, call=found.forward)


row_parallel_linear = define(
    "row_parallel_linear(Tensor x, Tensor packed, str description, Tensor? residual,"
    " str communicator, Tensor(a!) order) -> Tensor",
    _run_and_sum,
    lambda x, packed, description, residual, *_: fake(x, packed, description, residual),
)


class RowParallelLinear(Linear):
    """One rank's share of a layer's inputs. It takes those columns of x, and returns the whole result."""

    def __init__(
        self, shard: Weights, dtype: torch.dtype, communicator: Communicator, *, batch_invariant: bool = False
    ) -> None:
        """Packs this rank's shard or slice along the inputs, on the communicator's device."""
        if not isinstance(communicator, Communicator):
            raise TypeError(f"communicator is {communicator!r} but must be a garfish.torch.Communicator")
        super().__init__(shard, dtype, communicator.device, batch_invariant=batch_invariant)
        self.communicator = communicator

    @classmethod
    def from_linear(  # type: ignore[override]
        cls,
        dense: torch.nn.Linear,
        communicator: Communicator,
        scheme: Scheme | str = DEFAULT_SCHEME,
        *,
        method: str = "search",
        batch_invariant: bool = False,
    ) -> "RowParallelLinear":
        """Quantizes the whole of `dense`, which is the same on every rank, and keeps this rank's shard."""
        shard = weights_of(dense, scheme, method).shard("inputs", communicator.rank, communicator.ranks)
        return cls(shard, dense.weight.dtype, communicator, batch_invariant=batch_invariant)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rank {self.communicator.rank} of {self.communicator.ranks}"

    def _multiply(
        self, x: torch.Tensor, *, residual: torch.Tensor | None = None, **options: object
    ) -> torch.Tensor:
        if options:
            raise ValueError(f"a row-parallel layer takes a residual, but no {next(iter(options))}")
        communicator, description = self.communicator, self._operator.description
        return row_parallel_linear(
            x, self.packed, description, residual, communicator._name, communicator._order
        )
