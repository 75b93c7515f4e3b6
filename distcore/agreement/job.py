"""One process's part in the checks of a job."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from distcore import activity
from distcore.agreement import deadlock
from distcore.agreement.lanes import Lanes
from distcore.agreement.ledger import ENTRY, Ledger
from distcore.agreement.party import Party
from distcore.agreement.post import Post
from distcore.agreement.rounds import MemoryRounds, Rounds, SocketRounds
from distcore.cluster.environment import read_count
from distcore.errors import ClusterError, CommunicationError, MismatchError
from distcore.tensors import TensorOps

CHECKS = "DISTCORE_CHECKS"

_STUCK_SECONDS = 0.5


class Memory(Protocol):
    """What the checks use of `SharedMemory`."""

    def channel(self, ranks: Sequence[int], lane: int) -> Any: ...

    def close(self) -> None: ...


class Agreement:
    """Gives each group of two or more processes its `Party`. Making it is collective."""

    def __init__(
        self,
        ops: TensorOps,
        memory: Memory,
        rank: int,
        host: str,
        exchange: Callable[[Any], list[Any]],
        timeout: float,
    ) -> None:
        switches = exchange(read_count(os.environ, CHECKS) != 0)
        if len(set(switches)) > 1:
            raise ClusterError(
                f"{CHECKS} is 0 on rank {switches.index(False)} and not on rank {switches.index(True)}. "
                "Make them agree."
            )
        self._ops = ops
        self._memory = memory
        self._rank = rank
        self._timeout = timeout
        self._parties: dict[tuple[tuple[int, ...], int], Party] = {}
        self.lanes = Lanes(rank, timeout, switches[0], lambda lane: self._post.hang_up(lane))
        self.ledger = Ledger(lambda other, question: self._post.ask(other, question), rank, len(switches))
        self._post = Post(rank, host, exchange, timeout, self._answer)
        self._inquest = deadlock.Inquest(self._post.ask, len(switches)) if rank == 0 and switches[0] else None

    def party(self, ranks: Sequence[int], lane: int) -> Party:
        """Return the calls of some ranks, this one among them, on a lane. It does not communicate."""
        ranks = tuple(sorted(ranks))
        if (ranks, lane) not in self._parties:
            rounds: Rounds
            if channel := self._memory.channel(ranks, lane):
                rounds = MemoryRounds(channel, len(ranks))
            else:
                rounds = SocketRounds(self._post, ranks, self._rank, lane, self._timeout)
            self._parties.setdefault((ranks, lane), Party(self._ops, self.lanes, lane, ranks, rounds))
        return self._parties[ranks, lane]

    def abort(self, error: CommunicationError) -> None:
        """Make the calls that wait here, and all later ones, raise an error. Any thread may call this."""
        self.lanes.fail(error)
        self._post.stop()
        self._memory.close()

    def leave(self) -> None:
        """Tell the ranks that wait for this one's next call of the error that it had instead."""
        for lane in self.lanes.each:
            if debt := lane.debt:
                self.lanes.collect(debt)

    def close(self) -> None:
        """End the threads and drop the links."""
        if self._inquest:
            self._inquest.close()
        self._post.close()

    def _answer(self, question: list[Any]) -> Any:
        if question[0] == deadlock.FAIL:
            self.lanes.fail(MismatchError(question[1]))
        elif question[0] == deadlock.STOP and self.lanes.failure:
            self.abort(self.lanes.failure)
        elif question[0] == deadlock.WAITS:
            return self._waits()
        elif question[0] == ENTRY:
            return self.ledger.entry(question[1])
        return None

    def _waits(self) -> list[Any]:
        """Return the rounds that this rank is in, if nothing but their end can let it go on."""
        calls = [(call, call.span) for lane in self.lanes.each if (call := lane.holder)]
        recently = time.monotonic() - _STUCK_SECONDS
        if any(not span or span.waited is not None or span.start > recently for _, span in calls):
            return []
        if not any(call.holds_the_program or activity.is_awaited(call.party.lane) for call, _ in calls):
            return []
        return [
            {
                "lane": call.party.lane,
                "ranks": list(call.party.ranks),
                "since": span.start,
                "digest": call.description.digest,
                "call": call.description.spelled_out(),
                "line": span.line,
            }
            for call, span in calls
            if span
        ]
