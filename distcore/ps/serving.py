"""How a parameter server or an asynchronous worker joins its job, works and leaves."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from distcore.backend.leaving import Ending
from distcore.backend.roles import Servers, Team
from distcore.cluster import Cluster
from distcore.cluster import environment as env
from distcore.control.listener import Endpoint
from distcore.errors import ArgumentError, ClusterError, CommunicationError
from distcore.placement.placing import Placing
from distcore.ps.channel import ControlChannel
from distcore.ps.coordinator import FINISH, STEPS


class Serving:
    """Joins the servers and the workers, and leaves when all workers have finished or any task has failed."""

    def __init__(self, cluster: Cluster, placing: Placing) -> None:
        self._cluster = cluster
        self._placing = placing
        self._loop: object = None
        self._ending = Ending()
        backend, servers = placing.roles.backend, cluster.ps.replicas
        number, timeout = cluster.task + servers * cluster.is_worker, backend.job.timeout
        endpoint = Endpoint(
            cluster.ps.addresses[0],
            "parameter servers",
            os.environ.get(env.TOKEN, ""),
            os.environ.get(env.INTERFACE) or None,
        )
        self._channel = channel = ControlChannel(endpoint, number, servers, cluster.worker.replicas, timeout)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(channel.close)
            channel.agree("backend", backend.name)
            channel.agree("number of servers", servers)
            if shortfall := next(filter(None, channel.exchange(placing.places.shortfall())), None):
                raise ClusterError(shortfall)
            team = Team(
                cluster=cluster,
                number=number,
                host=channel.host,
                timeout=timeout,
                exchange=channel.exchange,
                check=channel.check,
                explain=channel.explain,
            )
            self.engine: Servers = backend.part("servers")(team, placing.roles)
            channel.watch()
            cleanup.pop_all()

    def serve(self) -> None:
        """Wait until the workers have finished."""
        self._channel.wait_for_dismissal()

    def share(self, model: Any, optimizers: Sequence[Any]) -> Any:
        """Put worker 0's variables on the servers, and have every worker use those."""
        placing, places = self._placing, self._placing.places
        variables = placing.variables(model, "distribute")
        self.engine.check(model, optimizers)
        servers = placing.choose(variables)
        for path, device in servers.items():
            if device.job is None:
                raise ClusterError(
                    f"The placer chose {places.spell(device)} for {path}, where the other workers cannot "
                    "reach it. Have it choose among the servers' devices."
                )
        described = [(each.shape, each.dtype, servers[each.path]) for each in variables]
        self._agree(described, optimizers)
        unplaced = [each for each in variables if placing.roles.device_of(each).job is None]
        own = {each.path: placing.explicit(each) for each in unplaced}
        model = placing.move(model, {p: places.first for p, at in own.items() if at is None or at.job})
        if self._cluster.task == 0:
            model = self.engine.share(model, optimizers, servers)
        self._channel.gather("distribute")
        if self._cluster.task != 0:
            model = self.engine.share(model, optimizers, servers)
        return model

    def steps(self, start: int, stop: int) -> Iterator[int]:
        """See `Runtime.steps`."""
        self.engine.synchronize()
        ranges = self._channel.gather(STEPS, [start, stop])
        loop = self._loop = object()
        for worker, (_, theirs) in enumerate(ranges):
            if theirs != ranges[0][1]:
                raise ArgumentError(
                    f"steps: worker 0 stops at {ranges[0][1]} and worker {worker} at {theirs}. "
                    "Give all the same total."
                )
        self.engine.synchronize()
        try:
            while (step := self._channel.next_step(*ranges[0])) is not None:
                yield step
                if loop is not self._loop:
                    raise ArgumentError(
                        "steps: another rt.steps loop has started inside this one, and asynchronous workers "
                        "share a single count. Use range for the outer loop."
                    )
        except GeneratorExit:
            if loop is self._loop:
                self._channel.leave_loop()
            raise
        self.engine.synchronize()

    def close(self) -> None:
        """Leave together with the other tasks or, if the program has failed, send them the error."""
        error, channel, together = self._ending.error(), self._channel, False
        try:
            if error is not None and self.engine.is_lost_connection(error):
                raise channel.explain(error) from error
            if error is not None:
                channel.abort(f"failed with {type(error).__name__}. See its output for the cause.")
            elif not channel.is_failure_known:
                self._finish()
                together = True
        except CommunicationError:
            raise
        except BaseException as failure:
            channel.abort(
                f"failed with {type(failure).__name__} while closing. See its output for the cause."
            )
            raise
        finally:
            try:
                self.engine.close(together=together)
            finally:
                channel.close()

    def _finish(self) -> None:
        if self._cluster.is_worker:
            self.engine.synchronize()
            self._channel.gather(FINISH)
            self.engine.withdraw()
            self._channel.dismiss()
        else:
            self.serve()

    def _agree(self, variables: Sequence[Any], optimizers: Sequence[Any]) -> None:
        kinds = ", ".join(type(each).__name__ for each in optimizers) or "no optimizer"
        digest = hashlib.sha256(repr(variables).encode()).hexdigest()
        theirs = self._channel.gather("distribute", [len(variables), kinds, digest])
        for worker, other in enumerate(theirs):
            if other != theirs[0]:
                raise ArgumentError(
                    "distribute: the workers differ in their optimizers, or in the shapes, dtypes or devices "
                    f"of their variables. Worker 0 has {theirs[0][0]} variables and {theirs[0][1]}, and "
                    f"worker {worker} has {other[0]} and {other[1]}. Build and place the model alike on all."
                )
