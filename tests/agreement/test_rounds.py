"""Rounds over real sockets, with a thread for each rank."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from distcore.agreement.post import Post
from distcore.agreement.rounds import SocketRounds
from distcore.cluster.address import LOOPBACK
from distcore.errors import CommunicationError, CommunicationTimeoutError


def on_all(size, work, timeout=60.0):
    barrier, posted = threading.Barrier(size, timeout=60), [None] * size

    def run(rank):
        def exchange(value):
            posted[rank] = value
            barrier.wait()
            values = list(posted)
            barrier.wait()
            return values

        post = Post(rank, LOOPBACK, exchange, timeout, lambda question: [rank, question])
        try:
            return work(rank, post, SocketRounds(post, range(size), rank, 0, timeout))
        finally:
            barrier.wait()
            post.close()

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@pytest.mark.parametrize("size", [2, 4, 5, 17])
def test_every_member_learns_of_any_one_that_differs(size):
    def work(rank, post, rounds):
        verdicts = [rounds.agree(int(rank == odd), "call", 0) for odd in range(size + 1)]
        return verdicts, rounds.gather(-rank), post.ask((rank + 1) % size, "?")

    everyone = [-rank for rank in range(size)]
    assert on_all(size, work) == [
        ([False] * size + [True], everyone, [(rank + 1) % size, "?"]) for rank in range(size)
    ]


def test_a_member_that_stays_away_is_named():
    def work(rank, post, rounds):
        if rank == 0:
            with pytest.raises(CommunicationTimeoutError, match=r"waited 0\.2 s for rank 1"):
                rounds.agree(0, "call", 0)

    on_all(2, work, timeout=0.2)


def test_a_member_that_gives_up_is_named_at_once():
    def work(rank, post, rounds):
        assert rounds.agree(0, "call", 0)
        if rank:
            post.hang_up(0)
        else:
            with pytest.raises(CommunicationError, match="Rank 1 died, left or gave up"):
                rounds.agree(0, "call", 0)

    on_all(2, work)
