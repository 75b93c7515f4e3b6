"""The rank and job that a launcher's variables describe, and the checks that all launchers share."""

import hashlib
import ipaddress
import json
from collections.abc import Mapping
from typing import Any

import attrs

from distcore.cluster import checks
from distcore.cluster import environment as env
from distcore.cluster.address import Address
from distcore.errors import ClusterError
from distcore.reading import brief

DERIVED_PORTS = range(20000, 29400)
"""Below the ports of torchrun, of Kubernetes's node services and of Linux's outgoing connections."""
_DEFAULT_MASTER_PORT = 29500


class Variables:
    """An environment in which empty means unset. It remembers which of its variables were read."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.read: dict[str, str] = {}

    def __str__(self) -> str:
        return ", ".join(self.read)

    def has(self, *names: str) -> bool:
        """Whether any of these is set."""
        return any(self._get(name) for name in names)

    def exceeds(self, name: str, limit: int) -> bool:
        """Whether a variable holds a whole number above the limit. Any other value is no error."""
        return self._get(name).isdecimal() and float(self._get(name)) > limit

    def first(self, *names: str) -> str:
        """Return the first name that is set, or else the first."""
        return next(filter(self.has, names), names[0])

    def text(self, name: str) -> str:
        if value := self._get(name):
            self.read[name] = value
        return value

    def count(self, name: str) -> int | None:
        return env.read_count({name: self.text(name)}, name)

    def json(self, name: str) -> dict[str, Any]:
        return env.read_json({name: self.text(name)}, name)

    def address(self, name: str) -> Address | None:
        text = self.text(name)
        with checks.prefixing(f"{name}: "):
            return checks.address(text) if text else None

    def _get(self, name: str) -> str:
        value = self._environ.get(name, "")
        if not isinstance(value, str):
            raise ClusterError(f"{name} has the type {type(value).__name__}. Give variables as strings.")
        return value.strip()


@attrs.frozen(kw_only=True)
class Claim:
    """What one launcher's variables say about this process and its job."""

    rank: int
    world_size: int
    local_rank: int | None = None
    local_world_size: int | None = None
    one_host: bool = False
    """Whether the job is known to be on one host. Every rank must come to the same answer."""
    identity: tuple[str, ...] = ()
    """The job's id: the same on all its ranks, and different from that of any other job on their hosts."""
    coordinator: Address | None = None
    port_is_taken: bool = False
    """Whether the launcher or the framework may listen on the coordinator's port."""
    fields: Mapping[str, Any] | None = None
    """More arguments of `Cluster`, from a launcher that knows roles. Local ranks then default as there."""
    may_be_inherited: bool = False
    """Whether a size of 1 may come from a container's image or a wrapper, and so hide a larger job."""
    advice: str = ""
    """How to set the coordinator, if it is missing."""

    def meeting_at(self, coordinator: Address, job_id: str = "") -> "Claim":
        """Return the claim with a coordinator that was meant for a framework's own rendezvous."""
        return attrs.evolve(
            self,
            one_host=self.one_host or (self.local_world_size is None and _is_loopback(coordinator.host)),
            identity=(str(coordinator.port), job_id),
            coordinator=coordinator,
            port_is_taken=True,
        )


def read_ranks(
    variables: Variables, rank: str, size: str, local_rank: str = "", local_size: str = ""
) -> Claim:
    """Read the four variables of these names, of which the last two may be unset."""
    own, total, local, local_total = map(variables.count, (rank, size, local_rank, local_size))
    if own is None or total is None:
        raise ClusterError(f"Set both {rank} and {size}, or start the job with `distcore run`.")
    if total > checks.MAX_PROCESSES:
        raise ClusterError(f"{size} is {total}. A job has at most {checks.MAX_PROCESSES} processes.")
    for low, low_value, high, high_value in (
        (rank, own, size, total),
        (local_rank, local, local_size, local_total),
        (local_rank, local, size, total),
    ):
        if low_value is not None and high_value is not None and low_value >= high_value:
            raise ClusterError(
                f"{low} is {low_value} and {high} is {high_value}, which contradict each other. "
                "Ranks run from 0 to one less than their number."
            )
    if local_total is not None and not 1 <= local_total <= total:
        raise ClusterError(
            f"{local_size} is {local_total} and {size} is {total}, which contradict each other. "
            "A host has from one to all of the job's processes."
        )
    return Claim(
        rank=own,
        world_size=total,
        local_rank=local,
        local_world_size=local_total,
        one_host=local_total == total,
    )


def read_master(variables: Variables, prefix: str = "") -> Address | None:
    """Read ``MASTER_ADDR`` and ``MASTER_PORT``, whose names may have a prefix."""
    host = variables.text(f"{prefix}MASTER_ADDR")
    if not host:
        return None
    host = host[1:-1] if host.startswith("[") and host.endswith("]") else host
    if host.count(":") == 1 or any(mark.isspace() or mark in "/[]," for mark in host) or not host:
        raise ClusterError(
            f"{prefix}MASTER_ADDR is {brief(host)}. Give one host name or address, without a port."
        )
    port = variables.count(f"{prefix}MASTER_PORT")
    if port is not None and not 0 < port < 65536:
        raise ClusterError(f"{prefix}MASTER_PORT is {port}. Give a port from 1 to 65535.")
    return Address(host, port or _DEFAULT_MASTER_PORT)


def digest(identity: tuple[str, ...]) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]


def derived_port(identity: tuple[str, ...]) -> int:
    return DERIVED_PORTS[int(digest(identity), 16) % len(DERIVED_PORTS)]


def _is_loopback(host: str) -> bool:
    """Whether a host name or address means loopback, judged without looking it up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
