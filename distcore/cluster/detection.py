"""Finding a process's place in its job, from a launcher's variables and from the other ranks."""

import contextlib
import os
import socket
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from distcore.cluster import gpus, torch_variables
from distcore.cluster.address import Address
from distcore.cluster.cluster import Cluster, check_coordinator
from distcore.cluster.schedulers.choice import Detection, choose
from distcore.cluster.schedulers.claims import digest
from distcore.errors import ClusterError


def detect(environ: Mapping[str, str] | None = None) -> Detection[Cluster]:
    """Return the cluster that some variables describe, by default this process's, with the evidence."""
    return choose(Cluster, environ)


def cluster_to_join(given: Cluster | None) -> Cluster:
    """Return the cluster of a process that calls `dc.init`. From now on, distcore distributes its work."""
    torch_variables.hide_from_accelerate()
    return given or Cluster.detect()


def rendezvous_place(cluster: Cluster, environ: Mapping[str, str] | None = None) -> Address | str | None:
    """Return where rank 0 of a cluster listens: an address, or the name of an abstract Unix socket.

    That is the cluster's coordinator, unless it came from this environment's launcher and not from the user:

    - A job on one host meets at a socket named after the job. That needs no free port and no token.
    - PyTorch's store or JAX's service may hold the launcher's port, so a job on several hosts meets on a port
      derived from it.
    """
    check_coordinator(cluster)
    with contextlib.suppress(ClusterError):  # A cluster given in code does not depend on the environment.
        found = detect(environ)
        if found.cluster.coordinator == cluster.coordinator:
            return found.place
    return cluster.coordinator


def with_local_rank(cluster: Cluster, exchange: Callable[[Any], list[Any]]) -> Cluster:
    """Number the ranks that share a host although each was told that it is alone there. All ranks call this.

    Without ``LOCAL_RANK`` they would all take the first GPU. Ranks that see different GPUs stay apart.
    """
    visible = (os.environ.get(name, "all") for name in (gpus.VISIBLE_DEVICES, "NVIDIA_VISIBLE_DEVICES"))
    host = digest((socket.gethostname(), *visible))[:16]
    hosts = exchange(host if cluster.local_world_size == 1 else None)
    if cluster.local_world_size > 1:
        return cluster
    return attrs.evolve(
        cluster, local_rank=hosts[: cluster.rank].count(host), local_world_size=hosts.count(host)
    )
