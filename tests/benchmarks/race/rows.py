"""What a benchmark is made of."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

PINNED, BOTH = (True,), (True, False)
KEPT_HEAP = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
"""Has glibc keep freed memory, which a peer would otherwise fault in again in every call."""


class Place(NamedTuple):
    """One process of a job."""

    rank: int
    size: int
    addresses: list[str]
    """A free HOST:PORT for each rank."""
    interface: str


class Trial(NamedTuple):
    """One contender's work in one process."""

    run: Callable[[], Any]
    """Does the work once, and returns when it is complete."""
    check: Callable[[], Sequence[float] | None]
    """Called once, before `run`. It raises on a wrong result, or returns numbers that all must reach."""


@attrs.frozen
class Contender:
    """distcore or a peer. It is tried with every setting and pinning, and races with the best."""

    name: str
    job: str
    """``module:function``. Given a `Place`, it returns a context manager that joins the other processes."""
    trial: str
    """``module:function``. Given what `job` yields, the row's arguments and a setting, returns a `Trial`."""
    target: float | None = None
    """The least that this peer's time over distcore's should be."""
    settings: Sequence[Mapping[str, Any]] = ({},)
    pinnings: Sequence[bool] = BOTH
    """Whether each process has cores of its own."""
    environ: Mapping[str, str] = attrs.Factory(dict)
    tunings: Sequence[Mapping[str, str]] = ({},)
    """Further environment variables. Each set is tried in a job of its own."""
    apart: bool = False
    """Whether no other row may use its job, as `distribute` tunes the heap for good."""
    mpi: bool = False
    """Whether `mpiexec` starts it."""


@attrs.frozen
class Row:
    """One piece of work, and those who do it. distcore comes first."""

    backend: str
    title: str
    contenders: Sequence[Contender]
    arguments: Mapping[str, Any] = attrs.Factory(dict)
    processes: int = 2
    hosts: bool = False
    """Whether each process has a network namespace of its own."""
    delayed: bool = False
    """Whether packets between those hosts take a millisecond each way."""
    tolerance: float = 1e-5
    """Relative, between the numbers that the contenders' checks return."""

    def __str__(self):
        return f"{self.backend}: {self.title}"
