"""Counting the control plane's messages and bytes in a job of 1,024 ranks.

The store runs on Unix sockets. The overlay would need 27,000 descriptors, so its messages go through a queue.
"""

import collections
import contextlib
import json
import resource
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from distcore.agreement import deadlock
from distcore.agreement.description import describe
from distcore.control import connection, faults, listener, membership, monitor
from distcore.control.faults import Status
from distcore.control.listener import Endpoint
from distcore.control.overlay import neighbours_of, pack_ranks
from distcore.control.store import Store

pytestmark = pytest.mark.timeout(300)

SIZE = 1024
DEGREE = len(neighbours_of(0, SIZE))
SWEEP = SIZE * (DEGREE + 4)
"""The messages of one request to all: one on each connection, and a few hops for each reply."""
EVERYONE = tuple(range(SIZE))


def test_an_exchange_is_two_messages_a_rank_and_its_reply_is_encoded_once(monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    endpoint = Endpoint(f"distcore-test-{secrets.token_hex(8)}", "test")
    encoded, written, write = [], [], connection.Connection.write
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 3 * SIZE), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        pool = stack.enter_context(ThreadPoolExecutor(SIZE))
        monkeypatch.setattr(listener, "MAX_UNAUTHENTICATED", SIZE)  # Spare the callers their retries.
        stores = list(pool.map(lambda rank: Store(endpoint, rank, SIZE, 200), range(SIZE)))
        for store in stores:
            stack.callback(store.close)
        monkeypatch.setattr(monitor, "encode", lambda value: encoded.append(1) or connection.encode(value))
        monkeypatch.setattr(
            connection.Connection, "write", lambda *call: written.append(len(call[1])) or write(*call)
        )

        assert all(each == [None] * SIZE for each in pool.map(lambda store: store.exchange(None), stores))
        assert (len(encoded), len(written)) == (SIZE, 2 * (SIZE - 1))
        assert sum(written) < 50 * SIZE

        assert all(each == list(EVERYONE) for each in pool.map(lambda s: s.exchange(s.number), stores))
        assert (len(encoded), len(written)) == (2 * SIZE, 4 * (SIZE - 1))


class Job:
    """A `Membership` for each rank. The first sender delivers all messages, in the order of their sending."""

    def __init__(self, monkeypatch):
        self.statuses = [Status("all_reduce at train.py:52", "barrier at train.py:9", EVERYONE, 60.0)] * SIZE
        self.paused = set()
        self.messages = self.bytes = 0
        self.monitors, self._queue, self._delivering = [], collections.deque(), False
        monkeypatch.setattr(
            membership, "Monitor", lambda on_message, *_, **__: QueueMonitor(self, on_message)
        )
        monkeypatch.setattr(membership, "_BATCH_SECONDS", 0.0)
        self.ranks = [
            membership.Membership(
                rank,
                dict.fromkeys(neighbours_of(rank, SIZE)),
                ["here"] * SIZE,
                lambda r=rank: self.statuses[r],
            )
            for rank in range(SIZE)
        ]

    def send(self, sender, peers, message):
        with self.at_once():
            for peer in peers:
                self.messages, self.bytes = self.messages + 1, self.bytes + len(message)
                self._queue.append((sender, peer, message))

    @contextlib.contextmanager
    def at_once(self):
        """Deliver what is sent in this scope only at its end."""
        was_delivering, self._delivering = self._delivering, True
        yield
        while self._queue and not was_delivering:
            sender, peer, message = self._queue.popleft()
            if peer not in self.paused:
                self.monitors[peer].on_message(sender, json.loads(message[4:]))
        self._delivering = was_delivering


class QueueMonitor:
    def __init__(self, job, on_message):
        self.job, self.on_message, self.rank, self.connections = job, on_message, len(job.monitors), {}
        self.add = self.connections.__setitem__
        job.monitors.append(self)

    def start(self, tick, interval):
        self.tick = tick

    def send(self, peers, value):
        assert set(peers) <= self.connections.keys()
        self.job.send(self.rank, peers, connection.encode(value))


@pytest.fixture
def job(monkeypatch):
    return Job(monkeypatch)


def test_a_poll_brings_each_status_to_the_asking_rank_alone(job):
    job.statuses[700] = Status("data.py:17")
    snapshot = job.ranks[5].poll(job.statuses[5])
    assert (len(snapshot.answers), snapshot.stragglers()) == (SIZE, [700])
    assert job.messages < SWEEP
    assert job.bytes < 70 * SWEEP


def test_a_paused_rank_hides_no_other(job):
    job.paused = {0, 1, 256}
    assert job.ranks[2].poll(job.statuses[2]).stragglers() == [0, 1, 256]
    assert job.messages < 2 * SWEEP


def test_of_all_ranks_that_wait_only_the_lowest_polls(job):
    job.statuses[0] = Status("data.py:17")
    polling = [rank for rank in EVERYONE[1:] if not job.ranks[rank].lower_neighbour_waits(lambda _: True)]
    assert (polling, job.messages) == ([1], SIZE * DEGREE)


def test_a_fault_crosses_each_connection_once(job):
    job.ranks[9].declare(fault := faults.Fault("Late.", list(EVERYONE[10:])))
    assert all(each.fault == fault for each in job.ranks)
    assert job.messages == SIZE * DEGREE
    assert job.bytes < 120 * job.messages


def test_departures_travel_in_batches(job):
    with job.at_once():
        for each in job.ranks:
            each.leave()
    for _ in range(10):
        with job.at_once():
            for each in job.monitors:
                each.tick()
    assert all(len(each.gone) == SIZE - 1 for each in job.ranks)
    assert job.ranks[0].gone[700] == Status("", "barrier at train.py:9", left=True)
    assert job.messages <= 6 * SIZE * DEGREE
    assert job.bytes < (50 + SIZE // 4) * job.messages  # A hexadecimal digit for every four ranks.


def test_a_deadlock_is_found_by_a_few_requests_to_all(job):
    """Rank 700 is slow at first, and then waits on another lane than the rest."""
    errors, aborted, searches, described = {}, threading.Event(), [], []

    def blocked(rank):
        if rank == 700:
            searches.append(job.messages)
            if len(searches) <= 3:
                return []
        return [
            deadlock.Blocked(int(rank == 700), pack_ranks(EVERYONE), 1.0, int(rank == 700), "train.py:52")
        ]

    def spell(rank):
        described.append(rank)
        return describe("start_all_reduce" if rank == 700 else "all_reduce").spelled_out()

    for rank, each in enumerate(job.ranks):
        each.requests.handlers |= {
            deadlock.BLOCKED: lambda _, rank=rank: blocked(rank),
            deadlock.DESCRIBE: lambda _, rank=rank: spell(rank),
            deadlock.FAIL: lambda text, rank=rank: errors.__setitem__(rank, text),
            deadlock.ABORT: lambda _: len(errors) == SIZE and aborted.set(),
        }
    with contextlib.closing(deadlock.DeadlockDetector(job.ranks[0].requests)):
        assert aborted.wait(200)
    assert searches[2] - searches[1] < 10  # Only the straggler is asked again.
    assert sorted(described) == [0, 700]
    assert "0-699, 701-1023  all_reduce" in errors[512]
    assert job.messages < 5 * SWEEP
    assert job.bytes < 200 * job.messages
