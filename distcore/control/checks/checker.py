"""Checking that all ranks of a process group make the same collective call."""

import contextlib
import functools
import json
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import xxhash

from distcore import activity
from distcore.control import threads
from distcore.control.checks import table
from distcore.control.checks.calls import INNER, Call
from distcore.control.checks.description import THREAD, Description
from distcore.control.checks.lanes import DeferredError, Lanes
from distcore.control.checks.prediction import Predictor
from distcore.control.checks.rounds import CROSSED, Rounds
from distcore.errors import CommunicationError, MismatchError
from distcore.tensors import TensorOps

_REFUSAL_DIGEST = 0
"""The digest of every refused call. If all ranks' calls are refused, they agree, and each raises its own."""
_DEADLOCK_SECONDS = 5.0
_SPREAD, _DIGESTS = 0x9E3779B97F4A7C15, 2**64
_ADVICE = "Every rank of a group must make the same calls, with the same arguments, in the same order."
_OUT_OF_STEP = (
    "After a disagreement between different lines, ranks may be a call apart. Have them all make one call "
    "from the same line, such as rt.barrier(), to go on."
)
IN_A_STEP = (
    "Every rank must run the same layers and losses in the same order. Some have already launched a "
    "collective that the others have not, so this job refuses further calls."
)
_THREADS = (
    "Threads reach their collectives in another order on each rank. Call them from one thread, or in one "
    "order from threads that have the same names on all ranks. This job refuses further calls."
)


class _Attempt(NamedTuple):
    """What a member reports when the digests differ."""

    digest: int
    line: str
    may_try_again: bool
    skipped: int
    """How many of its calls were predicted."""

    @property
    def place(self) -> str:
        """The source line without its folder, which may differ between hosts."""
        return os.path.basename(self.line)


