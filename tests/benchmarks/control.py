"""How the control plane's messages and bytes grow with the ranks.

    python tests/benchmarks/control.py 1024 4096 16384

The real classes run in one process. The counts are of the whole job, and do not depend on the machine.
"""

import argparse
import contextlib
import functools
import math
import resource
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

from race import report
from simulated_ranks import Job

from distcore.checkpoint.store import CheckpointGroup
from distcore.checkpoint.termination import Poll
from distcore.control import faults
from distcore.control.checks.rounds import SocketRounds
from distcore.control.connection import Connection, encode
from distcore.control.listener import Endpoint, connect
from distcore.control.messenger import Messenger
from distcore.control.store import Store

SECONDS = 600


@contextlib.contextmanager
def sizes_of_messages():
    sizes, write = [], Connection.write

    def counted(connection, message, seconds):
        sizes.append(len(message))
        write(connection, message, seconds)

    with mock.patch.object(Connection, "write", counted):
        yield sizes


def joining(size):
    """Rank 0 and each other rank shake hands over a real socket, whose other end is closed at once."""
    endpoint, deadline = Endpoint(secrets.token_hex(8), "ranks"), time.monotonic() + SECONDS
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with sizes_of_messages() as sizes, ThreadPoolExecutor() as pool:
        first = pool.submit(Store, endpoint, 0, size, SECONDS)
        for rank in range(1, size):
            connect(endpoint, [rank, size], deadline).close()
        first.result().close()
    return len(sizes), sum(sizes)


class Member:
    """In place of rank 0's connection to a rank. It has sent one value, and counts what it is sent."""

    def __init__(self, value, sizes):
        self.receive, self._sizes = lambda deadline: ["value", value], sizes
        sizes.append(len(encode(["value", value])))

    def write(self, message, seconds):
        self._sizes.append(len(message))


def exchange(call, value_of, size):
    """Count what rank 0 gets and sends. Where it relays the reply, no other rank sends more."""
    sizes = []
    messenger = SimpleNamespace(
        rank=0,
        _addresses=range(size),
        send=lambda rank, channel, value, start: sizes.append(len(encode(value))),
    )

    def accept_all(store, deadline):
        store._connections |= {rank: Member(value_of(rank), sizes) for rank in range(1, size)}

    with mock.patch.object(Store, "_accept_all", accept_all):
        store = Store(Endpoint("unused", "ranks"), 0, size, SECONDS)
    store.relay = functools.partial(Messenger.relay, messenger)
    call(store, value_of(0))
    return len(sizes), sum(sizes)


def comparison(size):
    """Every rank sends the same messages, so those of one are multiplied."""
    sent = []
    messenger = SimpleNamespace(
        rank=0, send=lambda rank, lane, message, start: sent.append(message), receive=lambda *_: sent[-1]
    )
    assert SocketRounds(messenger, range(size), 0).agree(2**63 - 1, "all_reduce", 0)
    return size * len(sent), size * sum(len(encode(message)) for message in sent)


@functools.lru_cache(1)
def _job(size):
    return Job(size)


def on_the_overlay(act, size):
    job = _job(size)
    job.messages = job.bytes = 0
    act(job)
    return job.messages, job.bytes


def status_poll(job):
    assert len(job.ranks[0].poll(job.statuses[0]).answers) == len(job.ranks)


def departure(job):
    job.ranks[-1].leave()
    job.pass_departures_on()
    assert all(each.gone for each in job.ranks[:-1])


def fault(job):
    job.ranks[0].declare(faults.died(1))
    assert all(each.fault for each in job.ranks)


def save_poll(store, value):
    Poll(CheckpointGroup(0, store.size, store.reduce), agree=lambda _: False).step(0, 0)


def address_of(rank):
    return f"10.0.{rank >> 11}.{rank >> 3 & 255}:{40000 + rank % 8}"


WORK = {
    "Joining": joining,
    "An exchange of equal values": functools.partial(exchange, Store.exchange, lambda rank: True),
    "The exchange of `maybe_save`": functools.partial(exchange, save_poll, lambda rank: [1, 0, 0]),
    "Comparing a call": comparison,
    "A status poll": functools.partial(on_the_overlay, status_poll),
    "A departure": functools.partial(on_the_overlay, departure),
    "A fault": functools.partial(on_the_overlay, fault),
    "A table of addresses, on the busiest rank": functools.partial(exchange, Store.exchange, address_of),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sizes", type=int, nargs="*", default=[1024, 4096, 16384])
    sizes = sorted(parser.parse_args().sizes)
    counts = [{name: work(size) for name, work in WORK.items()} for size in sizes]
    target = sizes[-1] * math.log(sizes[-1]) / (sizes[0] * math.log(sizes[0]))
    print(f"Messages and megabytes. From the first size to the last, n log n grows {target:.1f} times.")
    report.heading("Work", *(f"{size:,} ranks" for size in sizes), "Growth of messages", "Of bytes")
    for name in WORK:
        cells = [f"{each[name][0]:,}, {report.figure(each[name][1] / 1e6)} MB" for each in counts]
        growths = [last / first for first, last in zip(counts[0][name], counts[-1][name], strict=True)]
        report.row(name, *cells, *(report.target(growth, growth <= target) for growth in growths))


if __name__ == "__main__":
    main()
