"""The ranks that save or load together."""

import math
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import attrs

from distcore.backend import Job
from distcore.checkpoint.store.problems import DamagedError, OverwriteError
from distcore.control.store import Combine, Reduce
from distcore.errors import (
    ArgumentError,
    CheckpointError,
    CommunicationError,
    DistcoreError,
    UnsupportedError,
)

T = TypeVar("T")

_KINDS = (DamagedError, OverwriteError, ArgumentError, UnsupportedError, CheckpointError)
"""The classes that an error keeps on its way to other ranks, most specific first."""
_MAX_DIFFERENCES = 10
_MAX_MESSAGE = 8000
_AFTER_DEATH_SECONDS = 1.5


def describe(error: BaseException) -> str:
    """Return what another rank is told about an error."""
    text = str(error) if isinstance(error, DistcoreError) else f"{type(error).__name__}: {error}"
    return text[:_MAX_MESSAGE]


@attrs.frozen
class CheckpointGroup:
    """The ranks of a job, and how they exchange results and errors. The default is a single process."""

    rank: int = 0
    world_size: int = 1
    reduce: Reduce = lambda value, combine: combine({0: value})
    """See `Job.reduce`. Only the thread that joined the job may call it."""
    timeout: float = 600.0
    check: Callable[[], None] = lambda: None
    """Raises if a rank has died. Any thread may call it."""

    @classmethod
    def of(cls, job: Job) -> "CheckpointGroup":
        """Return the ranks of a job, which is ``rt.backend.job``."""
        return cls(job.cluster.rank, job.cluster.world_size, job.reduce, job.timeout, job.check)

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

    def barrier(self) -> None:
        """Wait until every rank has got here."""
        self.reduce(None, lambda _: None)

    def refuse_difference(self, other: int, parts: dict[str, str]) -> NoReturn:
        """Raise on every rank, saying how the parts of the state differ between rank 0 and another."""
        own = parts if self.rank in (0, other) else None
        ours, theirs = self.reduce(own, lambda ranks: [ranks[0], ranks[other]])
        differences = [
            f"{key!r} is {ours.get(key, 'absent')} on rank 0 and {theirs.get(key, 'absent')} on rank {other}"
            for key in ours | theirs
            if ours.get(key) != theirs.get(key)
        ]
        shown = "; ".join(differences[:_MAX_DIFFERENCES]) or f"ranks 0 and {other} shard tensors differently"
        more = f"; and {len(differences) - _MAX_DIFFERENCES} more" if differences[_MAX_DIFFERENCES:] else ""
        raise CheckpointError(f"The ranks do not pass the same state: {shown}{more}. Pass the same on all.")

    def together(self, work: Callable[[], T]) -> T:
        """Run local work on every rank and return its result. If it raises on one rank, it raises on all."""
        results: list[T] = []
        self.combine(lambda: results.append(work()), lambda _: None)
        return results[0]

    def ask_first(self, work: Callable[[], Any]) -> Any:
        """Run work on rank 0 alone, and give every rank its result, which is JSON, or its error."""
        return self.combine(work if self.rank == 0 else lambda: None, lambda results: results[0])

    def combine(self, work: Callable[[], Any], combine: Combine) -> Any:
        """Like `together`, but return what rank 0 combines from the ranks' results, which are JSON.

        All ranks raise the same class of error, unless the cause is a foreign exception, which the rank that
        met it raises as it is.
        """

        def first_error_or_result(replies: dict[int, Any]) -> dict[str, Any]:
            for rank, reply in replies.items():
                if "error" in reply:
                    return {"error": f"On rank {rank}: {reply['error']}", "kind": reply["kind"]}
            return {"result": combine({rank: reply["result"] for rank, reply in replies.items()})}

        try:
            result = work()
        except Exception as error:
            kind = next((n for n, kind in enumerate(_KINDS) if isinstance(error, kind)), len(_KINDS) - 1)
            first = self.reduce({"error": describe(error), "kind": kind}, first_error_or_result)
            if not isinstance(error, DistcoreError) or first["kind"] == kind:
                raise
            raise _KINDS[first["kind"]](first["error"]) from error
        reply = self.reduce({"result": result}, first_error_or_result)
        if "error" in reply:
            raise _KINDS[reply["kind"]](reply["error"])
        return reply["result"]
