"""Counting the control plane's messages and bytes in a job of 1,024 ranks.

The store runs on sockets, and the overlay on a queue. tests/benchmarks/control.py counts in larger jobs.
"""

import contextlib
import json
import resource
import secrets
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
from simulated_ranks import Job

from distcore import CheckpointError
from distcore.checkpoint.store import CheckpointGroup
from distcore.checkpoint.termination import Poll
from distcore.control import connection, faults, listener, monitor
from distcore.control.checks import deadlock
from distcore.control.checks.description import describe
from distcore.control.faults import Status
from distcore.control.listener import Endpoint
from distcore.control.overlay import neighbours_of, pack_ranks
from distcore.control.store import Store, from_runs

pytestmark = pytest.mark.timeout(300)

SIZE = 1024
DEGREE = len(neighbours_of(0, SIZE))
SWEEP = SIZE * (DEGREE + 4)
"""The messages of one request to all: one on each connection, and a few hops for each reply."""
EVERYONE = tuple(range(SIZE))


@pytest.fixture
def first_rank(monkeypatch):
    """Return a function that runs one exchange on rank 0, and gives its result and the reply to each rank."""
    encoded = []
    monkeypatch.setattr(monitor, "encode", lambda value: encoded.append(1) or connection.encode(value))

    def run(call, values):
        others = []

        def accept_all(store, deadline):
            for rank in EVERYONE[1:]:
                ours, theirs = (
                    connection.Connection(stack.enter_context(end)) for end in socket.socketpair()
                )
                store._monitor.add(rank, ours)
                theirs.send(["value", values[rank]], 1)
                others.append(theirs)

        monkeypatch.setattr(Store, "_accept_all", accept_all)
        result = call(Store(Endpoint("unused", "test"), 0, SIZE, 60))
        (reply,) = {other.socket.recv(1 << 20) for other in others}
        assert len(encoded) == 1
        return result, reply

    with contextlib.ExitStack() as stack:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 3 * SIZE), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        yield run


@pytest.mark.parametrize(("values", "bytes_a_rank"), [([None] * SIZE, 30), (list(EVERYONE), 11 * SIZE)])
def test_an_exchange_has_one_reply_that_is_encoded_once(first_rank, values, bytes_a_rank):
    result, reply = first_rank(lambda store: store.exchange(values[0]), values)
    assert result == from_runs(json.loads(reply[4:])[1]) == values
    assert len(reply) < bytes_a_rank


def test_the_poll_of_each_step_has_a_reply_of_constant_size(first_rank):
    values = [[1, 15 * (rank == 700), rank % 2] for rank in EVERYONE]

    def step(store):
        return Poll(CheckpointGroup(0, SIZE, store.reduce), agree=lambda _: False).step(0, 0)

    flags, reply = first_rank(step, values)
    assert flags == [15, 1]
    assert len(reply) < 30


def test_of_many_different_errors_only_the_first_is_sent_back(first_rank):
    def call(store):
        with pytest.raises(CheckpointError, match="On rank 1: Disk 1 is full"):
            CheckpointGroup(0, SIZE, store.reduce).together(list)

    _, reply = first_rank(call, [{"error": f"Disk {rank} is full.", "kind": -1} for rank in EVERYONE])
    assert len(reply) < 80


def test_no_rank_is_turned_away_when_all_call_before_any_has_answered():
    endpoint, size = Endpoint(secrets.token_hex(8), "test"), 3 * listener.MAX_UNAUTHENTICATED
    deadline, callers = time.monotonic() + 100, []
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        first = pool.submit(Store, endpoint, 0, size, 100)
        while len(callers) < size - 1 and not first.done():
            with contextlib.suppress(ConnectionRefusedError):
                callers.append(stack.enter_context(listener._open_socket(endpoint, deadline)))
                callers[-1].settimeout(100)
                assert callers[-1].recv(1, socket.MSG_PEEK)
        for rank, caller in enumerate(callers, 1):
            listener._authenticate(endpoint, connection.Connection(caller), [rank, size], deadline)
        first.result().close()


@pytest.fixture
def job():
    job = Job(SIZE)
    job.statuses[:] = [attrs.evolve(job.statuses[0], awaited=EVERYONE)] * SIZE
    return job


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


def test_a_poll_waits_for_as_long_as_replies_keep_coming(job):
    """The asking rank gets through only 100 messages in each of its waits, as if the job were far larger."""
    asker, monitor, inbox = job.ranks[5], job.monitors[5], []
    handle, monitor.on_message = monitor.on_message, lambda *message: inbox.append(message)

    def wait_for(condition, seconds):
        for _ in range(100):
            if inbox and not condition():
                handle(*inbox.pop(0))
        return condition()

    asker._changed.wait_for = wait_for
    job.paused = {700}
    assert asker.poll(job.statuses[5]).stragglers() == [700]


def test_of_all_ranks_that_wait_only_the_lowest_polls(job):
    job.statuses[0] = Status("data.py:17")
    polling = [rank for rank in EVERYONE[1:] if not job.ranks[rank].lower_neighbour_waits(lambda _: True)]
    assert (polling, job.messages) == ([1], SIZE * DEGREE)


def test_a_fault_crosses_each_connection_once(job):
    job.ranks[9].declare(fault := faults.Fault("Late.", list(EVERYONE[10:])))
    assert all(each.fault == fault for each in job.ranks)
    assert job.messages == SIZE * DEGREE
    assert job.bytes < 120 * job.messages


def test_one_departure_takes_small_messages(job):
    job.ranks[-1].leave()
    job.pass_departures_on()
    assert all(list(each.gone) == [SIZE - 1] for each in job.ranks[:-1])
    assert job.messages == SIZE * DEGREE
    assert job.bytes < 60 * job.messages


def test_departures_travel_in_batches(job):
    with job.at_once():
        for each in job.ranks:
            each.leave()
    job.pass_departures_on()
    assert all(len(each.gone) == SIZE - 1 for each in job.ranks)
    assert job.ranks[0].gone[700] == Status("", "barrier at train.py:9", left=True)
    assert job.messages <= 6 * SIZE * DEGREE
    assert job.bytes < (60 + SIZE // 4) * job.messages  # A hexadecimal digit for every four ranks.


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
