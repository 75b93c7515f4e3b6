"""Finding which ranks share a host, and giving each such set one segment of shared memory."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from distcore.cluster.environment import SHARED_MEMORY, read_count
from distcore.comm.shm import handover
from distcore.comm.shm.channel import Channel
from distcore.comm.shm.cores import own_cores, short_of_cores
from distcore.comm.topology import grouped, renumbered
from distcore.errors import ClusterError

try:
    import distcore.comm.shm._kernel as _kernel
except ImportError:
    _COMPILED = False
else:
    _COMPILED = True

_SWITCHED_OFF = f"{SHARED_MEMORY} is 0"

Exchange = Callable[[Any], list[Any]]


def probe() -> str | None:
    """Return why this process cannot use shared memory, or None if it can."""
    try:
        problems = _platform_problems()
    except ClusterError as error:
        return str(error)
    if not problems:
        with _noting(problems, _reserving(1)):
            os.close(_reserve(1))
    return next(iter(problems), None)


class SharedMemory:
    """This rank's share of its host's segment, or the reason that the job has none.

    Attributes:
        host_of: Each rank's host, counted from 0 in rank order. Ranks are on one host if they can hand each
            other memory, which is tried even when the kernel is unavailable.
        reason: Why it is unavailable, or None. Like `host_of`, it is the same on all ranks.
        disabled: Whether the reason is the user's own switch.
    """

    def __init__(self, rank: int, world_size: int, exchange: Exchange, timeout: float) -> None:
        """Set up shared memory on all ranks or on none. Every rank calls this.

        `exchange` is an all-gather of JSON values. `timeout`, in seconds, bounds every later wait.
        """
        self._segment: _kernel.Segment | None = None
        problems, name, link, leader = _platform_problems(), None, None, rank
        with contextlib.ExitStack() as sockets:
            with _noting(problems, "open a local socket"):
                if sys.platform == "linux":
                    listener = sockets.enter_context(socket.socket(socket.AF_UNIX))
                    name = handover.listen(listener, world_size)
            # A host's leader is the lowest rank that the others can reach. Names prove nothing in containers.
            earlier = exchange(name)[:rank]
            with _noting(problems, "connect to the other ranks of the host"):
                if name and (reached := handover.reach_first(earlier)):
                    leader, link = reached[0], sockets.enter_context(reached[1])
            reports = exchange([leader, None if problems else own_cores(), problems])
            leaders, cores, everyones_problems = zip(*reports, strict=True)
            self.host_of = renumbered(leaders)
            host = grouped(self.host_of)[self.host_of[rank]]
            self._indices = {peer: index for index, peer in enumerate(host)}
            self.reason = _first_problem(everyones_problems)
            if self.reason is None:
                short = short_of_cores([cores[peer] for peer in host])
                # Closing the listener at once tells the host's ranks when the leader has nothing to send.
                with listener, _noting(problems, "share the memory" if link else _reserving(len(host))):
                    descriptor = handover.receive_file(link, timeout) if link else _reserve(len(host))
                    try:
                        handover.send_file(listener, descriptor)
                        self._segment = _kernel.Segment(descriptor, host, host.index(rank), timeout, short)
                    except BaseException:
                        os.close(descriptor)
                        raise
                self.reason = _first_problem(exchange(problems))
        if self.reason is not None:
            self.close()
            self._segment = None
        self.disabled = self.reason is not None and self.reason.endswith(_SWITCHED_OFF)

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


def _first_problem(by_rank: Sequence[list[str]]) -> str | None:
    """Return the problem that all ranks give as the reason, if any has one. The user's switch comes first."""
    problems = [next(iter(own), None) for own in by_rank]
    problem = _SWITCHED_OFF if _SWITCHED_OFF in problems else next(filter(None, problems), None)
    return problem if set(problems) == {problem} else f"on rank {problems.index(problem)}, {problem}"


@contextlib.contextmanager
def _noting(problems: list[str], action: str) -> Iterator[None]:
    """Add an `OSError` to the problems and go on, since the other ranks still wait for this one."""
    try:
        yield
    except OSError as error:
        problems.append(f"distcore could not {action} ({error.strerror or error})")


def _platform_problems() -> list[str]:
    if read_count(os.environ, SHARED_MEMORY) == 0:
        return [_SWITCHED_OFF]
    if sys.platform != "linux":
        return ["the shared-memory kernel needs Linux"]
    if not _COMPILED:
        return ["the shared-memory kernel is not compiled (reinstall distcore with a C compiler)"]
    return []


def _reserving(ranks: int) -> str:
    return f"reserve {ranks * _kernel.BYTES_PER_RANK >> 20} MiB in {handover.DIRECTORY}"


def _reserve(ranks: int) -> int:
    if ranks > _kernel.MAX_RANKS:
        raise OSError(f"{ranks} ranks share a host, and the limit is {_kernel.MAX_RANKS}")
    return handover.create_file(ranks * _kernel.BYTES_PER_RANK)
