"""What this task does according to its role in the cluster."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, cast

from distcore.backend import Backend, Training
from distcore.cluster import Cluster
from distcore.errors import ArgumentError, ClusterError, UnsupportedError
from distcore.placement.places import uses_servers
from distcore.placement.placing import Placing
from distcore.ps.serving import Serving
from distcore.ps.shares import WorkerShare
from distcore.tensors import nest


def collective_cluster(cluster: Cluster, backend: type[Backend]) -> Cluster:
    """Return the cluster of this task's collectives. Unless it is a synchronous worker, it is alone."""
    if cluster.asynchronous and (cluster.has_parameter_servers or cluster.worker.replicas > 1):
        if "servers" not in backend.parts:
            raise UnsupportedError(
                "This framework has no engine for parameter servers, which asynchronous training needs. Set "
                'mode = "sync" and leave out the ps job; a plan with fsdp spreads the variables over the '
                "workers. For asynchronous training, use the torch or tensorflow backend."
            )
        backend.part("servers").check_start(cluster)
        if not cluster.has_parameter_servers or cluster.ps.name == cluster.worker.name:
            raise ClusterError(
                f"The {cluster.worker.replicas} asynchronous workers have no parameter servers in processes "
                "of their own. Describe a ps job whose name differs from the workers', or set mode to 'sync'."
            )
        if uses_servers(cluster) and not cluster.ps.addresses:
            raise ClusterError(
                "ps.targets is empty, so the workers cannot find the servers. Give each server a HOST:PORT, "
                "or start the job with `distcore run --cluster`, which chooses them."
            )
    return cluster if cluster.is_worker and not uses_servers(cluster) else Cluster()


class TaskRole:
    """Places variables and, in a cluster with parameter servers, serves them or trains on them."""

    def __init__(self, cluster: Cluster, backend: Backend, resources: contextlib.ExitStack) -> None:
        self._cluster, self._backend = cluster, backend
        self._serving: Serving | None = None
        spec = cluster.job_spec
        needs_more = spec.gpus_per_replica or spec.tpus_per_replica or spec.cpus_per_replica > 1
        if uses_servers(cluster):
            self._serving = Serving(cluster, self.placing)
            resources.callback(self._serving.close)
        elif needs_more and (shortfall := self.placing.places.shortfall()):
            raise ClusterError(shortfall)

    @functools.cached_property
    def placing(self) -> Placing:
        return Placing(self._cluster, self._backend.part("roles")(self._backend))

    @property
    def uses_servers(self) -> bool:
        """Whether this task is a parameter server or an asynchronous worker."""
        return self._serving is not None

    def place(self, model: Any, device: str | None, strategy: str | None) -> Any:
        """See `Runtime.place`."""
        if device is not None and strategy is not None:
            raise ArgumentError("place takes a device or a strategy, not both.")
        if self._serving is not None and any(
            self._serving.engine.locate(self.placing.roles.variables(model))
        ):
            raise ArgumentError("place: the model is on the servers already. Place it before rt.distribute.")
        return (
            self.placing.place_by(model, strategy) if device is None else self.placing.place_on(model, device)
        )

    def check_unplaced(self, model: Any) -> None:
        """Refuse to lay out by a plan what has been put on chosen devices."""
        if "placing" in vars(self):
            self.placing.check_unplaced(model)

    def locate(self, model: Any) -> dict[str, str]:
        """See `Runtime.locate`."""
        placing, engine = self.placing, self._serving.engine if self._serving else None
        if engine is None or (found := engine.locate_state(model)) is None:
            variables = placing.variables(model, "locate")
            servers = engine.locate(variables) if engine else [None] * len(variables)
            pairs = zip(variables, servers, strict=True)
            found = {each.path: server or placing.roles.device_of(each) for each, server in pairs}
        return {path: placing.places.spell(device) for path, device in found.items()}

    def serve(self) -> None:
        """See `Runtime.serve`."""
        if not self._cluster.is_parameter_server:
            raise ClusterError(
                f"serve: this task's role is {self._cluster.job!r}. Call it only if "
                "rt.cluster.is_parameter_server."
            )
        if self._serving is not None:
            self._serving.serve()

    def steps(self, start: int, stop: int) -> Iterator[int]:
        """See `Runtime.steps`."""
        return self._worker("steps").steps(start, stop) if self.uses_servers else iter(range(start, stop))

    def share(self, model: Any, optimizer: Any, options: Mapping[str, Any]) -> Any:
        """Put an asynchronous worker's model on the servers. `options` are those of `Runtime.distribute`."""
        serving = self._worker("distribute")
        for name, value in options.items():
            if value not in (None, False, "auto"):
                raise UnsupportedError(
                    f"distribute: asynchronous workers do not reduce gradients together, so they take no "
                    f"{name}. Leave it out, or use sync mode."
                )
        return serving.share(model, nest.flatten(self._backend.ops, optimizer)[0])

    def batching(self, training: Training) -> Training:
        """Return what cuts batches: between the asynchronous workers, if this task is one."""
        return cast(Training, WorkerShare(training, self._cluster)) if self.uses_servers else training

    def _worker(self, caller: str) -> Serving:
        if not self._cluster.is_worker:
            raise ClusterError(
                f"{caller}: this task is a parameter server, which does not train. Start the program with "
                "`if rt.cluster.is_parameter_server: return rt.serve()`."
            )
        return cast(Serving, self._serving)
