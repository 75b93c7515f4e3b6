"""Which call is running on each lane, and whether the lane still works."""

import contextlib
import enum
import threading
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

from distcore import activity
from distcore.control import pauses
from distcore.control.faults import Fault
from distcore.control.stalls import Wait
from distcore.control.watchdog import Watchdog
from distcore.errors import CommunicationError, CommunicationTimeoutError, MismatchError

_DEFERRED_LOCK_SECONDS = 0.1

C = TypeVar("C")
"""The type of a call."""


class DeferredError(NamedTuple):
    """An error that this rank raised on one source line, while the rest of its group waits on another.

    The others may never make the failed call, so they keep waiting. If this rank's next call is the one that
    they wait in, the error is dropped. If it is another, or if none comes, they are sent the error.
    """

    ranks: tuple[int, ...]
    awaited: tuple[int, str]
    """The digest and the source line of the others' call."""
    send: Callable[[], None]


class Checking(enum.Enum):
    """How a call is compared."""

    ROUND = enum.auto()
    """In a round of its own."""
    ROUTINE = enum.auto()
    """The same, unless it is the one that the group's earlier routine calls predict."""
    AGREED = enum.auto()
    """Not at all, since an earlier round has settled it."""


class Members(Protocol):
    """A process group."""

    ranks: tuple[int, ...]
    key: str
    """A short name that all of them know it by."""


class LaneState(Generic[C]):
    """Only the holder of the lock writes to it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holder: C | None = None
        self.latest: C | None = None
        """The last call that was compared or predicted."""
        self.progress: dict[Members, tuple[int, int]] = {}
        """For each group, how many rounds this rank has entered, and how many predicted calls skipped one."""
        self.deferred: DeferredError | None = None
        self.failure: BaseException | None = None


class _Current(threading.local, Generic[C]):
    call: C | None = None
    checking = Checking.ROUND


class Lanes(Generic[C]):
    """The state that all of a process's groups share. A lane runs one call at a time.

    Attributes:
        checking: Whether calls are compared. Ranks may change it only together, between calls.
        current: Has the outermost call of this thread, and how its calls are compared.
        owed: Functions that make calls which must come before this rank's next on the caller's lane.
        before_call: Gets the lane and the ranks of each call that is about to begin, unless it is owed.
        failure: Why no lane works any more, if none does.
    """

    def __init__(self, watchdog: Watchdog, checking: bool, close_lane: Callable[[int], None]) -> None:
        self.rank = watchdog.rank
        self.checking = checking
        self.each = [LaneState[C]() for _ in range(activity.LANES)]
        self.current = _Current[C]()
        self.failure: CommunicationError | None = None
        self.failed = threading.Event()
        self.has_routine_calls = False
        self.owed: list[Callable[[], None]] = []
        self.before_call: Callable[[int, tuple[int, ...]], None] | None = None
        self._watchdog = watchdog
        self._close_lane = close_lane

    def acquire(self, lane: int, call: C) -> None:
        """Wait until a lane is free, and give it to a call."""
        if self.owed and not lane:
            self.catch_up()
        state = self.each[lane]
        if not state.lock.acquire(False):
            self._queue_for(lane)
        if failure := self.failure or state.failure:
            state.lock.release()
            kind = type(failure) if isinstance(failure, CommunicationError) else CommunicationError
            cause = str(failure) or type(failure).__name__
            raise kind(f"Rank {self.rank} refuses collectives after an earlier failure: {cause}")
        state.holder = call

    def catch_up(self) -> None:
        """Make the calls that are `owed`."""
        if not self.owed:
            return
        owed, self.owed, checking = self.owed, [], self.current.checking
        self.current.checking, before_call, self.before_call = Checking.ROUND, self.before_call, None
        try:
            for calls in owed:
                calls()
        finally:
            self.current.checking, self.before_call = checking, before_call

    def release(self, lane: int) -> None:
        """Free a lane."""
        state = self.each[lane]
        state.holder = None
        state.lock.release()

    def send_deferred(self, lane: int, deferred: DeferredError) -> None:
        """Send a deferred error, unless a later call has dealt with it or is about to."""
        state = self.each[lane]
        with contextlib.suppress(CommunicationError):
            if state.lock.acquire(timeout=_DEFERRED_LOCK_SECONDS):
                try:
                    if state.deferred is deferred and not (self.failure or state.failure):
                        deferred.send()
                finally:
                    state.lock.release()

    def explain(self, error: CommunicationError, span: activity.Span) -> CommunicationError:
        """Return the diagnosis behind the failure of a call, or the same error if no rank is late or gone."""
        return self._watchdog.explain(error, Wait.of(span))

    def retire(self, lane: int, cause: BaseException) -> None:
        """Refuse further calls on a lane whose ranks may be out of step."""
        state = self.each[lane]
        if state.failure is None:
            state.failure = cause
            self._close_lane(lane)

    def fail(self, error: CommunicationError) -> None:
        """Refuse further calls on every lane. Only the first error is kept."""
        self.failure = self.failure or error
        self.failed.set()

    def end_job(self, mismatch: str) -> CommunicationError:
        """Fail all ranks, because some have launched collectives that others never will. Return the error."""
        self.fail(error := self._watchdog.membership.declare(Fault(mismatch, mismatch=True)).error())
        return error

    def _queue_for(self, lane: int) -> None:
        if not self.checking:
            error = MismatchError(
                f"Rank {self.rank} started a collective while another thread was inside one, and with the "
                "checks off nothing can tell in which order the other ranks run them. Use one thread."
            )
            self.retire(lane, error)
            raise error
        # Wait longer than the running call, whose timeout error can name the straggler.
        start, limit = time.monotonic(), 2 * self._watchdog.timeout
        with activity.awaiting(lane):
            while not self.each[lane].lock.acquire(timeout=pauses.READ_EVERY_SECONDS):
                if pauses.seconds_since(start) > limit:
                    raise CommunicationTimeoutError(
                        f"Rank {self.rank} waited {limit:g} s for a collective on another of its threads."
                    )
