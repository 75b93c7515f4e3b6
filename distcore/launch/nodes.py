"""The link between the launchers of a job on several hosts. Node 0 hears the others and tells them all."""

import contextlib
import os
import secrets
import socket
from typing import Any

from distcore.cluster import environment as env
from distcore.cluster.gate import Meeting
from distcore.cluster.star import Star
from distcore.launch.job import LocalJob
from distcore.launch.outcome import Outcome

_STAGES = ("trained", "done")
_SEND_SECONDS = 1.0
_UNACKNOWLEDGED_MS = 90_000


class NodeLink(Star):
    """Joins the launchers, lets them exchange values, and then carries news until the job has ended.

    A job on one machine has a link too, with nobody at the other end.
    """

    noun = "node"
    duty = "runs `distcore run` with the same --nodes and --coordinator"

    def __init__(self, job: LocalJob, timeout: float) -> None:
        environ = {**os.environ, **job.environ}
        meeting = Meeting(
            job.node.coordinator or "",
            "nodes",
            environ.get(env.TOKEN, ""),
            job.node.interface or environ.get(env.INTERFACE),
        )
        self.reached: set[str] = set()
        """The stages that every node has reached."""
        self.failure: Outcome | None = None
        """The job's first failure, if it was on another node."""
        self.settled = False
        """Whether the job's outcome is known everywhere."""
        self._reported: set[str] = set()
        self._arrivals: dict[str, set[int]] = {stage: set() for stage in _STAGES}
        super().__init__(meeting, job.node.rank, job.node.count, timeout)
        # A link's keepalive rests while news is on its way, and TCP alone retries for a quarter of an hour.
        for link in self._links.values() if hasattr(socket, "TCP_USER_TIMEOUT") else ():
            link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)

    def new_token(self) -> str:
        """Return a token for one attempt, the same on all nodes, without sending it. All nodes call this."""
        return self._meeting.sign("token", self.exchange(secrets.token_hex(32))[0])

    def reach(self, stage: str) -> None:
        """Say that this node's workers have all succeeded ("trained"), or all its processes have ("done")."""
        self._report(stage, {"stage": stage})

    def fail(self, outcome: Outcome) -> None:
        """Say that this node has failed, which ends the others."""
        self._report("failure", {"node": self.number, "code": outcome.code, "reason": outcome.reason})

    def poll(self) -> None:
        """Take in whatever news has arrived, without waiting."""
        self._turn_latecomers_away()
        for number, link in list(self._links.items()):
            try:
                while not self.settled:
                    self._hear(number, link.receive())
            except TimeoutError:
                continue
            except OSError as error:
                reason = f"the launcher was lost ({error.strerror or error})"
                self._hear(number, {"node": number, "code": 1, "reason": reason})

    def _report(self, subject: str, news: dict[str, Any]) -> None:
        if subject not in self._reported:
            self._reported.add(subject)
            if self.number:
                self._tell(news)
            else:
                self._hear(0, news)

    def _hear(self, sender: int, news: dict[str, Any]) -> None:
        if self.settled:
            return
        if self.number == 0:
            if "stage" in news:
                self._arrivals[news["stage"]].add(sender)
                if len(self._arrivals[news["stage"]]) < self.size:
                    return
            self._tell(news)
        if "stage" in news:
            self.reached.add(news["stage"])
        elif news["node"] != self.number:
            self.failure = Outcome(news["code"], f"on node {news['node']}, {news['reason']}")
        self.settled = news.get("stage") != "trained"

    def _all_joined(self) -> None:
        """Keep the port, so that a node started twice hears why it is not wanted."""

    def _turn_latecomers_away(self) -> None:
        while self._gate and (caller := self._gate.admit()):
            link, (number, size) = caller
            with contextlib.closing(link), contextlib.suppress(OSError):
                link.send({"error": f"{self._objection(number, size)} The job has started."}, _SEND_SECONDS)
