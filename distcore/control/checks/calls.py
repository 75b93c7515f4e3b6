"""One collective call, from the check of its arguments to its result."""

import contextlib
import threading
import time
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Protocol

import numpy as np

from distcore import activity
from distcore.control import threads
from distcore.control.checks.description import (
    FREE,
    Description,
    Kind,
    Options,
    Outline,
    bytes_in,
    describe,
    row,
)
from distcore.control.checks.lanes import Checking, Lanes
from distcore.control.checks.table import REFUSED
from distcore.errors import CommunicationError, MismatchError
from distcore.tensors import HostKernel, Tensor, TensorOps

SHARED, NATIVE = "shared memory", "native"
"""The paths that data takes."""

_UNDESCRIBED = describe("")
_REFUSAL_SECONDS = 1.0
"""How long a rank delays its own error so that the others get it first, in case the process exits."""
_SECOND_TRY_SECONDS = 5.0


class Checker(Protocol):
    """What a call uses of its `CollectiveChecker`."""

    ops: TensorOps
    lanes: "Lanes[Call]"
    lane: int
    ranks: tuple[int, ...]

    def predicts(self, description: Description) -> bool: ...

    def compare(
        self, description: Description, span: activity.Span, checksum: int, routine: bool, term: int | None
    ) -> bool: ...


