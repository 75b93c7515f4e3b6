"""Finding a process's place in its job from the variables that a launcher sets."""

import os
from collections.abc import Mapping

import attrs

from distcore.cluster import carrying
from distcore.cluster import environment as env
from distcore.cluster.cluster import Cluster
from distcore.errors import ClusterError


@attrs.frozen
class Detection:
    cluster: Cluster
    launcher: str = ""
    """``"distcore"``, ``"torchrun"``, ``"Slurm"``, ...; empty for a process that no launcher started."""
    coordinator_is_taken: bool = False
    """Whether the launcher itself listens on the coordinator's port, as torchrun's store does."""


def detect(environ: Mapping[str, str] | None = None) -> Detection:
    environ = os.environ if environ is None else environ
    fields = {
        "rank": env.RANK,
        "world_size": env.WORLD_SIZE,
        "local_rank": env.LOCAL_RANK,
        "local_world_size": env.LOCAL_WORLD_SIZE,
    }
    found = {f: count for f, name in fields.items() if (count := env.read_count(environ, name)) is not None}
    if found and not {"rank", "world_size"} <= found.keys():
        raise ClusterError(f"Set both {env.RANK} and {env.WORLD_SIZE}, or start the job with `distcore run`.")
    described = carrying.described_fields(environ)
    try:
        return Detection(Cluster(coordinator=environ.get(env.COORDINATOR) or None, **found, **described))
    except ClusterError as error:
        names = [name for name in (*fields.values(), env.COORDINATOR) if environ.get(name)]
        raise ClusterError(f"{error} (Read from {', '.join(names)}.)") from None
