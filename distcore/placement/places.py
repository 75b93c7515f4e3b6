"""Resolving a cluster's device strings to the devices that this task can use."""

from typing import Any

import attrs

from distcore.backend.roles import Roles
from distcore.cluster import Cluster, DeviceName, make_device_string, parse_device_string
from distcore.cluster.job_spec import JOB_PREFIX, LOCAL_JOB
from distcore.errors import ClusterError

_MORE = "Correct the job's spec, or pass dc.init as many devices_per_process."


class Places:
    """The devices that one task can reach: its own, which have no job in their names, and the servers'."""

    def __init__(self, cluster: Cluster, roles: Roles) -> None:
        self._cluster = cluster
        self.natives = dict(roles.devices())
        self.first = DeviceName(type=roles.backend.device_type.upper(), index=0)
        # Evaluators do not work together, so each is task 0 of a replica of its own.
        replica, task = (cluster.task, 0) if cluster.is_evaluator else (0, cluster.task)
        self._own = DeviceName(cluster.job_spec.bare_name, replica, task)
        table = cluster.list_devices(cluster.ps) if uses_servers(cluster) else ()
        self._served = [parse_device_string(text) for row in table for text in row]

    def shortfall(self) -> str | None:
        """Return what this task lacks of the devices in its job's spec, if anything."""
        spec = self._cluster.job_spec
        kind = "GPU" if spec.gpus_per_replica else "TPU" if spec.tpus_per_replica else "CPU"
        present = sum(name.type == kind for name in self.natives)
        if present >= spec.devices_per_replica:
            return None
        return (
            f"{spec.name} is described with {spec.devices_per_replica} {kind} devices in each task, but task "
            f"{self._cluster.task} has {present}. {_MORE}"
        )

    def find(self, text: str) -> DeviceName:
        """Return the device that a string names. Whatever it leaves out is this task's, or the first."""
        name = parse_device_string(text)
        if name == DeviceName():
            raise ClusterError(
                f"{text[:200]!r} is not a device string. Write one such as {self.spell(self.first)!r}, or "
                "take it from rt.cluster."
            )
        if self._served and name.job == self._cluster.ps.bare_name:
            if served := next((each for each in self._served if _fits(name, each)), None):
                return served
            raise ClusterError(f"There is no device {text!r}. The servers have {self._list(self._served)}.")
        # A job that keeps the default name lives in the processes of the others.
        job = None if f"{JOB_PREFIX}{name.job}" == LOCAL_JOB else name.job
        if not _fits(DeviceName(job, name.replica, name.task), self._own):
            raise ClusterError(
                f"{text!r} belongs to another process, and this one has {self._list(self.natives)}. Use one "
                "of those; rt.cluster.with_model_split chooses a split, and a plan spans processes."
            )
        wanted = DeviceName(type=name.type and name.type.upper(), index=name.index)
        if own := next((each for each in (self.first, *self.natives) if _fits(wanted, each)), None):
            return own
        raise ClusterError(
            f"There is no device {text!r}. This process has {self._list(self.natives)}. {_MORE}"
        )

    def spell(self, name: DeviceName) -> str:
        """Return a device's whole string."""
        task: Any = self._own if name.job is None else name
        return make_device_string(
            JOB_PREFIX + task.job, task.replica or 0, task.task or 0, name.type or "CPU", name.index or 0
        )

    def _list(self, names: Any) -> str:
        first, *others = map(self.spell, names)
        return f"{first} to {others[-1]}" if others else f"only {first}"


def _fits(partial: DeviceName, whole: DeviceName) -> bool:
    pairs = zip(attrs.astuple(partial), attrs.astuple(whole), strict=True)
    return all(given is None or given == actual for given, actual in pairs)


def uses_servers(cluster: Cluster) -> bool:
    """Whether this task is a parameter server in use, or a worker that keeps its variables on some."""
    return (
        cluster.asynchronous
        and cluster.has_parameter_servers
        and (cluster.is_worker or cluster.is_parameter_server)
    )
