"""The core's communicator, with ranks that are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from samples import gaussian

import garfish

RANKS = 3


def python_groups(ranks):
    barrier, messages = threading.Barrier(ranks), [b""] * ranks

    def group(rank):
        def all_gather(own, timeout_seconds):
            messages[rank] = own
            barrier.wait(timeout_seconds)
            gathered = list(messages)
            barrier.wait(timeout_seconds)
            return gathered

        return garfish.Group(rank, ranks, all_gather)

    return [group(rank) for rank in range(ranks)]


def on_ranks(groups, body):
    with ThreadPoolExecutor(len(groups)) as pool:
        return list(pool.map(lambda group: body(garfish.Communicator(group, "cpu", 8, 40)), groups))


@pytest.fixture(params=["threads", "directory", "python"])
def groups(request, tmp_path):
    if request.param == "directory":
        return [garfish.Group.in_directory(tmp_path / "group", rank, RANKS) for rank in range(RANKS)]
    return garfish.Group.of_threads(RANKS) if request.param == "threads" else python_groups(RANKS)


def test_every_rank_gets_the_sum_of_the_parts(groups):
    weights, x = garfish.quantize(gaussian(37, 384), bias=gaussian(37)), gaussian(2, 3, 384)

    def body(communicator):
        assert (communicator.ranks, communicator.device, communicator.transport) == (
            RANKS,
            "cpu",
            "all_gather",
        )
        layer = garfish.Linear(weights.shard("inputs", communicator.rank, RANKS), "f16")
        columns = np.split(x, RANKS, -1)[communicator.rank]
        part, in_place = np.asarray(layer(columns, alpha=2)), np.array(layer(columns, alpha=2))
        assert communicator.all_reduce(in_place, out=in_place) is in_place
        return part, [communicator.forward(layer, columns, alpha=2), communicator.all_reduce(part), in_place]

    parts, sums = zip(*on_ranks(groups, body), strict=True)
    expected = sum(part.astype("f4") for part in parts).astype("f2")
    np.testing.assert_array_equal(sums, np.broadcast_to(expected, (RANKS, 3, *expected.shape)))


def test_ranks_that_disagree_fail_for_good():
    def body(communicator):
        with pytest.raises(ValueError, match=r"made for at most \[8, 40\]"):
            communicator.all_reduce(gaussian(9, 40))
        with pytest.raises(RuntimeError, match="rank"):
            communicator.all_reduce(gaussian(1 + communicator.rank, 40))
        with pytest.raises(RuntimeError, match="the communicator has failed"):
            communicator.check()

    on_ranks(garfish.Group.of_threads(2), body)


def test_a_missing_rank_is_a_time_out():
    groups = garfish.Group.of_threads(2)
    with pytest.raises(RuntimeError, match="rank 1 did not answer within 50 ms"):
        garfish.Communicator(groups[0], "cpu", 8, 40, setup_timeout_seconds=0.05)


@pytest.mark.parametrize(
    ("all_gather", "message"),
    [
        (lambda own, _: 1 / 0, "raised ZeroDivisionError"),
        (lambda own, _: None, "must return a sequence of bytes"),
        (lambda own, _: [own], "one message for each rank"),
        (lambda own, _: [own, own + b"!"], "messages of different sizes"),
    ],
)
def test_a_faulty_all_gather_is_named(all_gather, message):
    group = garfish.Group(0, 2, all_gather)
    for expected in (message, "make a new group"):
        with pytest.raises(RuntimeError, match=expected):
            garfish.Communicator(group, "cpu", 8, 40)
