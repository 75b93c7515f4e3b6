"""Turning a wait that cannot end into an error that names the rank and the cause."""

import contextlib
import functools
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn

from distcore import activity
from distcore.control import faults, main_thread, threads
from distcore.control.faults import Fault, Snapshot, Status
from distcore.control.membership import Membership
from distcore.control.messenger import Messenger
from distcore.control.overlay import connect_neighbours
from distcore.control.reports import FailureReport
from distcore.control.stalls import FRAMEWORK, StallDetector, Wait
from distcore.control.store import Combine, Store
from distcore.errors import CommunicationError, MismatchError

logger = logging.getLogger("distcore")

Abort = Callable[[CommunicationError], None]
"""Makes some running and later calls raise. It is called on the watchdog's thread."""

WARNING_SECONDS = 60.0
"""A wait is first logged after this long, or after half the timeout if that is less."""
GRACE_SECONDS = 3.0
"""How long an aborted call has to return before the process is ended."""

_TICK_SECONDS = 0.5
_EARLY_EXIT_SECONDS = 2.0
_EXPLANATION_SECONDS = 3.0
"""How long an engine's error waits for a fault or a departure that explains it. A poll takes less."""

_open: list["Watchdog"] = []
"""Oldest first. The oldest watches the waits that cannot be assigned to one runtime."""
_reported: set[int] = set()
"""The ranks under which this process has told the launcher of an error."""
os.register_at_fork(after_in_child=_open.clear)
os.register_at_fork(after_in_child=_reported.clear)


def explain(error: CommunicationError) -> CommunicationError:
    """Return the diagnosis behind the failure of a call, or the same error if no rank is late or gone."""
    return _open[-1].explain(error) if _open else error


