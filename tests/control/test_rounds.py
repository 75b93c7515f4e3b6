"""Rounds over real sockets, with a thread for each rank."""

import collections
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from distcore.cluster.address import Address
from distcore.control import store as stores
from distcore.control.checks.rounds import SocketRounds
from distcore.control.connection import Connection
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


@pytest.mark.parametrize("size", [2, 4, 6, 16, 23])
def test_a_sum_counts_every_term_once(size):
    def work(rank, messenger, rounds):
        term = rank**3 if rank else -sum(each**3 for each in range(size))
        verdicts = [rounds.cancel(7, "call", term + (rank == odd)) for odd in range(size + 1)]
        return verdicts, rounds.cancel(7, "call", 0) if rank else rounds.agree(7, "call", 0)

    assert on_all(size, work) == size * [([False] * size + [True], False)]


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


def test_no_rank_sends_a_table_to_more_than_four(monkeypatch):
    size, copies, write = 23, collections.Counter(), Connection.write
    barrier, endpoint = threading.Barrier(size, timeout=60), Endpoint(Address.free(), "test")

    def counted(connection, message, seconds):
        copies[threading.get_ident()] += len(message) > 15 * size
        write(connection, message, seconds)

    def run(rank):
        with (
            contextlib.closing(Store(endpoint, rank, size, 60)) as store,
            contextlib.closing(Messenger(store, 60)) as messenger,
        ):
            found = store.exchange(f"{rank:20}"), len(set(messenger.addresses)), store.exchange(True)
            barrier.wait()
        return found

    monkeypatch.setattr(stores, "_MOST_BYTES", 0)
    monkeypatch.setattr(Connection, "write", counted)
    with ThreadPoolExecutor(size) as pool:
        found = list(pool.map(run, range(size)))
    assert found == size * [([f"{rank:20}" for rank in range(size)], size, size * [True])]
    assert (max(copies.values()), copies.total()) == (2 * 4, 2 * (size - 1))
