"""Finding a process's place in its job from the variables that a launcher sets.

`Cluster.coordinator` reports what the launcher said. `rendezvous_place` says where rank 0 really listens.
"""

import contextlib
from collections.abc import Mapping

from distcore.cluster import environment as env
from distcore.cluster.address import Address
from distcore.cluster.cluster import Cluster, check_coordinator
from distcore.cluster.schedulers.choice import Detection, choose
from distcore.errors import ClusterError

_PREFIXES = (env.PREFIX, "TORCHELASTIC_", "OMPI_COMM_WORLD_", "PMI_", "PMIX_", "MPI_LOCAL", "SLURM_")
_NAMES = ("RANK", "WORLD_SIZE", "TF_CONFIG", "JOB_COMPLETION_INDEX")


def detect(environ: Mapping[str, str] | None = None) -> Detection[Cluster]:
    """Return the cluster that some variables describe, by default this process's, with the evidence."""
    return choose(Cluster, environ)


def rendezvous_place(cluster: Cluster, environ: Mapping[str, str] | None = None) -> Address | str | None:
    """Return where rank 0 of a cluster listens: an address, or the name of an abstract Unix socket.

    That is the cluster's coordinator, unless it came from this environment's launcher and not from the user:

    - A job on one host meets at a socket named after the job. That needs no free port and no token.
    - torchrun's own store holds MASTER_PORT, so a job on several hosts meets on a port derived from it.
    """
    check_coordinator(cluster)
    with contextlib.suppress(ClusterError):  # A cluster given in code does not depend on the environment.
        found = detect(environ)
        if found.cluster.coordinator == cluster.coordinator:
            return found.place
    return cluster.coordinator


def without_launchers(environ: Mapping[str, str]) -> dict[str, str]:
    """Return an environment for a child that is a one-process job, whatever started its parent."""
    return {k: v for k, v in environ.items() if not k.startswith(_PREFIXES) and k not in _NAMES}
