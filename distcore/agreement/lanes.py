"""Which call has each lane, and whether the lane still works."""

import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from distcore import activity
from distcore.errors import CommunicationError, CommunicationTimeoutError, MismatchError

if TYPE_CHECKING:
    from distcore.agreement.calls import Call
    from distcore.agreement.party import Debt

_DEBT_SECONDS = 0.1


class LaneState:
    """Only the holder of the lock writes to it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holder: Call | None = None
        self.debt: Debt | None = None
        self.failure: BaseException | None = None


class _Current(threading.local):
    call: "Call | None" = None


class Lanes:
    """What all parties of a process have in common.

    Attributes:
        checking: Whether calls are compared. Ranks may change it only together, between calls.
        current: Has the outermost call of this thread.
        failure: Why no lane works any more, if none does.
    """

    def __init__(self, rank: int, timeout: float, checking: bool, hang_up: Callable[[int], None]) -> None:
        self.rank = rank
        self.checking = checking
        self.each = [LaneState() for _ in range(activity.LANES)]
        self.current = _Current()
        self.failure: CommunicationError | None = None
        self.failed = threading.Event()
        self._timeout = timeout
        self._hang_up = hang_up

    def take(self, lane: int, call: "Call") -> None:
        """Give a call its turn on a lane."""
        state = self.each[lane]
        if not state.lock.acquire(False):
            self._queue_for(lane)
        if failure := self.failure or state.failure:
            state.lock.release()
            kind = type(failure) if isinstance(failure, CommunicationError) else CommunicationError
            cause = str(failure) or type(failure).__name__
            raise kind(f"Rank {self.rank} refuses collectives after an earlier failure: {cause}")
        state.holder = call

    def give_back(self, lane: int) -> None:
        """End a call's turn."""
        state = self.each[lane]
        state.holder = None
        state.lock.release()

    def collect(self, debt: "Debt") -> None:
        """Have a debt paid, unless a later call has seen to it or is about to."""
        state = self.each[debt.party.lane]
        with contextlib.suppress(CommunicationError):
            if state.lock.acquire(timeout=_DEBT_SECONDS):
                try:
                    if state.debt is debt and not (self.failure or state.failure):
                        debt.pay()
                finally:
                    state.lock.release()

    def retire(self, lane: int, cause: BaseException) -> None:
        """Refuse further calls on a lane whose ranks may be out of step."""
        state = self.each[lane]
        if state.failure is None:
            state.failure = cause
            self._hang_up(lane)

    def fail(self, error: CommunicationError) -> None:
        """Refuse further calls on every lane. The first error stands."""
        self.failure = self.failure or error
        self.failed.set()

    def _queue_for(self, lane: int) -> None:
        if not self.checking:
            error = MismatchError(
                f"Rank {self.rank} started a collective while another thread was inside one, and with the "
                "checks off nothing can tell in which order the other ranks run them. Use one thread."
            )
            self.retire(lane, error)
            raise error
        with activity.awaiting(lane):
            # The call ahead has the same timeout, and knows whom to name.
            if not self.each[lane].lock.acquire(timeout=2 * self._timeout):
                raise CommunicationTimeoutError(
                    f"Rank {self.rank} waited {2 * self._timeout:g} s for a collective on another of its "
                    "threads to end."
                )
