"""Deciding which launcher's variables count."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import attrs

from distcore.cluster import environment as env
from distcore.cluster import torch_variables
from distcore.cluster.address import LOOPBACK, Address
from distcore.cluster.schedulers import launchers, pods, slurm, tf_config
from distcore.cluster.schedulers.claims import Claim, Variables, derived_port, digest, read_master
from distcore.errors import ClusterError

_READERS: dict[str, Callable[[Variables], Claim | str | None]] = {
    "distcore run": launchers.distcore_run,
    "torchrun": launchers.torchrun,
    "Open MPI": launchers.open_mpi,
    "MPICH": launchers.mpich,
    "Slurm": slurm.srun,
    "TF_CONFIG": tf_config.tf_config,
    "Kubernetes": pods.indexed_job,
    "Kubeflow's JAX runtime": pods.kubeflow_jax,
    "Kubeflow's PyTorch runtime": pods.kubeflow_torch,
    "TPU slices": pods.tpu_slices,
}
"""In order of priority. A launcher may be started by a later one, and inherit that one's variables."""

_RANKS = ("LOCAL_RANK", "PMIX_RANK", "TPU_WORKER_ID", "MEGASCALE_SLICE_ID")
_SIZES = (
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "JAX_NUM_PROCESSES", "SLURM_STEP_NUM_TASKS"),
    *("PET_NNODES", "PET_NPROC_PER_NODE", "MEGASCALE_NUM_SLICES"),
)

C = TypeVar("C")
"""`Cluster`, whose module imports this one."""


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
    environ = torch_variables.without_ours(environ)
    launcher, claim, evidence, passed_over = "", None, Variables(environ), []
    for name, reader in _READERS.items():
        variables = Variables(environ)
        try:
            answer = reader(variables)
        except ClusterError as error:
            if claim is None:
                raise
            answer = f"{launcher} comes first, so this does no harm: {error}"
        if isinstance(answer, str):
            passed_over.append((name, answer))
        elif answer and claim is None:
            launcher, claim, evidence = name, answer, variables
        elif answer and claim:
            claim = _inside(claim, evidence, answer, variables)
            says = f"it says rank {answer.rank} of {answer.world_size}"
            passed_over.append((name, f"{says}, but {launcher} comes first"))
    if claim is None:
        _check_alone(evidence)
        return Detection(cluster=make(), passed_over=tuple(passed_over))
    coordinator, place = _coordinator(launcher, claim, evidence)
    try:
        cluster = make(coordinator=coordinator, **_arguments(claim))
    except ClusterError as error:
        raise ClusterError(f"{error} (Read from {evidence}.)") from None
    read = tuple(evidence.read.items())
    return Detection(
        cluster=cluster, launcher=launcher, place=place, variables=read, passed_over=tuple(passed_over)
    )


def _inside(claim: Claim, evidence: Variables, outer: Claim, outer_evidence: Variables) -> Claim:
    """Check a claim against that of an outer launcher, and take the local rank from there if it has none."""
    if claim.may_be_inherited and claim.world_size == 1 < outer.world_size:
        raise ClusterError(
            f"{evidence} describe a job of one process, but {outer_evidence} describe one of "
            f"{outer.world_size}. Unset the stale ones."
        )
    is_same_rank = (claim.rank, claim.world_size) == (outer.rank, outer.world_size)
    if is_same_rank and claim.local_rank is claim.local_world_size is claim.fields is None:
        evidence.read |= outer_evidence.read
        return attrs.evolve(claim, local_rank=outer.local_rank, local_world_size=outer.local_world_size)
    return claim


def _check_alone(variables: Variables) -> None:
    """Raise if variables that make up no launcher's whole set still describe several processes."""
    signs = [name for name in _RANKS if variables.exceeds(name, 0)]
    if not variables.has(*slurm.JOB_ID):  # A batch script exports these for the tasks that it starts later.
        signs += [name for name in _SIZES if variables.exceeds(name, 1)]
        if variables.has("JAX_COORDINATOR_ADDRESS") and not variables.has("JAX_NUM_PROCESSES"):
            signs.append("JAX_COORDINATOR_ADDRESS")
    if signs:
        raise ClusterError(
            f"{signs[0]} is set for a job of several processes, but this one's rank or their number is "
            f"missing. Set {env.RANK}, {env.WORLD_SIZE} and {env.COORDINATOR}, or the rest of that "
            f"launcher's variables. To run alone, set {env.RANK}=0 and {env.WORLD_SIZE}=1."
        )
    if variables.has(pods.POD_INDEX) and variables.has(env.COORDINATOR, "MASTER_ADDR"):
        raise ClusterError(
            f"{pods.POD_INDEX} and a coordinator are set, but {env.WORLD_SIZE} is not. "
            "Set it to the Job's number of completions."
        )


def _arguments(claim: Claim) -> dict[str, Any]:
    """Return the arguments of `Cluster`, apart from the coordinator."""
    local_rank, local_size = claim.local_rank, claim.local_world_size
    if claim.fields is None:
        # Where a launcher gives no value, assume the smallest that fits the others.
        local_rank = (claim.rank if claim.one_host else 0) if local_rank is None else local_rank
        local_size = local_size or (claim.world_size if claim.one_host else local_rank + 1)
    local = {"local_rank": local_rank, "local_world_size": local_size}
    given = {name: value for name, value in local.items() if value is not None}
    return {"rank": claim.rank, "world_size": claim.world_size, **given, **(claim.fields or {})}


def _coordinator(
    launcher: str, claim: Claim, variables: Variables
) -> tuple[Address | None, Address | str | None]:
    """Return the coordinator to report, and where rank 0 listens."""
    given = variables.address(env.COORDINATOR)
    if given and not (claim.port_is_taken and given == claim.coordinator):
        return given, given
    if claim.world_size == 1:
        return claim.coordinator, claim.coordinator
    if not (claim.coordinator or claim.one_host) and (master := read_master(variables)):
        claim = claim.meeting_at(master)
    offered, port = claim.coordinator, derived_port(claim.identity)
    if claim.one_host:
        loopback = Address(LOOPBACK, port)
        name = f"distcore-{digest((str(os.getuid()), *claim.identity))}"
        return offered or loopback, name if sys.platform == "linux" else loopback
    if offered is None:
        raise ClusterError(
            f"The variables of {launcher} ({variables}) describe a job of {claim.world_size} "
            f"processes, but not where rank 0 is. Set {env.COORDINATOR} to a HOST:PORT on rank 0's machine. "
            f"{claim.advice}".rstrip()
        )
    return offered, Address(offered.host, port) if claim.port_is_taken else offered
