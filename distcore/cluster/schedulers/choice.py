"""Deciding which launcher's variables count."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import attrs

from distcore.cluster import environment as env
from distcore.cluster.address import LOOPBACK, Address
from distcore.cluster.schedulers import launchers, mpi, slurm, tf_config
from distcore.cluster.schedulers.claims import Claim, Variables, derived_port, digest
from distcore.errors import ClusterError

_READERS: dict[str, Callable[[Variables], Claim | str | None]] = {
    "distcore run": launchers.distcore_run,
    "torchrun": launchers.torchrun,
    "Open MPI": mpi.open_mpi,
    "MPICH": mpi.hydra,
    "Slurm": slurm.srun,
    "TF_CONFIG": tf_config.tf_config,
    "Kubernetes": launchers.kubernetes,
}
"""In order of priority. A launcher may be started by a later one, and inherit that one's variables."""

C = TypeVar("C")
"""The type of a cluster."""


@attrs.frozen(kw_only=True)
class Detection(Generic[C]):
    """What was detected, and why."""

    cluster: C
    launcher: str | None = None
    place: Address | str | None = None
    """Where rank 0 listens: an address, or the name of an abstract Unix socket."""
    variables: tuple[tuple[str, str], ...] = ()
    """The names and values that the answer rests on."""
    passed_over: tuple[tuple[str, str], ...] = ()
    """The other launchers that have variables here, each with the reason why they do not count."""


def choose(make: Callable[..., C], environ: Mapping[str, str] | None) -> Detection[C]:
    """Return what the variables describe. `make` takes the arguments of `Cluster`."""
    environ = os.environ if environ is None else environ
    if not isinstance(environ, Mapping):
        raise ClusterError(f"environ is a {type(environ).__name__}. Give a mapping, such as os.environ.")
    found, doubted = Detection(cluster=make()), False
    passed_over = []
    for launcher, reader in _READERS.items():
        variables = Variables(environ)
        try:
            answer = reader(variables)
        except ClusterError as error:
            if not found.launcher:
                raise
            answer = f"{found.launcher} comes first, so this does no harm: {error}"
        if isinstance(answer, Claim) and not found.launcher:
            found, doubted = _build(make, launcher, answer, variables), answer.may_be_inherited
        elif isinstance(answer, Claim) and doubted and answer.world_size > 1:
            raise ClusterError(
                f"{', '.join(name for name, _ in found.variables)} describe a job of one process, but "
                f"{', '.join(variables.read)} describe one of {answer.world_size}. Unset the stale ones."
            )
        elif isinstance(answer, Claim):
            passed_over.append(
                (
                    launcher,
                    f"it says rank {answer.rank} of {answer.world_size}, but {found.launcher} comes first",
                )
            )
        elif answer:
            passed_over.append((launcher, answer))
    if not found.launcher:
        mpi.check_no_other(Variables(environ))
    return attrs.evolve(found, passed_over=tuple(passed_over))


def _build(make: Callable[..., C], launcher: str, claim: Claim, variables: Variables) -> Detection[C]:
    coordinator, place = _choose_coordinator(launcher, claim, variables)
    local_rank, local_size = claim.local_rank, claim.local_world_size
    if claim.fields is None:
        # Where a launcher gives no value, assume the smallest that fits the others.
        local_rank = (claim.rank if claim.one_host else 0) if local_rank is None else local_rank
        local_size = local_size or (claim.world_size if claim.one_host else local_rank + 1)
    local: dict[str, Any] = {"local_rank": local_rank, "local_world_size": local_size}
    try:
        cluster = make(
            rank=claim.rank,
            world_size=claim.world_size,
            coordinator=coordinator,
            **{name: value for name, value in local.items() if value is not None},
            **claim.fields or {},
        )
    except ClusterError as error:
        raise ClusterError(f"{error} (Read from {', '.join(variables.read)}.)") from None
    return Detection(cluster=cluster, launcher=launcher, place=place, variables=tuple(variables.read.items()))


def _choose_coordinator(
    launcher: str, claim: Claim, variables: Variables
) -> tuple[Address | None, Address | str | None]:
    """Return the coordinator to report, and where rank 0 listens."""
    given, offered = variables.address(env.COORDINATOR), claim.coordinator
    if given and not (claim.port_is_taken and given == offered):
        return given, given
    if claim.world_size == 1:
        return offered, offered
    port = derived_port(claim.identity)
    if claim.one_host:
        loopback = Address(LOOPBACK, port)
        name = f"distcore-{digest((str(os.getuid()), *claim.identity))}"
        return offered or loopback, name if sys.platform == "linux" else loopback
    if offered is None:
        raise ClusterError(
            f"The variables of {launcher} ({', '.join(variables.read)}) describe a job of {claim.world_size} "
            f"processes, but not where rank 0 is. Set {env.COORDINATOR} to a HOST:PORT on rank 0's machine. "
            f"{claim.advice}".rstrip()
        )
    return offered, Address(offered.host, port) if claim.port_is_taken else offered
