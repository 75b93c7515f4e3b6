import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import distcore as dc
from distcore.cluster.rendezvous import Rendezvous
from distcore.watch import neighbours
from distcore.watch.board import Board
from distcore.watch.faults import Roll, Status

SIZE = 20


@pytest.mark.parametrize("size", [2, 3, 15, 17, 18, 100, 1000])
def test_links_are_mutual_and_few(size):
    linked = [neighbours.neighbours_of(rank, size) for rank in range(size)]
    assert all(rank in linked[other] for rank in range(size) for other in linked[rank])
    assert min(size - 1, 16) <= len(linked[0]) <= 28


@pytest.fixture
def boards():
    """A job in which not all ranks are neighbours."""
    address, found = dc.Address.free(), {}
    assert 10 not in neighbours.neighbours_of(0, SIZE)

    def join(rank):
        cluster = dc.Cluster(rank=rank, world_size=SIZE, coordinator=address)
        with contextlib.closing(Rendezvous(cluster, 120)) as rendezvous:
            found[rank] = Board(rank, *neighbours.connect(rendezvous), lambda: Status(f"line {rank}"))

    try:
        with ThreadPoolExecutor(SIZE) as pool:
            list(pool.map(join, range(SIZE)))
        yield found
    finally:
        for board in found.values():
            board.close()


def test_news_reaches_ranks_that_are_no_neighbours(boards):
    boards[10].leave()
    boards.pop(10).close()
    boards[0].await_news(lambda: boards[0].gone, 60)
    assert (boards[0].gone, boards[0].fault) == ({10: Status("line 10", left=True)}, None)

    # On a crowded machine an answer can miss one roll call.
    rolls = (boards[0].call_roll(Status("barrier", awaited=())) for _ in range(20))
    roll = next(each for each in rolls if len(each.answers) == SIZE)
    assert [roll.answers[rank].place for rank in range(1, SIZE)] == [f"line {n}" for n in range(1, SIZE)]
    assert roll.late() == [*range(1, 10), *range(11, SIZE)]

    boards.pop(9).close()
    for board in boards.values():
        board.await_news(lambda: False, 60)
        assert board.fault.text.startswith("Rank 9 has died")


def test_a_diagnosis_stays_short_in_a_large_job():
    answers = dict(zip(range(5000), (Status(f"train.py:{n}") for n in itertools.count()), strict=False))
    fault = Roll(0, 6000, {**answers, 0: Status("barrier", awaited=())}).verdict(600)
    assert fault.text.startswith("Ranks 1, 2, 3, 4, 5, 6, 7, 8 and 5991 more did not arrive in time.")
    assert len(fault.text) < 1000
    assert isinstance(fault.error(), dc.CommunicationTimeoutError)
