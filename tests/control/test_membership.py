"""Faults, departures and polls over real sockets, with a thread for each rank."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import distcore as dc
from distcore.control.faults import Snapshot, Status
from distcore.control.membership import Membership
from distcore.control.messenger import Messenger
from distcore.control.overlay import connect_neighbours, neighbours_of
from distcore.control.store import RankStore

SIZE = 20


@pytest.mark.parametrize("size", [2, 3, 15, 17, 18, 100, 1000])
def test_neighbours_are_mutual_and_few(size):
    linked = [neighbours_of(rank, size) for rank in range(size)]
    assert all(rank in linked[other] for rank in range(size) for other in linked[rank])
    assert min(size - 1, 16) <= len(linked[0]) <= 28


@pytest.fixture
def ranks():
    """A job in which not all ranks are neighbours."""
    address, found = dc.Address.free(), {}
    assert 10 not in neighbours_of(0, SIZE)

    def join(rank):
        cluster = dc.Cluster(rank=rank, world_size=SIZE, coordinator=address)
        with (
            contextlib.closing(RankStore(cluster, 120)) as store,
            contextlib.closing(Messenger(store, 120)) as messenger,
        ):
            status = Status(f"line {rank}", f"barrier {rank}")
            found[rank] = Membership(rank, connect_neighbours(messenger), ["here"] * SIZE, lambda: status)

    try:
        with ThreadPoolExecutor(SIZE) as pool:
            list(pool.map(join, range(SIZE)))
        yield found
    finally:
        for membership in found.values():
            membership.close()


def test_news_reaches_ranks_that_are_no_neighbours(ranks):
    ranks[10].leave()
    ranks.pop(10).close()
    ranks[0].wait_until(lambda: ranks[0].gone, 60)
    assert (ranks[0].gone, ranks[0].fault) == ({10: Status("", "barrier 10", left=True)}, None)

    # On a crowded machine an answer can miss one poll.
    snapshots = (ranks[0].poll(Status("barrier", awaited=())) for _ in range(20))
    snapshot = next(each for each in snapshots if len(each.answers) == SIZE)
    assert snapshot.stragglers() == [*range(1, 10), *range(11, SIZE)]
    assert all(snapshot.answers[rank].place == f"line {rank}" for rank in snapshot.stragglers())

    ranks.pop(9).close()
    for membership in ranks.values():
        membership.wait_until(lambda: False, 60)
        assert membership.fault.text.startswith("Rank 9 has died")


def test_a_diagnosis_stays_short_in_a_large_job():
    answers = dict(zip(range(5000), (Status(f"train.py:{n}") for n in itertools.count()), strict=False))
    fault = Snapshot(0, 6000, {**answers, 0: Status("barrier", awaited=())}).timeout_fault(600)
    assert fault.text.startswith("Ranks 1, 2, 3, 4, 5, 6, 7, 8 and 5991 more did not arrive in time.")
    assert len(fault.text) < 1000
    assert isinstance(fault.error(), dc.CommunicationTimeoutError)
