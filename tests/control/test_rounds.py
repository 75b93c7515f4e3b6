"""Rounds over real sockets, with a thread for each rank."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from distcore.cluster.address import Address
from distcore.control.checks.rounds import SocketRounds
from distcore.control.listener import Endpoint
from distcore.control.messenger import Messenger
from distcore.control.store import Store
from distcore.errors import CommunicationError, CommunicationTimeoutError


def on_all(size, work, timeout=60.0):
    barrier, endpoint = threading.Barrier(size, timeout=60), Endpoint(Address.free(), "test")

    def run(rank):
        with contextlib.closing(Store(endpoint, rank, size, 60)) as store:
            messenger = Messenger(store, timeout)
        try:
            return work(rank, messenger, SocketRounds(messenger, range(size), 0))
        finally:
            barrier.wait()
            messenger.close()

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@pytest.mark.parametrize("size", [2, 4, 5, 17])
def test_every_member_learns_of_any_one_that_differs(size):
    def work(rank, messenger, rounds):
        verdicts = [rounds.agree(int(rank == odd), "call", 0) for odd in range(size + 1)]
        return verdicts, rounds.gather(-rank)

    everyone = [-rank for rank in range(size)]
    assert on_all(size, work) == [([False] * size + [True], everyone) for rank in range(size)]


def test_a_member_that_stays_away_is_named():
    def work(rank, messenger, rounds):
        if rank == 0:
            with pytest.raises(CommunicationTimeoutError, match=r"waited 0\.2 s for rank 1"):
                rounds.agree(0, "call", 0)

    on_all(2, work, timeout=0.2)


def test_a_member_that_gives_up_is_named_at_once():
    def work(rank, messenger, rounds):
        assert rounds.agree(0, "call", 0)
        if rank:
            messenger.close_channel(0)
        else:
            with pytest.raises(CommunicationError, match="Rank 1 died, left or gave up"):
                rounds.agree(0, "call", 0)

    on_all(2, work)
