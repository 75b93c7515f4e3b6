"""The overlay of a large job in one process, with a queue in place of its many sockets."""

import collections
import contextlib
import json
from unittest import mock

from distcore.control import connection, membership
from distcore.control.faults import Status
from distcore.control.overlay import neighbours_of


class Job:
    """A `Membership` for each rank. The first sender delivers all messages, in the order of their sending."""

    def __init__(self, size):
        waiting = Status("all_reduce at train.py:52", "barrier at train.py:9", (), 60.0)
        self.statuses, hosts = [waiting] * size, ["here"] * size
        self.paused = set()
        self.messages = self.bytes = 0
        self.monitors, self._queue, self._delivering = [], collections.deque(), False
        with mock.patch.object(membership, "Monitor", lambda handler, *_, **__: QueueMonitor(self, handler)):
            self.ranks = [
                membership.Membership(
                    rank, dict.fromkeys(neighbours_of(rank, size)), hosts, lambda r=rank: self.statuses[r]
                )
                for rank in range(size)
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

    def pass_departures_on(self):
        """Have all ranks send their batches, round after round, until none has any news."""
        sent = None
        while sent != self.messages:
            sent = self.messages
            with self.at_once():
                for rank, monitor in zip(self.ranks, self.monitors, strict=True):
                    rank._next_batch = 0.0
                    monitor.tick()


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