class Watchdog:
    """Watches one runtime's ranks from this one. Making it is collective."""

    def __init__(self, store: Store, messenger: Messenger, timeout: float) -> None:
        self.stalls = StallDetector()
        self.abort_own: Abort = lambda error: None
        self.abort_framework: Abort = lambda error: None
        self.on_tick: Callable[[], None] = lambda: None
        """Is called twice a second on the watchdog's thread, while the job is sound."""
        self._store = store
        self.rank = store.number
        self.timeout = timeout
        self._told = False
        """Whether the program knows of the fault."""
        self._explained = self._logged = self._leaving = self._suspected = False
        self._polled = self._noticed = self._aborted = 0.0
        """When it last polled the ranks, first saw the fault, and aborted the calls."""
        self._warning: tuple[Hashable, float] = None, 0.0
        """A wait, and the age at which it is next logged."""
        self._closed = threading.Event()
        hosts = [address.host for address in messenger.addresses]
        self.membership = Membership(self.rank, connect_neighbours(messenger), hosts, self.stalls.status)
        self._thread = threading.Thread(target=self._watch, name="distcore-watchdog", daemon=True)
        _open.append(self)
        _withdraw_reports()
        self._thread.start()

    def reduce(self, value: Any, combine: Combine) -> Any:
        """Run `Store.reduce`, with stall detection and a diagnosis if it fails."""
        threads.require_owner_thread("This exchange between ranks")
        with self.stalls.inside(wait := Wait.here("an exchange")):
            try:
                if self.membership.fault:
                    raise self.membership.fault.error()
                return self._store.reduce(value, combine)
            except CommunicationError as error:
                raise self.explain(error, wait) from None

    def explain(self, error: CommunicationError, wait: Wait | None = None) -> CommunicationError:
        """See `explain`."""
        membership = self.membership
        if isinstance(error, MismatchError) or self._leaving or self not in _open:
            return error
        wait = wait or self.stalls.wait or Wait(key=error, place=FRAMEWORK)
        with self.stalls.inside(wait):
            if isinstance(error, TimeoutError) and not membership.fault:
                early = 0 < wait.seconds < self.timeout - GRACE_SECONDS  # By a framework's own limit.
                snapshot = self._poll_at_timeout(wait)
                membership.declare(snapshot.timeout_fault(round(wait.seconds) if early else self.timeout))
            membership.wait_until(functools.partial(self._gone, wait.ranks), _EXPLANATION_SECONDS)
        if not membership.fault and not self._gone(wait.ranks):
            return error
        fault = membership.fault or membership.declare(faults.exited_early(self._gone(wait.ranks)))
        self._explained = True
        self._told |= threading.current_thread() is threading.main_thread()
        return self._diagnosis(fault, wait)

    def check(self) -> None:
        """See `Job.check`."""
        if (fault := self.membership.fault) and fault.lost:
            self._explained = True
            raise fault.error()

    def leave(self, error: BaseException | None) -> None:
        """Tell the launcher and the other ranks that this one is leaving, and with which error if any."""
        if self not in _open or self._leaving:
            return
        self._leaving = self._told = True
        if error is not None:
            trace = "".join(traceback.format_exception(error))
            secondary = isinstance(error, CommunicationError) and not isinstance(error, MismatchError)
            if (fault := self.membership.fault) and (secondary or self._explained):
                self._report(fault, trace)
            else:
                _send(FailureReport(self.rank, os.getpid(), False, (), faults.summary(error), trace))
                self.membership.declare(faults.failed(self.rank, error))
        self.membership.leave()

    def log_fault(self) -> None:
        """Log the job's fault, once."""
        if self.membership.fault and not self._logged:
            self._logged = True
            logger.error("%s", self.membership.fault.text)

    def linger(self, seconds: float) -> None:
        """After `leave`, wait a while for the other ranks to leave too, unless the job has failed."""
        if self in _open:
            self.membership.wait_until(lambda: len(self.membership.gone) == self._store.size - 1, seconds)

    def close(self) -> None:
        """End the threads and drop the connections."""
        if self in _open:
            self.leave(None)
            self._closed.set()
            self._thread.join()
            self.membership.close()
            _open.remove(self)

    def _watch(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            with _logging_errors():
                wait = self.stalls.sample(whole_process=_open[0] is self)
                if wait and not self.membership.fault and not self._leaving:
                    self._investigate(wait)
                if not self.membership.fault and not self._leaving:
                    self.on_tick()
                if self.membership.fault:
                    self._enforce(self.membership.fault, wait or self.stalls.spinning_wait())
                if _open[0] is not self:
                    self._release()

    def _longest_timeout(self) -> float:
        return max(each.timeout for each in _open.copy()) if _open[0] is self else self.timeout

    def _investigate(self, wait: Wait) -> None:
        """Find out who keeps this rank waiting, if a warning or an error is due."""
        membership, timeout, now = self.membership, self._longest_timeout(), time.monotonic()
        if self._warning[0] != wait.key:
            self._warning = wait.key, min(WARNING_SECONDS, timeout / 2)
        warning = self._warning[1]
        # A rank that has done its part may leave while the others still finish theirs.
        calm = min(wait.seconds, now - membership.last_departure, now - self._polled)
        # Only a rank of this very call counts, and the call may be that of any open runtime.
        needs_gone = calm >= _EARLY_EXIT_SECONDS and all(each._gone(wait.ranks) for each in _open.copy())
        if not needs_gone and wait.seconds < min(warning, timeout):
            return

        def is_alike(other: Status) -> bool:
            if needs_gone:
                return other.place == wait.place and bool(self._gone(other.awaited or ()))
            return other.seconds >= warning / 2

        self._polled = now
        if wait.seconds >= timeout:
            snapshot = self._poll_at_timeout(wait)
        elif membership.lower_neighbour_waits(is_alike):
            self._warning = wait.key, warning * (2 if wait.seconds >= warning else 1)
            return
        else:
            snapshot = membership.poll(self.stalls.status(wait))
        still = self.stalls.sample(whole_process=_open[0] is self)
        if membership.fault or still is None or still.key != wait.key:
            return
        is_hopeless = needs_gone and snapshot.gone() and not snapshot.stragglers()
        if wait.seconds >= timeout:
            membership.declare(snapshot.timeout_fault(timeout))
        elif is_hopeless and wait.certain:
            membership.declare(faults.exited_early(snapshot.gone()))
        elif is_hopeless:
            self._suspect(min(snapshot.gone()), wait)
        elif wait.seconds >= warning:
            self._warning = wait.key, 2 * warning
            if snapshot.is_lowest_to_wait(warning / 2):  # Otherwise the lower rank logs the warning.
                logger.warning("%s", snapshot.describe(round(warning, 1)))

    def _poll_at_timeout(self, wait: Wait) -> Snapshot:
        """Poll the ranks, unless a lower one times out as well and soon declares the fault."""
        if self.membership.lower_neighbour_waits(
            lambda other: other.seconds > wait.seconds - _TICK_SECONDS * 4
        ):
            self.membership.wait_until(lambda: False, 2 * _EXPLANATION_SECONDS)
        return self.membership.poll(self.stalls.status(wait))

    def _suspect(self, departed: int, wait: Wait) -> None:
        """Abort the framework's collectives, since a rank has left. A wait for something local goes on."""
        if not self._suspected:
            self._suspected = True
            text = (
                f"Rank {departed} left the job, and rank {self.rank} is waiting in {wait.place}. If that is "
                "a collective, it cannot end."
            )
            logger.warning("%s", text)
            self.abort_framework(CommunicationError(text))

    def _release(self) -> None:
        """End a call that needs a rank which has failed or left, unless it is another runtime's."""
        membership = self.membership
        for wait in [Wait.of(span) for span in activity.latest() if span and span.end is None]:
            if min(wait.seconds, time.monotonic() - membership.last_departure) < _EARLY_EXIT_SECONDS:
                continue
            if (gone := self._gone(wait.ranks)) or membership.fault:
                self.abort_own(self._diagnosis(membership.fault or faults.exited_early(gone), wait))

    def _gone(self, ranks: Sequence[int]) -> dict[int, Status]:
        """Return those of some ranks, by default all, that have left."""
        gone = self.membership.gone
        return {rank: gone[rank] for rank in ranks or gone if rank in gone}

    def _enforce(self, fault: Fault, wait: Wait | None) -> None:
        """Deliver a fault: abort the waiting calls, log it, and exit if a call still does not return."""
        now, still = time.monotonic(), main_thread.seconds_without_python()
        self._noticed = self._noticed or now
        if wait and not self._aborted and wait.seconds >= _TICK_SECONDS:
            self._aborted = now
            self._store.interrupt()
            for abort in (self.abort_own, self.abort_framework):
                with _logging_errors():
                    abort(self._diagnosis(fault, wait))
        if not self._told and now - self._noticed > _TICK_SECONDS:
            self.log_fault()
        if not wait or not self._aborted or not (wait.on_main_thread or main_thread.waits_for_a_thread()):
            return
        # A program that has caught an error may be saving its work.
        saving = not self._leaving and (self._told or main_thread.handles_an_error())
        if min(now - self._aborted, still, wait.seconds) > (
            self._longest_timeout() if saving else GRACE_SECONDS
        ):
            self._end_process(fault, wait)

    def _end_process(self, fault: Fault, wait: Wait) -> NoReturn:
        text = (
            f"distcore: {self._diagnosis(fault, wait)} The call cannot be interrupted, so this rank exits.\n"
        )
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        with contextlib.suppress(OSError):
            os.write(2, text.encode(errors="replace"))
        if not self._leaving:
            self._report(fault, "".join(traceback.format_stack(main_thread.frame())))
        os._exit(1)

    def _diagnosis(self, fault: Fault, wait: Wait) -> CommunicationError:
        own = f"Rank {self.rank} has waited" in fault.text
        return fault.error("" if own else f"Rank {self.rank} was in {wait.place}.")

    def _report(self, fault: Fault, trace: str) -> None:
        _send(FailureReport(self.rank, os.getpid(), True, fault.culprits, fault.text, trace))


def _send(report: FailureReport) -> None:
    _reported.add(report.rank)
    report.send()


def _withdraw_reports() -> None:
    """Tell the launcher to forget earlier errors. All ranks have joined again, so they survived them."""
    while _reported:
        FailureReport(_reported.pop(), os.getpid(), False, (), "", withdrawn=True).send()


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    """Log any error and go on. The watchdog must survive whatever a failed framework raises."""
    try:
        yield
    except Exception:
        logger.debug("The watchdog met an error.", exc_info=True)
