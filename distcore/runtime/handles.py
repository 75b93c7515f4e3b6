"""Reductions that the program starts and waits for later."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from distcore import activity
from distcore.allreduce import AllReduceAlgorithm, Peers
from distcore.allreduce.transports import Auto
from distcore.backend import Backend, Lane, Network
from distcore.backend.leaving import Ending
from distcore.errors import ArgumentError, DistcoreError
from distcore.runtime.sharded.scope import current_scope
from distcore.tensors import Tensor


class Handle:
    """A reduction that may still be running."""

    def __init__(self, backend: Backend, future: Future[list[Tensor]], finish: Callable[[Any], Any]) -> None:
        self._backend = backend
        self._future = future
        self._finish: Callable[[Any], Any] | None = finish
        self._result: Any = None

    def done(self) -> bool:
        """Whether `wait` would return at once. It may differ between ranks."""
        if not self._future.done():
            return False
        return bool(self._future.exception()) or all(map(self._backend.ops.is_ready, self._future.result()))

    def wait(self) -> Any:
        """Return the result, or raise the reduction's error. Calling this again gives the same."""
        if self._finish is not None:
            with activity.awaiting(Lane.ASYNC):
                tensors = self._future.result()
            self._backend.receive(tensors)
            self._result, self._finish = self._finish(tensors), None
        return self._result


class Background:
    """Starts reductions in the order in which it is asked, which must be the same on all ranks."""

    def __init__(self, backend: Backend, network: Network) -> None:
        self._backend = backend
        self._network = network
        self._ending = Ending()

    def lane(self, algorithm: AllReduceAlgorithm, tensors: Sequence[Tensor], one_device: bool = True) -> Lane:
        """Return where to reduce these tensors: on the worker's lane, unless the framework rules that out."""
        backend, network = self._backend, self._network
        if backend.ops.is_tracing() or current_scope() is not None:
            return Lane.CALLER
        if backend.engine_takes_threads:
            return Lane.ASYNC
        world = network.world()
        is_shared = one_device and world.shared is not None and all(map(backend.ops.on_cpu, tensors))
        return Lane.ASYNC if is_shared and not algorithm.needs_engine(world.topology) else Lane.CALLER

    def start(self, lane: Lane, job: Callable[[], list[Tensor]], finish: Callable[[Any], Any]) -> Handle:
        """Start a job whose collectives are on that lane. `finish` makes the result of its tensors."""
        if lane is Lane.ASYNC:
            self._network.world().catch_up()
            return Handle(self._backend, self._backend.async_worker.start(job), finish)
        future: Future[list[Tensor]] = Future()
        with self._backend.unwaited():
            future.set_result(job())
        return Handle(self._backend, future, finish)

    def borrow(self, tensors: Sequence[Tensor]) -> None:
        """See `Worker.borrow`."""
        self._backend.async_worker.borrow(tensors)

    @contextlib.contextmanager
    def preparing(self, name: str, peers: Callable[[Lane], Peers], started: bool = True) -> Iterator[None]:
        """Return a scope that queues an argument error in place of the reduction, so all ranks get it."""
        try:
            yield
        except ArgumentError as error:
            site, cause = activity.calling_site(), error

            def refuse() -> list[Tensor]:
                with group.call(name, site):
                    raise cause

            with contextlib.suppress(DistcoreError):
                if current_scope() is None:
                    group = peers(lane := self.lane(Auto(), []) if started else Lane.CALLER)
                    self.start(lane, refuse, list)
            raise

    def close(self) -> None:
        """Let what is running finish, as other ranks may wait for it, unless this rank is failing."""
        if self._ending.error() is None:
            with activity.awaiting(Lane.ASYNC):
                self._backend.async_worker.wait()
        self._backend.async_worker.close()
