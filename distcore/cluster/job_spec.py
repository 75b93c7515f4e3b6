"""One job of a cluster: its tasks, their addresses and their devices."""

import re
from collections.abc import Iterable
from typing import Any

import attrs

from distcore.cluster import checks
from distcore.cluster.address import Address
from distcore.errors import ClusterError
from distcore.reading import brief

JOB_PREFIX = "/job:"
LOCAL_JOB = "/job:localhost"
MAX_DEVICES_PER_REPLICA = 1 << 16

_SCHEME = "grpc://"


def _to_name(value: object, field: str = "name") -> str:
    if not isinstance(value, str) or not re.fullmatch(r"(/job:)?[A-Za-z][A-Za-z0-9_]{0,254}", value):
        raise ClusterError(
            f"{field} is {brief(value)}. A job's name is a letter followed by letters, digits and "
            'underscores, as in "/job:trainer".'
        )
    return JOB_PREFIX + value.removeprefix(JOB_PREFIX)


def _to_names(value: Iterable[str]) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise ClusterError(f"additional_worker_names is {brief(value)}. Give a list of job names.")
    return tuple(_to_name(name, f"additional_worker_names[{index}]") for index, name in enumerate(value))


def _to_targets(value: str | Iterable[str | Address]) -> tuple[str, ...]:
    if isinstance(value, str):
        value = value.split(",") if value.strip() else ()
    if not isinstance(value, list | tuple) or not all(isinstance(item, str | Address) for item in value):
        raise ClusterError(f'targets is {brief(value)}. Give a list of addresses, as in ["node1:2222"].')
    return tuple(str(item).strip() for item in value)


def _count(default: int, least: int = 0, most: int = MAX_DEVICES_PER_REPLICA) -> Any:
    return attrs.field(default=default, converter=checks.as_integer, validator=checks.count(least, most))


@attrs.frozen(kw_only=True, repr=False)
class JobSpec:
    """The tasks that do one kind of work. Specs that share a name are colocated: they share processes."""

    name: str = attrs.field(default=LOCAL_JOB, converter=_to_name)
    """With or without ``/job:``. Any spec with the default name lives in the workers' processes."""
    replicas: int = _count(1, most=checks.MAX_PROCESSES)
    """The number of tasks."""
    targets: tuple[str, ...] = attrs.field(default=(), converter=_to_targets)
    """Each task's ``HOST:PORT``, with or without ``grpc://``, as a list or a comma-separated string."""
    cpus_per_replica: int = _count(1)
    gpus_per_replica: int = _count(0)
    tpus_per_replica: int = _count(0)
    num_tpu_hosts: int = _count(0)
    devices_per_split: int = _count(1, least=1)
    """How many devices share one copy of the model."""
    additional_worker_names: tuple[str, ...] = attrs.field(default=(), converter=_to_names)
    addresses: tuple[Address, ...] = attrs.field(init=False, eq=False, repr=False)
    """The targets, as hosts and ports."""

    def __attrs_post_init__(self) -> None:
        with checks.prefixing("targets: "):
            addresses = tuple(checks.address(target.removeprefix(_SCHEME)) for target in self.targets)
        object.__setattr__(self, "addresses", addresses)

    def __repr__(self) -> str:
        return checks.describe(self, JobSpec())

    @property
    def bare_name(self) -> str:
        """The name without ``/job:``."""
        return self.name.removeprefix(JOB_PREFIX)

    @property
    def devices_per_replica(self) -> int:
        """The number of GPUs of a task, else of its TPUs, else of its CPUs."""
        return self.gpus_per_replica or self.tpus_per_replica or self.cpus_per_replica