class CollectiveChecker:
    """Checks that the members of one process group make the same calls on one lane."""

    def __init__(
        self,
        ops: TensorOps,
        lanes: Lanes[Call],
        lane: int,
        ranks: tuple[int, ...],
        rounds: Rounds,
        may_predict: bool = False,
    ) -> None:
        self.ops = ops
        self.lanes = lanes
        self.lane = lane
        self.ranks = ranks
        self.key = xxhash.xxh3_64_hexdigest(repr(ranks).encode())
        self.may_predict = may_predict
        """Whether a round costs enough to be worth skipping."""
        self._predictor = Predictor()
        self._entered = self._skipped = 0
        self._state = lanes.each[lane]
        self._rounds = rounds
        self._traced: set[int] = set()
        self._compares_lines = False
        """Whether ranks may be a call apart, so that equal calls must come from the same source line too."""

    def call(self, name: str, site: activity.Site = None) -> Call:
        """Return the scope of a call. Within another call of this thread, it is part of that one."""
        return INNER if self.lanes.current.call else Call(self, name, site)

    def check(self, description: Description, *, always: bool = False, traced: bool | None = None) -> None:
        """Compare something that the framework will run; with `always`, even if the checks are off.

        In traced code this happens now, and only the first time. A rank that traces alone what all have
        traced before therefore waits for nobody.
        """
        lanes, tracing = self.lanes, self.ops.is_tracing()
        if tracing:
            threads.require_owner_thread_to_compile(description.name)
        once = tracing if traced is None else traced
        if (
            lanes.current.call
            or not (always or lanes.checking)
            or (once and description.digest in self._traced)
        ):
            return
        site = self.ops.traced_line() if tracing else None
        with Call(self, description.name, site, traced=False, checked=True) as call:
            call.adopt(description)
        if once:
            self._traced.add(description.digest)

    def agrees(self, name: str, checksum: int) -> bool:
        """Return whether all members gave the same 64 bits. That takes a round, even with checks off."""
        if outer := self.lanes.current.call:
            outer.settle()
            return self._agree(checksum, name)
        with Call(self, name, traced=False, checked=True) as call:
            call.describe(())
            return call.agrees_on(checksum)

    def agrees_in_groups(self, name: str, checksums: Mapping["CollectiveChecker", int]) -> bool:
        """Do in one round what `agrees` does in each member's smaller groups. Return whether all agree."""
        with Call(self, name, traced=False, checked=True) as call:
            call.describe(())
            return call.agrees_on(0, sum(group._term(checksum) for group, checksum in checksums.items()))

    def _term(self, checksum: int) -> int:
        """Return a number that cancels the other members' if they have this checksum, and the same calls."""
        place, text = self.ranks.index(self.lanes.rank), f"{self.key} {self._skipped} {checksum}".encode()
        following = (place + 1) % len(self.ranks)
        return xxhash.xxh3_64_intdigest(text, place) - xxhash.xxh3_64_intdigest(text, following)

    def poll(self, name: str, value: Any, detail: Callable[[], Any] = bool) -> list[list[Any]] | None:
        """Return None if all have the same JSON value, and otherwise each one's, paired with its `detail`."""
        checksum, outer = xxhash.xxh3_64_intdigest(json.dumps(value).encode()), self.lanes.current.call
        with INNER if outer else Call(self, name, traced=False, checked=True) as call:
            call.describe(())
            if self.agrees(name, checksum) if outer else call.agrees_on(checksum):
                return None
            return self._rounds.gather([value, detail()])

    def predicts(self, description: Description) -> bool:
        """Whether a routine call is the one that all members expect. If so, it counts as made."""
        if self._predictor.expected != description.digest or self._compares_lines or self._state.deferred:
            return False
        self._predictor.record(description.digest)
        self._skipped += 1
        self._state.progress[self] = self._entered, self._skipped
        return True

    def compare(
        self,
        description: Description,
        span: activity.Span,
        checksum: int = 0,
        routine: bool = False,
        term: int | None = None,
        *,
        final: bool = False,
    ) -> bool:
        """Raise on all members unless they have one description. Return whether they have one checksum."""
        lanes, refusing, name = self.lanes, description.is_refusal, description.name
        # Members must also agree on what they will predict from.
        routine = routine and self.may_predict
        own = description.digest ^ routine
        lanes.has_routine_calls |= routine
        if deferred := self._state.deferred:
            self._state.deferred = None
            is_awaited = refusing or deferred.awaited == (own, os.path.basename(span.line))
            if deferred.ranks != self.ranks or not is_awaited:
                deferred.send()
        digest = (_REFUSAL_DIGEST if refusing else own) ^ self._skipped * _SPREAD % _DIGESTS
        if self._compares_lines and not refusing:
            digest = xxhash.xxh3_64_intdigest(os.fsencode(os.path.basename(span.line)), digest)
        error, nbytes = None, span.nbytes
        try:
            while not (agrees := self._agree(digest ^ checksum, name, nbytes, term)):
                if self._agree(digest, name, nbytes):
                    break
                mine = _Attempt(own, span.line, refusing and not final, self._skipped)
                attempts = [_Attempt(*each) for each in self._rounds.gather(mine)]
                if (error := self._mismatch(description, mine, attempts)) or refusing:
                    break
        except BaseException as failure:
            if isinstance(failure, CommunicationError) and CROSSED in str(failure):
                lanes.failed.wait(_DEADLOCK_SECONDS)  # The deadlock detector's error shows every call.
                lanes.fail(MismatchError(str(failure)))
            lanes.retire(self.lane, failure)
            if lanes.failure and isinstance(failure, CommunicationError):
                raise lanes.failure from None
            raise
        span.waited = time.monotonic() - span.start
        if error:
            raise error
        if not refusing:
            self._compares_lines = False
        if routine:
            self._predictor.record(description.digest)
        return agrees

    def _agree(self, digest: int, name: str, nbytes: int = 0, term: int | None = None) -> bool:
        self._entered += 1
        self._state.progress[self] = self._entered, self._skipped
        return (
            self._rounds.agree(digest, name, nbytes)
            if term is None
            else self._rounds.cancel(digest, name, term)
        )

    def _send_error(self, refusal: Description, line: str) -> None:
        """Give the rest of the group an error that was deferred."""
        self._state.deferred = None
        with contextlib.suppress(MismatchError):
            self.compare(refusal, activity.Span(self.lane, "", site=line), final=True)

    def _mismatch(
        self, description: Description, mine: _Attempt, attempts: list[_Attempt]
    ) -> CommunicationError | None:
        """Return the error, or None if the ranks that differ get another try."""
        members: dict[_Attempt, list[int]] = {}
        for rank, attempt in zip(self.ranks, attempts, strict=True):
            members.setdefault(attempt, []).append(rank)
        waiting = {(each.digest, each.place) for each in members if not each.may_try_again}
        trying = {each.place for each in members if each.may_try_again}
        is_in_step = len({each.skipped for each in members}) == 1
        if is_in_step and trying and len(waiting) == 1 and (awaited := min(waiting))[1] not in trying:
            if mine.may_try_again:
                send = functools.partial(self._send_error, description, mine.line)
                self._state.deferred = DeferredError(self.ranks, awaited, send)
            return None
        # Only one rank describes each distinct call, since the description of a model can be large.
        describers: dict[int, int] = {}
        for attempt, ranks in members.items():
            if len(describers) < table.MAX_ROWS:
                describers.setdefault(attempt.digest, ranks[0])
        said = self._rounds.gather(
            description.spelled_out() if self.lanes.rank in describers.values() else None
        )
        calls = {digest: said[self.ranks.index(rank)] for digest, rank in describers.items()}
        rows = [table.Row(ranks, calls.get(each.digest), each.line) for each, ranks in members.items()]
        rows.sort(key=lambda each: each.ranks[0] not in describers.values())
        if not is_in_step:
            return self.lanes.end_job(table.report(rows, IN_A_STEP))
        self._compares_lines = len({each.place for each in members}) > 1
        options = [call["options"] for call in calls.values() if table.REFUSED not in call["options"]]
        if len({each.get(THREAD) for each in options}) > 1:
            self.lanes.fail(error := MismatchError(table.report(rows, _THREADS)))
            return error
        return MismatchError(table.report(rows, _ADVICE if len(calls) > 1 else _OUT_OF_STEP))