class Call:
    """One collective call. It holds a lane from the check of its arguments until the results exist.

    Ranks compare the call just before its first data moves, in `settle`, or else at its end. An invalid
    argument is found before that. The error is then compared in place of the call, which tells the others.

    In traced code the comparison becomes part of what is traced, and runs whenever that does. Ranks may
    therefore trace at different times, or not at all.
    """

    description = _UNDESCRIBED
    span: activity.Span | None = None
    blocks_the_program = False
    has_round = False
    _nbytes = _checksum = 0
    _term: int | None = None
    _agrees = False
    _unknown_sizes: Sequence[Tensor] = ()
    _settled = False
    _other_thread: threading.Thread | None = None

    def __init__(
        self,
        checker: Checker,
        name: str,
        site: activity.Site = None,
        *,
        traced: bool | None = None,
        checked: bool | None = None,
    ) -> None:
        self.checker = checker
        self.name = name
        self._site = site
        self._traced = checker.ops.is_tracing() if traced is None else traced
        self._checked = checker.lanes.checking if checked is None else checked
        self._checking = checker.lanes.current.checking

    def describe(
        self, options: Options, tensors: Sequence[Tensor] = (), outline: Outline = ..., free: Any = None
    ) -> None:
        """Say what ranks must have in common, by default for a list. They may differ in dimension `free`."""
        ops = self.checker.ops
        kinds = kinds_of(ops, tensors)
        if free is not None:
            self._nbytes = bytes_in(kinds)
            kinds = tuple((_freed(shape, free), rest) for shape, rest in kinds)
        if self._traced:
            self._unknown_sizes = [
                ops.shape(tensor)[dim]
                for tensor, (shape, _) in zip(tensors, kinds, strict=True)
                for dim, size in enumerate(shape)
                if size is None
            ]
        self.description = describe(self.name, options, row(len(kinds)) if outline is ... else outline, kinds)

    def adopt(self, description: Description, nbytes: int = 0) -> None:
        """Do what `describe` does, with a description made earlier. Give `nbytes` if it has a free size."""
        self.description, self._nbytes = description, nbytes

    def settle(self, path: str = "") -> None:
        """Compare the call now, unless that is done. Data for `SHARED` then goes through `hosted`."""
        if self._traced:
            if not self._settled and self._checked and (self._unknown_sizes or path != SHARED):
                self.checker.ops.on_host(self.hosted(_copy, path, sized=True), self._unknown_sizes)
            return
        if not self._settled:
            if self._other_thread and self._checked:
                self.description = self.description.from_thread(threads.unique_name(self._other_thread))
            self._settled = True
            self._begin()
        if path and (span := self.span) and span.algorithm in ("", "auto"):
            span.algorithm = path

    def agrees_on(self, checksum: int, term: int | None = None) -> bool:
        """Compare an eager call now and, in the same round, 64 bits. Return whether all gave the same bits.

        Any `term`s must also add up to 0. With the checks off, only a checksum of 0 is taken to agree.
        """
        self._checksum, self._term, self._checking = checksum, term, Checking.ROUND
        self.settle()
        return self._agrees if self._checked else not checksum

    def hosted(self, kernel: HostKernel, path: str = SHARED, *, sized: bool = False) -> HostKernel:
        """Return a kernel that, if it is being traced, makes this call each time that it runs."""
        if not self._traced:
            return kernel
        checker, description, nbytes = self.checker, self.description, self._nbytes
        site = self._site or checker.ops.traced_line() or activity.calling_site()
        checked, checking, self._settled = self._checked and not self._settled, self._checking, True

        def run(inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
            with Call(checker, description.name, site, traced=False, checked=checked) as call:
                call.blocks_the_program = not checker.lane  # On other lanes, compiled code may go on.
                call._other_thread = None  # The framework has chosen the thread.
                call._checking = checking
                call.adopt(description.with_sizes(map(int, inputs)) if sized else description, nbytes)
                call.settle(path)
                kernel(inputs, outputs)

        return run

    def __enter__(self) -> "Call":
        lanes = self.checker.lanes
        if self._traced:
            threads.require_owner_thread_to_compile(self.name)
        else:
            self._other_thread = threads.other_thread()
            if lanes.before_call:
                lanes.before_call(self.checker.lane, self.checker.ranks)
            lanes.acquire(self.checker.lane, self)
            self.blocks_the_program = not self.checker.lane or threads.is_owner_thread()
        lanes.current.call = self
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if error is None:
                self.settle()
        except BaseException as late:
            error = late
            raise
        finally:
            self.checker.lanes.current.call = None
            if self._traced:
                pass
            elif self._settled or not (self._is_compared and isinstance(error, Exception)):
                self._end(error)
            else:
                self._refuse(error)

    @property
    def _is_compared(self) -> bool:
        return self._checked and self._checking is not Checking.AGREED

    def _begin(self) -> None:
        checker, description = self.checker, self.description
        site, nbytes = self._site or activity.calling_site(), self._nbytes or description.nbytes
        self.span = activity.Span(checker.lane, self.name, nbytes, description.algorithm, checker.ranks, site)
        self.span.__enter__()
        if self._is_compared:
            checker.lanes.each[checker.lane].latest = self
            routine = self._checking is Checking.ROUTINE
            if not (routine and checker.predicts(description)):
                self.has_round = True
                self._agrees = checker.compare(description, self.span, self._checksum, routine, self._term)

    def _end(self, error: BaseException | None) -> None:
        lanes, lane, span = self.checker.lanes, self.checker.lane, self.span
        try:
            if error is not None and span is not None and _leaves_out_of_step(error):
                lanes.retire(lane, error)
                diagnosis = lanes.explain(error, span) if isinstance(error, CommunicationError) else error
                if diagnosis is not error:
                    lanes.each[lane].failure = diagnosis  # Later calls repeat it.
                    raise diagnosis from error
        finally:
            if span is not None:
                span.__exit__()
            lanes.release(lane)

    def _refuse(self, error: BaseException) -> None:
        """Send the group an error in place of the call. Another thread waits for them, so this can raise."""
        checker, told = self.checker, threading.Event()
        self._site, self.blocks_the_program = self._site or activity.calling_site(), False
        self._checking = Checking.ROUND
        self.description = Description(self.name, ((REFUSED, f"{type(error).__name__}: {error}"),), None, ())

        def tell() -> None:
            with contextlib.suppress(CommunicationError):
                try:
                    self._begin()
                finally:
                    deferred = checker.lanes.each[checker.lane].deferred
                    self._end(None)
                    told.set()
                if deferred:
                    time.sleep(_SECOND_TRY_SECONDS)
                    checker.lanes.send_deferred(checker.lane, deferred)

        try:
            threading.Thread(target=tell, name="distcore-refusal", daemon=True).start()
        except RuntimeError:  # Python is exiting, which the other ranks will detect.
            self._end(None)
        else:
            told.wait(_REFUSAL_SECONDS)


class _Inner(Call):
    """A call that needs no check: it is part of an outer call, or its group has one member."""

    def __init__(self) -> None:
        self.name = ""

    def _ignore(self, *arguments: Any, **options: Any) -> None:
        pass

    describe: Any = _ignore
    adopt = settle = __exit__ = _ignore

    def __enter__(self) -> Call:
        return self


INNER = _Inner()


class RecordedCall(_Inner):
    """A collective in per-device code, which is compared as a part of its function."""

    def __init__(self, ops: TensorOps, name: str, record: list[Description]) -> None:
        self.name = name
        self._ops = ops
        self._record = record

    def describe(
        self, options: Options, tensors: Sequence[Tensor] = (), outline: Outline = None, free: Any = None
    ) -> None:
        self._record.append(describe(self.name, options, outline, kinds_of(self._ops, tensors)))


def kinds_of(ops: TensorOps, tensors: Sequence[Tensor]) -> tuple[Kind, ...]:
    """Return what ranks must agree on in each tensor. Its device decides which way it travels."""
    return tuple(
        [(tuple(t.shape), ops.dtype(t) if ops.on_cpu(t) else f"{ops.dtype(t)} on a device") for t in tensors]
    )


def _freed(shape: tuple[Any, ...], dim: Any) -> tuple[Any, ...]:
    return tuple(FREE if dim in (d, d - len(shape)) else size for d, size in enumerate(shape)) or (FREE,)


def _leaves_out_of_step(error: BaseException) -> bool:
    """Whether an error may have cut the data short. After a mismatch, none has moved."""
    if isinstance(error, MismatchError):
        return False
    return isinstance(error, CommunicationError) or not isinstance(error, Exception)


def _copy(inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
    for source, target in zip(inputs, outputs, strict=True):
        target[...] = source
