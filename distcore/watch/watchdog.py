"""Turning a wait that cannot end into an error that names the rank and the cause."""

import contextlib
import functools
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

from distcore import activity, callers
from distcore.cluster.star import Star
from distcore.errors import CommunicationError, MismatchError
from distcore.watch import faults, neighbours, threads
from distcore.watch.board import Board
from distcore.watch.faults import Fault
from distcore.watch.reports import Report
from distcore.watch.waits import FRAMEWORK, Lookout, Wait

logger = logging.getLogger("distcore")

Abort = Callable[[CommunicationError], None]
"""Makes some running and later calls raise. It is called on the watchdog's thread."""

WARNING_SECONDS = 60.0
"""A wait is first logged after this long, or after half the timeout if that is less."""
GRACE_SECONDS = 3.0
"""How long a call has to return, once it has been told to."""

_TICK_SECONDS = 0.5
_DESERTED_SECONDS = 2.0
_NEWS_SECONDS = 3.0
"""How long an engine's error waits for the news that explains it. A roll call takes less."""

_open: list["Watchdog"] = []
"""Oldest first. The oldest looks after the waits that may belong to any runtime."""
_reported: set[int] = set()
"""The ranks under which this process has told the launcher of an error."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
    os.register_at_fork(after_in_child=_reported.clear)


def explain(error: CommunicationError, span: activity.Span | None = None) -> CommunicationError:
    """Return the diagnosis behind the failure of a call, or the same error if no rank is late or gone."""
    for watchdog in _open[-1:]:
        return watchdog.explain(error, Wait.of(span) if span else None)
    return error


class Watchdog:
    """Watches one runtime's ranks from this one. Making it is collective."""

    def __init__(self, star: Star, timeout: float) -> None:
        self.lookout = Lookout()
        self.abort_own: Abort = lambda error: None
        self.abort_framework: Abort = lambda error: None
        self._star = star
        self._rank = star.number
        self._timeout = timeout
        self._told = False
        """Whether the program knows of the fault."""
        self._explained = self._logged = self._leaving = self._suspected = False
        self._asked = self._noticed = self._aborted = 0.0
        """When it last called the roll, first saw the fault, and aborted the calls."""
        self._warning: tuple[Hashable, float] = None, 0.0
        """A wait, and the age at which it is next logged."""
        self._closed = threading.Event()
        self._board = Board(self._rank, *neighbours.connect(star), self.lookout.status)
        self._thread = threading.Thread(target=self._watch, name="distcore-watchdog", daemon=True)
        _open.append(self)
        _withdraw_reports()
        activity.diagnose(explain)
        self._thread.start()

    def exchange(self, value: Any) -> list[Any]:
        """Do what `Star.exchange` does, under watch."""
        callers.require_home("This exchange between ranks")
        with self.lookout.inside(wait := Wait.here("an exchange")):
            try:
                if self._board.fault:
                    raise self._board.fault.error()
                return self._star.exchange(value)
            except CommunicationError as error:
                raise self.explain(error, wait) from None

    def explain(self, error: CommunicationError, wait: Wait | None = None) -> CommunicationError:
        """See `explain`."""
        board = self._board
        if isinstance(error, MismatchError) or self._leaving or self not in _open:
            return error
        wait = wait or self.lookout.wait or Wait(key=error, place=FRAMEWORK)
        with self.lookout.inside(wait):
            if isinstance(error, TimeoutError) and not board.fault:
                early = 0 < wait.seconds < self._timeout - GRACE_SECONDS  # By a framework's own limit.
                roll = board.call_roll(self.lookout.status(wait))
                board.declare(roll.verdict(round(wait.seconds) if early else self._timeout))
            board.await_news(functools.partial(self._gone, wait), _NEWS_SECONDS)
        if not board.fault and not self._gone(wait):
            return error
        fault = board.fault or board.declare(faults.deserted(self._gone(wait)))
        self._explained = True
        self._told |= threading.current_thread() is threading.main_thread()
        return self._diagnosis(fault, wait)

    def check(self) -> None:
        """See `Job.check`."""
        if (fault := self._board.fault) and fault.lost:
            self._explained = True
            raise fault.error()

    def leave(self, error: BaseException | None) -> None:
        """Tell the launcher and the other ranks that this one makes no more calls, and any error why."""
        if self not in _open or self._leaving:
            return
        self._leaving = self._told = True
        if error is not None:
            trace = "".join(traceback.format_exception(error))
            secondary = isinstance(error, CommunicationError) and not isinstance(error, MismatchError)
            if (fault := self._board.fault) and (secondary or self._explained):
                self._report(fault, trace)
            else:
                _send(Report(self._rank, os.getpid(), False, (), faults.summary(error), trace))
                self._board.declare(faults.failed(self._rank, error))
        self._board.leave()

    def log_fault(self) -> None:
        """Log the job's fault, once."""
        if self._board.fault and not self._logged:
            self._logged = True
            logger.error("%s", self._board.fault.text)

    def linger(self, seconds: float) -> None:
        """After `leave`, wait a while for the other ranks to leave too, unless the job has failed."""
        if self in _open:
            self._board.await_news(lambda: len(self._board.gone) == self._star.size - 1, seconds)

    def close(self) -> None:
        """End the threads and drop the links."""
        if self in _open:
            self.leave(None)
            self._closed.set()
            self._thread.join()
            self._board.close()
            _open.remove(self)
            activity.diagnose(explain if _open else None)

    def _watch(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            with _surviving():
                wait = self.lookout.look(whole_process=_open[0] is self)
                if wait and not self._board.fault and not self._leaving:
                    self._inquire(wait)
                if self._board.fault:
                    self._enforce(self._board.fault, wait)
                if _open[0] is not self:
                    self._release()

    def _patience(self) -> float:
        return max(each._timeout for each in _open.copy()) if _open[0] is self else self._timeout

    def _inquire(self, wait: Wait) -> None:
        """Find out who keeps this rank waiting, if that is due."""
        board, timeout, now = self._board, self._patience(), time.monotonic()
        if self._warning[0] != wait.key:
            self._warning = wait.key, min(WARNING_SECONDS, timeout / 2)
        warning = self._warning[1]
        # A rank that has done its part may leave while the others still finish theirs.
        calm = min(wait.seconds, now - board.last_departure, now - self._asked)
        # Only a rank of this very call counts, and the call may be that of any open runtime.
        deserted = calm >= _DESERTED_SECONDS and all(each._gone(wait) for each in _open.copy())
        if not deserted and wait.seconds < min(warning, timeout):
            return
        self._asked, roll = now, board.call_roll(self.lookout.status(wait))
        still = self.lookout.look(whole_process=_open[0] is self)
        if board.fault or still is None or still.key != wait.key:
            return
        if wait.seconds >= timeout:
            board.declare(roll.verdict(timeout))
        elif deserted and roll.gone() and not roll.late() and wait.certain:
            board.declare(faults.deserted(roll.gone()))
        elif deserted and roll.gone() and not roll.late():
            self._suspect(min(roll.gone()), wait)
        elif wait.seconds >= warning:
            self._warning = wait.key, 2 * warning
            if roll.is_lowest_to_wait(warning / 2):  # Otherwise that rank's own warning is near, or past.
                logger.warning("%s", roll.describe(round(warning, 1)))

    def _suspect(self, deserter: int, wait: Wait) -> None:
        """End a wait for a rank that has left. If it is for something local after all, it goes on."""
        if not self._suspected:
            self._suspected = True
            text = (
                f"Rank {deserter} left the job, and rank {self._rank} is waiting in {wait.place}. If that is "
                "a collective, it cannot end."
            )
            logger.warning("%s", text)
            self.abort_framework(CommunicationError(text))

    def _release(self) -> None:
        """End a call that needs a rank which has failed or left, unless it is another runtime's."""
        board = self._board
        for wait in [Wait.of(span) for span in activity.latest() if span and span.end is None]:
            if min(wait.seconds, time.monotonic() - board.last_departure) < _DESERTED_SECONDS:
                continue
            if (gone := self._gone(wait)) or board.fault:
                self.abort_own(self._diagnosis(board.fault or faults.deserted(gone), wait))

    def _gone(self, wait: Wait) -> dict[int, faults.Status]:
        return {rank: each for rank, each in self._board.gone.items() if not wait.ranks or rank in wait.ranks}

    def _enforce(self, fault: Fault, wait: Wait | None) -> None:
        """Get the fault to the program: as an error if it waits, else in the log, else by ending it."""
        now, still = time.monotonic(), threads.main_is_still_for()
        self._noticed = self._noticed or now
        if wait and not self._aborted and wait.seconds >= _TICK_SECONDS:
            self._aborted = now
            self._star.interrupt()
            for abort in (self.abort_own, self.abort_framework):
                with _surviving():
                    abort(self._diagnosis(fault, wait))
        if not self._told and now - self._noticed > _TICK_SECONDS:
            self.log_fault()
        if not wait or not self._aborted or not (wait.on_main_thread or threads.main_is_parked()):
            return
        # A program that has caught an error may be saving its work.
        saving = not self._leaving and (self._told or threads.main_handles_an_error())
        if min(now - self._aborted, still, wait.seconds) > (self._patience() if saving else GRACE_SECONDS):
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
            self._report(fault, "".join(traceback.format_stack(threads.main_frame())))
        os._exit(1)

    def _diagnosis(self, fault: Fault, wait: Wait) -> CommunicationError:
        own = f"Rank {self._rank} has waited" in fault.text
        return fault.error("" if own else f"Rank {self._rank} was in {wait.place}.")

    def _report(self, fault: Fault, trace: str) -> None:
        _send(Report(self._rank, os.getpid(), True, fault.culprits, fault.text, trace))


def _send(report: Report) -> None:
    _reported.add(report.rank)
    report.send()


def _withdraw_reports() -> None:
    """All ranks have met again, so no error from before then has ended the job."""
    while _reported:
        Report(_reported.pop(), os.getpid(), False, (), "", withdrawn=True).send()


@contextlib.contextmanager
def _surviving() -> Iterator[None]:
    """A framework that has failed may raise anything, and that is when the watchdog is needed."""
    try:
        yield
    except Exception:
        logger.debug("The watchdog met an error.", exc_info=True)
