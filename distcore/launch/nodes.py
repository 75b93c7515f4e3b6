"""The store of the launchers of a job on several hosts. Every message goes through node 0."""

import logging
import os
import time
from collections.abc import Callable, Container, Iterable
from typing import Any

import attrs

from distcore.cluster import environment as env
from distcore.control.listener import Endpoint
from distcore.control.store import Store, from_runs, to_runs
from distcore.errors import ClusterError, CommunicationError
from distcore.launch.job import LocalJob
from distcore.launch.outcome import Outcome

logger = logging.getLogger("distcore")

_STAGES = ("trained", "done")
_HEARTBEAT_SECONDS = 1.0
_SILENCE_SECONDS = 30.0
"""How long a launcher that is awaited may send nothing. One that is busy sends heartbeats."""
_CLOCK_SAMPLES = 8


class NodeStore(Store):
    """Joins the launchers. While an attempt runs, it carries their progress and the first failure.

    Unlike ranks, launchers go on when one is lost: `reduce` leaves it out, and returns None if it is node 0.
    A launcher may be paused while its processes run, so heartbeats count only while it is awaited.
    A job on one machine has a store too, with one member.
    """

    noun = "node"
    duty = "runs `distcore run` with the same --nodes and --coordinator"
    keeps_listening = True  # For nodes that come back, and to tell one that was started twice why not.
    probes_hosts = True

    def __init__(self, job: LocalJob, timeout: float) -> None:
        environ = {**os.environ, **job.environ}
        endpoint = Endpoint(
            job.node.coordinator or "",
            "nodes",
            environ.get(env.TOKEN, ""),
            job.node.interface or environ.get(env.INTERFACE),
        )
        self.contents: dict[int, str] = {}
        """What each node runs, for the message if it is lost."""
        self.begin()
        super().__init__(endpoint, job.node.rank, job.node.count, timeout)

    # Progress

    def begin(self) -> None:
        """Forget the last attempt."""
        self.reached: set[str] = set()
        """The stages that every node has reached."""
        self.failure: Outcome | None = None
        """The first failure that node 0 heard of."""
        self.settled = False
        """Whether the attempt's outcome is known everywhere."""
        self._reported: set[str] = set()
        self._arrivals: dict[str, set[int]] = {stage: set() for stage in _STAGES}

    def reach(self, stage: str) -> None:
        """Say that this node's workers have all succeeded ("trained"), or all its processes have ("done")."""
        self._report(stage, None)

    def fail(self, outcome: Outcome) -> None:
        """Say that this node has failed, which ends the others."""
        self._report("failure", attrs.asdict(attrs.evolve(outcome, node=self.number)))

    def poll(self) -> None:
        """Read whatever has arrived, without waiting. Once the attempt is settled, send heartbeats."""
        while not self.settled and self._monitor.poll():
            pass
        if self.settled:
            self._monitor.send_heartbeat(_HEARTBEAT_SECONDS)
        else:
            self.readmit(())

    # All nodes make the next three calls, in the same order.

    def exchange(self, value: Any) -> list[Any]:
        """Return the value of every node that takes part in this attempt, in order."""
        count = len(self._connections) + 1
        if runs := self.reduce(value, lambda values: len(values) == count and to_runs(values.values())):
            return from_runs(runs)
        cause = self.failure or Outcome(1, "a node has left")
        kind = ClusterError if cause.code == 2 else CommunicationError
        raise kind(f"The job could not start: {cause.told_on(self.number).rstrip('.')}.")

    def read_clocks(self) -> dict[int, tuple[int, int]]:
        """On node 0, return what each node's monotonic clock and its own showed at one moment.

        Of several round trips the quickest counts, and the error is at most half of it.
        """
        if self.number:
            for _ in range(_CLOCK_SAMPLES):
                self._receive(0)
                self._send([0], "value", time.monotonic_ns())
            return {}
        readings = {}
        for number in list(self._connections):
            trips = []
            for _ in range(_CLOCK_SAMPLES):
                sent = time.monotonic_ns()
                self._send([number], "value", "time")
                if (theirs := self._receive(number)) is not None:
                    trips.append((time.monotonic_ns() - sent, theirs, sent))
            if trips:
                trip, theirs, sent = min(trips)
                readings[number] = theirs, sent + trip // 2
        return readings

    def collect(self, pieces: Iterable[Any], take: Callable[[int, Any], None]) -> None:
        """Have node 0 `take` every node's pieces, none of which is empty. One node sends at a time."""
        if self.number:
            if self._receive(0):
                for piece in pieces:
                    self._send([0], "value", piece)
                self._send([0], "value", [])
                self._receive(0)  # Closing before it has all arrived could reset the connection.
            return
        for piece in pieces:
            take(0, piece)
            self._monitor.send_heartbeat(_HEARTBEAT_SECONDS)
        for number in list(self._connections):
            self._send([number], "value", "send")
            while piece := self._receive(number):
                take(number, piece)
            self._send([number], "value", "received")

    # Members

    def readmit(self, wanted: Container[int]) -> None:
        """Let in the wanted nodes that were lost and have been started again, and tell others why not."""
        while self._listener and (caller := self._listener.accept()):
            connection, (number, size) = caller
            if objection := self._objection(number, size):
                self._refuse(connection, f"{objection} The job has started.")
            elif number not in wanted:
                self._refuse(connection, f"The job has left node {number} out.")
            else:
                self._monitor.add(number, connection)
                self._send([number], "value", None)
                logger.info("node %d has joined again", number)

    def dismiss(self, number: int) -> None:
        """Drop the connection to a node, if there is one."""
        self._monitor.drop(number)

    def _on_lost(self, number: int, error: OSError) -> None:
        self._values.pop(number, None)
        reason = f"the launcher was lost ({error.strerror or error})"
        reason += f", with {self.contents[number]}" if self.contents.get(number) else ""
        logger.info("on node %d, %s", number, reason)
        self._on_message(number, ["failure", attrs.asdict(Outcome(1, reason, node=number))])

    # Messages

    def _report(self, kind: str, content: Any) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            if self.number:
                self._send([0], kind, content)
            else:
                self._on_message(0, [kind, content])

    def _on_message(self, sender: int, message: list[Any]) -> None:
        kind = message[0]
        if kind not in (*_STAGES, "failure"):
            return super()._on_message(sender, message)
        if self.settled:
            return
        if self.number == 0:
            if kind in _STAGES:
                self._arrivals[kind].add(sender)
                if len(self._arrivals[kind]) <= len(self._connections):
                    return
            self._send(self._connections, *message)
        if kind in _STAGES:
            self.reached.add(kind)
        else:
            self.failure = Outcome(**message[1])
        self.settled = kind != "trained"

    def _receive(self, number: int, start: float = 0.0) -> Any:
        """Return a node's next value, or None if it is lost."""
        start, monitor = time.monotonic(), self._monitor
        while not self._values[number] and number in self._connections:
            if self.number == 0:  # The others may be waiting for their turn.
                monitor.send_heartbeat(_HEARTBEAT_SECONDS)
            monitor.poll(_HEARTBEAT_SECONDS, only=number)
            if (
                number in self._connections
                and time.monotonic() > max(start, monitor.heard[number]) + _SILENCE_SECONDS
            ):
                monitor.lose(number, TimeoutError(f"it has said nothing for {_SILENCE_SECONDS:g} s"))
        return self._values[number].popleft() if self._values[number] else None

    def _send(self, members: Iterable[int], *message: Any) -> None:
        for number in self._monitor.send(members, message, _SILENCE_SECONDS):
            self._connections[number].interrupt()  # It is not reading. The next poll reports it as lost.
