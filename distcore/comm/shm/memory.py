"""Finding which ranks share a host, and giving each such set one segment of shared memory."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from distcore.cluster.environment import SHARED_MEMORY, read_count
from distcore.comm.shm import handover
from distcore.comm.shm.channel import Channel
from distcore.comm.shm.cores import Cores, own_cores, short_of_cores
from distcore.comm.topology import grouped, renumbered
from distcore.errors import ArgumentError, ClusterError

try:
    import distcore.comm.shm._kernel as _kernel
except ImportError:
    _COMPILED = False
else:
    _COMPILED = True

_SWITCHED_OFF = f"{SHARED_MEMORY} is 0"

Exchange = Callable[[Any], list[Any]]


class _Unavailable(Exception):
    """Why shared memory cannot be used."""


def probe() -> str | None:
    """Return why this process cannot use shared memory, or None if it can."""
    try:
        _check_platform()
        os.close(_reserve(1))
    except (_Unavailable, ClusterError) as problem:
        return str(problem)
    return None


class SharedMemory:
    """This rank's share of its host's segment, or the reason that the job has none.

    Attributes:
        host_of: Each rank's host, counted from 0 in rank order. Ranks are on one host if they can hand each
            other memory, which is tried even when the kernel is unavailable.
        hosts: All ranks, in sets that share a segment. Each is alone if shared memory is unavailable.
        reason: Why it is unavailable, or None. Like the two above, it is the same on all ranks.
        disabled: Whether the reason is the user's own switch.
    """

    def __init__(
        self,
        rank: int,
        host_of: tuple[int, ...],
        segment: _kernel.Segment | None,
        reason: str | None = None,
    ) -> None:
        self.host_of = host_of
        self.hosts = grouped(range(len(host_of)) if segment is None else host_of)
        self.reason = reason
        self.disabled = reason is not None and reason.endswith(_SWITCHED_OFF)
        self._segment = segment
        self._indices = {peer: index for index, peer in enumerate(grouped(host_of)[host_of[rank]])}

    @classmethod
    def connect(cls, rank: int, world_size: int, exchange: Exchange, timeout: float) -> SharedMemory:
        """Set up shared memory on all ranks or on none. Every rank calls this.

        `exchange` is an all-gather of JSON values. `timeout`, in seconds, bounds every later wait.
        """
        if not 0 <= rank < world_size:
            raise ArgumentError(f"There is no rank {rank} in a job of {world_size}.")
        if not timeout > 0:
            raise ArgumentError(f"The timeout is {timeout}. Give a positive number of seconds.")
        with contextlib.ExitStack() as cleanup:
            setup = _Setup(rank, timeout, cleanup)
            names = exchange(setup.listen(world_size))
            leaders = exchange(setup.find_leader(names))
            host_of = renumbered(leaders)
            try:
                cores = _agree(exchange, setup.offer)
                _agree(exchange, lambda: setup.attach(grouped(host_of)[host_of[rank]], cores))
            except _Unavailable as problem:
                return cls(rank, host_of, None, str(problem))
            return cls(rank, host_of, setup.keep_segment())

    def channel(self, ranks: Sequence[int], lane: int) -> Channel | None:
        """Return the collectives of a group, or None unless all its ranks share this rank's segment.

        `ranks` is in member order and includes this rank. Calls on one lane never wait for another.
        """
        if self._segment is None or not all(rank in self._indices for rank in ranks):
            return None
        return self._segment.channel(tuple(self._indices[rank] for rank in ranks), lane)

    def close(self) -> None:
        """Give the memory back. Calls that still need this rank, here or on its peers, raise."""
        if self._segment is not None:
            self._segment.close()


class _Setup:
    """One rank's steps in connecting. Everything they open is closed by `cleanup`, unless kept."""

    def __init__(self, rank: int, timeout: float, cleanup: contextlib.ExitStack) -> None:
        self._rank = rank
        self._timeout = timeout
        self._cleanup = cleanup
        self._link: socket.socket | None = None
        self._problem: _Unavailable | None = None

    def listen(self, world_size: int) -> str | None:
        """Return the name by which the ranks of this host can reach this one, if it can have one."""
        if sys.platform.startswith("linux"):
            with self._noting("open a local socket"):
                self._listener = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
                return handover.listen(self._listener, world_size)
        return None

    def find_leader(self, names: list[str | None]) -> int:
        """Return the lowest rank that this one can reach. Host names prove nothing in containers."""
        earlier = {name: peer for peer, name in enumerate(names[: self._rank]) if name}
        with self._noting("connect to the other ranks of the host"):
            if names[self._rank] and (reached := handover.reach_first(list(earlier))):
                self._link = self._cleanup.enter_context(reached[1])
                return list(earlier.values())[reached[0]]
        return self._rank

    def offer(self) -> Cores:
        _check_platform()
        if self._problem:
            raise self._problem
        return own_cores()

    def attach(self, host: tuple[int, ...], cores: list[Cores]) -> None:
        short = short_of_cores([cores[peer] for peer in host])
        # Closing the listener at once tells the host's ranks when the leader has nothing to send.
        with self._listener, _trying("share the memory"), contextlib.ExitStack() as unowned:
            link = self._link
            descriptor = _reserve(len(host)) if link is None else handover.receive_file(link, self._timeout)
            unowned.callback(os.close, descriptor)
            handover.send_file(self._listener, descriptor)
            self._segment = _kernel.Segment(descriptor, host, host.index(self._rank), self._timeout, short)
            unowned.pop_all()
        self._unkept = self._cleanup.enter_context(contextlib.ExitStack())
        self._unkept.callback(self._segment.close)

    def keep_segment(self) -> _kernel.Segment:
        self._unkept.pop_all()
        return self._segment

    @contextlib.contextmanager
    def _noting(self, action: str) -> Iterator[None]:
        """Keep a failure for later. Until then, this rank is a host of its own."""
        try:
            with _trying(action):
                yield
        except _Unavailable as problem:
            self._problem = problem


def _agree(exchange: Exchange, step: Callable[[], Any]) -> list[Any]:
    """Return every rank's result of a step. If it fails on any rank, raise one problem on all."""
    try:
        outcome = [step(), None]
    except _Unavailable as error:
        outcome = [None, str(error)]
    results, problems = zip(*exchange(outcome), strict=True)
    problem = _SWITCHED_OFF if _SWITCHED_OFF in problems else next(filter(None, problems), None)
    if problem is not None:
        everywhere = set(problems) == {problem}
        raise _Unavailable(problem if everywhere else f"on rank {problems.index(problem)}, {problem}")
    return list(results)


@contextlib.contextmanager
def _trying(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _Unavailable(f"distcore could not {action} ({error.strerror or error})") from error


def _check_platform() -> None:
    if read_count(os.environ, SHARED_MEMORY) == 0:
        raise _Unavailable(_SWITCHED_OFF)
    if not sys.platform.startswith("linux"):
        raise _Unavailable("the shared-memory kernel needs Linux")
    if not _COMPILED:
        raise _Unavailable("the shared-memory kernel is not compiled (reinstall distcore with a C compiler)")


def _reserve(ranks: int) -> int:
    if ranks > _kernel.MAX_RANKS:
        raise _Unavailable(f"{ranks} ranks share a host, and the limit is {_kernel.MAX_RANKS}")
    size = ranks * _kernel.BYTES_PER_RANK
    with _trying(f"reserve {size >> 20} MiB in {handover.DIRECTORY}"):
        return handover.create_file(size)
