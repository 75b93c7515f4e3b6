"""One rank's collective checks: its lanes, a checker for each of its groups, and the deadlock detector."""

import os
import time
from collections.abc import Sequence
from typing import Any, Protocol

from distcore import activity
from distcore.cluster.environment import read_count
from distcore.control.checks import deadlock
from distcore.control.checks.calls import Call
from distcore.control.checks.checker import CollectiveChecker
from distcore.control.checks.digest_log import DigestLog
from distcore.control.checks.lanes import Lanes
from distcore.control.checks.order import OrderCheck
from distcore.control.checks.rounds import MemoryRounds, SocketRounds
from distcore.control.messenger import Messenger
from distcore.control.overlay import pack_ranks
from distcore.control.store import exchange
from distcore.control.watchdog import Watchdog
from distcore.errors import ClusterError, CommunicationError, MismatchError
from distcore.tensors import TensorOps

CHECKS = "DISTCORE_CHECKS"

_BLOCKED_SECONDS = 0.5


class SharedChannels(Protocol):
    """What the checks use of `SharedMemory`."""

    def channel(self, ranks: Sequence[int], lane: int) -> Any: ...

    def close(self) -> None: ...


class RankChecks:
    """Gives each group of two or more processes its `CollectiveChecker`. Making it is collective."""

    def __init__(
        self,
        ops: TensorOps,
        memory: SharedChannels,
        messenger: Messenger,
        watchdog: Watchdog,
        on_cpu: bool = True,
    ) -> None:
        switches = exchange(watchdog.reduce, read_count(os.environ, CHECKS) != 0)
        if len(set(switches)) > 1:
            raise ClusterError(
                f"{CHECKS} is 0 on rank {switches.index(False)} and not on rank {switches.index(True)}. "
                "Make them agree."
            )
        self._ops = ops
        self._memory = memory
        self._on_cpu = on_cpu
        rank, requests = messenger.rank, watchdog.membership.requests
        self._checkers: dict[tuple[tuple[int, ...], int], CollectiveChecker] = {}
        self._messenger = messenger
        self.lanes: Lanes[Call] = Lanes(watchdog, switches[0], messenger.close_channel)
        self.digest_log = DigestLog(requests, rank)
        requests.handlers |= {
            deadlock.BLOCKED: lambda _: [_summary(call, span) for call, span in self._blocked()],
            deadlock.DESCRIBE: lambda _: next(
                (c.description.spelled_out() for c, _ in self._blocked()), None
            ),
            deadlock.FAIL: lambda text: self.lanes.fail(MismatchError(text)),
            deadlock.ABORT: lambda text: self.abort(MismatchError(text)),
        }
        watchdog.on_tick = OrderCheck(requests, self.lanes).look
        self._detector = deadlock.DeadlockDetector(requests) if rank == 0 and switches[0] else None

    def checker(self, ranks: Sequence[int], lane: int) -> CollectiveChecker:
        """Return the checker of a group that includes this rank, on a lane. It does not communicate."""
        ranks = tuple(sorted(ranks))
        if (ranks, lane) not in self._checkers:
            channel = self._memory.channel(ranks, lane)
            rounds = (
                MemoryRounds(channel, len(ranks)) if channel else SocketRounds(self._messenger, ranks, lane)
            )
            # A collective through shared memory waits for all its members anyway.
            may_predict = not lane and not (channel and self._on_cpu)
            self._checkers.setdefault(
                (ranks, lane), CollectiveChecker(self._ops, self.lanes, lane, ranks, rounds, may_predict)
            )
        return self._checkers[ranks, lane]

    def abort(self, error: CommunicationError) -> None:
        """Make the calls that wait here, and all later ones, raise an error. Any thread may call this."""
        self.lanes.fail(error)
        self._messenger.interrupt()
        self._memory.close()

    def leave(self) -> None:
        """Send any deferred errors, since this rank makes no more calls."""
        for lane, state in enumerate(self.lanes.each):
            if deferred := state.deferred:
                self.lanes.send_deferred(lane, deferred)

    def close(self) -> None:
        """End the threads and drop the connections."""
        if self._detector:
            self._detector.close()
        self._messenger.close()

    def _blocked(self) -> list[tuple[Call, activity.Span]]:
        """Return the calls in which this rank waits for its groups, if it cannot go on until one ends."""
        calls = [(call, call.span) for lane in self.lanes.each if (call := lane.holder)]
        calls = [(call, span) for call, span in calls if call.has_round or not span]
        recently = time.monotonic() - _BLOCKED_SECONDS
        if any(not span or span.waited is not None or span.start > recently for _, span in calls):
            return []
        if not any(call.blocks_the_program or activity.is_awaited(call.checker.lane) for call, _ in calls):
            return []
        return [(call, span) for call, span in calls if span]


def _summary(call: Call, span: activity.Span) -> deadlock.Blocked:
    return deadlock.Blocked(span.lane, pack_ranks(span.ranks), span.start, call.description.digest, span.line)
