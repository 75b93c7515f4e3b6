import contextlib
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from launching import output_of

import distcore as dc
from distcore.control.listener import Endpoint, connect
from distcore.control.store import RankStore


@pytest.fixture
def rank():
    """Starts a rank, on a thread, that joins and then exchanges ten times its number."""
    address = dc.Address.free()

    def work(number, size, timeout, token, leave):
        cluster = dc.Cluster(rank=number, world_size=size, coordinator=address)
        with contextlib.closing(RankStore(cluster, timeout, token)) as store:
            return None if leave else store.exchange(10 * number)

    with ThreadPoolExecutor(8) as pool:

        def start(number, size, timeout=30, token="secret", leave=False):
            return pool.submit(work, number, size, timeout, token, leave)

        start.address = address
        yield start


def test_ranks_may_start_in_any_order(rank):
    assert [future.result() for future in [rank(2, 3), rank(1, 3), rank(0, 3)]] == [[0, 10, 20]] * 3


LIMITED = """
import os, resource, sys
import distcore as dc
from distcore.control.listener import Endpoint
from distcore.control.store import Store

SIZE, endpoint = 48, Endpoint(dc.Address.free(), "test")
for rank in range(1, SIZE):
    if not os.fork():
        try:
            Store(endpoint, rank, SIZE, int(sys.argv[2])).reduce(rank, len)
        finally:
            os._exit(0)
resource.setrlimit(resource.RLIMIT_NOFILE, (32, int(sys.argv[1])))
try:
    print(Store(endpoint, 0, SIZE, 60).reduce(0, lambda ranks: sum(ranks.values())))
except dc.ClusterError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("hard_limit", "patience", "said"),
    [
        (256, 60, str(sum(range(48)))),
        (40, 0, "only 40 files. Raise the hard limit (`ulimit -Hn`) to at least 112"),
    ],
)
def test_rank_0_raises_its_limit_of_open_files_or_says_what_it_needs(hard_limit, patience, said):
    assert said in output_of(sys.executable, "-c", LIMITED, str(hard_limit), str(patience), timeout=90)


def test_a_rank_may_start_again_while_the_others_are_awaited(rank):
    first = rank(0, 3)
    connect(Endpoint(rank.address, "ranks", "secret"), [1, 3], time.monotonic() + 30).close()
    again = connect(Endpoint(rank.address, "ranks", "secret"), [1, 3], time.monotonic() + 30)
    with contextlib.closing(again):
        again.send(["value", 10], 30)
        assert rank(2, 3).result() == first.result() == [0, 10, 20]


def test_everyone_learns_who_is_missing(rank):
    for future in [rank(0, 3, timeout=2), rank(1, 3)]:
        with pytest.raises(dc.CommunicationTimeoutError, match="Rank 2 did not join"):
            future.result()


def test_a_missing_coordinator_is_named(rank):
    with pytest.raises(dc.CommunicationTimeoutError, match=f"Rank 0 did not answer at {rank.address}"):
        rank(1, 2, timeout=0.1).result()


def test_everyone_learns_who_left(rank):
    *staying, _ = rank(0, 3), rank(1, 3), rank(2, 3, leave=True)
    for future in staying:
        with pytest.raises(dc.CommunicationError, match="Rank 2 has left"):
            future.result()


@pytest.mark.parametrize(
    ("others", "message"), [([(1, 3), (1, 3)], "claim to be rank 1"), ([(1, 2)], "expects 2")]
)
def test_ranks_that_contradict_each_other(rank, others, message):
    for future in [rank(0, 3), *(rank(*other) for other in others)]:
        with pytest.raises(dc.CommunicationError, match=message):
            future.result()


def test_other_programs_on_the_port_do_not_disturb_the_job(rank):
    first = rank(0, 2)
    with pytest.raises(dc.CommunicationError, match="another job"):
        rank(1, 2, token="other").result()
    for junk in (b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\2{}", b"\0\0\x0f\xa0" + b"[" * 4000, b""):
        with socket.create_connection((rank.address.host, rank.address.port)) as other:
            other.sendall(junk)
            time.sleep(0.01)
    assert rank(1, 2).result() == first.result() == [0, 10]


def test_a_port_in_use_is_named(rank):
    with (
        socket.create_server((rank.address.host, rank.address.port)),
        pytest.raises(dc.ClusterError, match="listen"),
    ):
        rank(0, 2).result()
