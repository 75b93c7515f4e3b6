"""The ranks that save or load together."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from distcore.backend import Job
from distcore.checkpoint.store.problems import DamagedError
from distcore.control import threads
from distcore.errors import (
    ArgumentError,
    CheckpointError,
    CommunicationError,
    DistcoreError,
    UnsupportedError,
)

T = TypeVar("T")

_KINDS = (DamagedError, ArgumentError, UnsupportedError, CheckpointError)
"""The classes that an error keeps on its way to other ranks, most specific first."""
_MAX_MESSAGE = 8000
_AFTER_DEATH_SECONDS = 1.5


def _alone(value: Any) -> list[Any]:
    return [value]


def describe(error: BaseException) -> str:
    """Return what another rank is told about an error."""
    text = str(error) if isinstance(error, DistcoreError) else f"{type(error).__name__}: {error}"
    return text[:_MAX_MESSAGE]


@attrs.frozen
class CheckpointGroup:
    """The ranks of a job, and how they exchange results and errors. The default is a single process."""

    rank: int = 0
    world_size: int = 1
    exchange: Callable[[Any], list[Any]] = _alone
    """Gives every rank each rank's JSON value. Only the thread that joined the job may call it."""
    timeout: float = 600.0
    check: Callable[[], None] = lambda: None
    """Raises if a rank has died. Any thread may call it."""

    @classmethod
    def of(cls, job: Job) -> "CheckpointGroup":
        """Return the ranks of a job, which is ``rt.backend.job``."""
        return cls(job.cluster.rank, job.cluster.world_size, job.exchange, job.timeout, job.check)

    def check_thread(self) -> None:
        """Refuse any other thread, before it has changed anything."""
        if self.world_size > 1:
            threads.require_owner_thread("Saving, loading or checking replicas")

    def patient_check(self) -> Callable[[], None]:
        """Return a `check` for one wait. It raises after a delay, as the dead rank may have finished."""
        deadline = math.inf

        def check() -> None:
            nonlocal deadline
            try:
                self.check()
            except CommunicationError:
                if time.monotonic() > deadline:
                    raise
                deadline = min(deadline, time.monotonic() + _AFTER_DEATH_SECONDS)

        return check

    def together(self, work: Callable[[], T]) -> T:
        """Run local work on every rank and return its result. If it raises on one rank, it raises on all."""
        results: list[T] = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def ask_first(self, work: Callable[[], Any]) -> Any:
        """Run work on rank 0 alone, and give every rank its result, which is JSON, or its error."""
        return self.gather(work if self.rank == 0 else lambda: None)[0]

    def gather(self, work: Callable[[], Any]) -> list[Any]:
        """Like `together`, but return every rank's result, which is JSON.

        All ranks raise the same class of error, unless the cause is a foreign exception, which the rank that
        met it raises as it is.
        """
        self.check_thread()
        try:
            result = work()
        except Exception as error:
            kind = next((n for n, kind in enumerate(_KINDS) if isinstance(error, kind)), len(_KINDS) - 1)
            first = _first_failure(self.exchange({"error": describe(error), "kind": kind}))
            if first is None or not isinstance(error, DistcoreError) or type(first) is _KINDS[kind]:
                raise
            raise first from error
        replies = self.exchange({"result": result})
        if failure := _first_failure(replies):
            raise failure
        return [reply["result"] for reply in replies]


def _first_failure(replies: list[Any]) -> DistcoreError | None:
    for rank, reply in enumerate(replies):
        if "error" in reply:
            return _KINDS[reply["kind"]](f"On rank {rank}: {reply['error']}")
    return None
