"""The variables of `distcore run`, torchrun, Open MPI's mpirun and MPICH's mpiexec."""

import contextlib
import os

import attrs

from distcore.cluster import documents
from distcore.cluster import environment as env
from distcore.cluster.schedulers import slurm
from distcore.cluster.schedulers.claims import Claim, Variables, read_master, read_ranks
from distcore.cluster.schedulers.pods import POD_INDEX
from distcore.errors import ClusterError

_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_MPICH = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
# Before Open MPI 5 only 16 bits of a job's number are unique, so the server's address is added.
_OPEN_MPI_JOB = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMIX_SERVER_URI2")


def distcore_run(variables: Variables) -> Claim | None:
    names = (env.RANK, env.WORLD_SIZE, env.LOCAL_RANK, env.LOCAL_WORLD_SIZE)
    if not variables.has(*names, env.CLUSTER) or (variables.has(POD_INDEX) and not variables.has(env.RANK)):
        return None
    claim = read_ranks(variables, *names)
    # These variables hold no job id from which to name a socket, so even one host needs a coordinator.
    return attrs.evolve(claim, one_host=False, fields=documents.decode(variables.json(env.CLUSTER)))


def torchrun(variables: Variables) -> Claim | str | None:
    """Also serves the other launchers that follow PyTorch's ``env://`` convention."""
    if not variables.has("TORCHELASTIC_RUN_ID"):
        # The names are common ones, and batch scripts export WORLD_SIZE before they start any rank.
        if not variables.has("RANK"):
            return "WORLD_SIZE is set, but RANK is not" if variables.has("WORLD_SIZE") else None
        if not variables.has("WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"):
            return "RANK is set, but WORLD_SIZE is not"
    claim = read_ranks(variables, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    claim = attrs.evolve(claim, may_be_inherited=not variables.has("TORCHELASTIC_RUN_ID", "LOCAL_RANK"))
    if master := read_master(variables):
        return claim.meeting_at(master, variables.text("TORCHELASTIC_RUN_ID"))
    return attrs.evolve(claim, one_host=False, advice="Or set MASTER_ADDR and MASTER_PORT.")


def open_mpi(variables: Variables) -> Claim | None:
    if not variables.has(*_OPEN_MPI[:2]):
        return None
    claim = read_ranks(variables, *_OPEN_MPI)
    if variables.has("PMI_RANK") and variables.has("MPI_LOCALRANKID"):
        other = read_ranks(variables, *_MPICH)
        if (other.rank, other.world_size) != (claim.rank, claim.world_size):
            raise ClusterError(
                f"{_OPEN_MPI[0]} and {_OPEN_MPI[1]} say rank {claim.rank} of {claim.world_size}, but "
                f"PMI_RANK and PMI_SIZE say rank {other.rank} of {other.world_size}. "
                "Unset those of the outer launcher."
            )
    job = tuple(filter(None, map(variables.text, _OPEN_MPI_JOB))) or (_proxy_id(),)
    advice = f"Pass it on with mpirun -x {env.COORDINATOR}. MASTER_ADDR would do too."
    return attrs.evolve(claim, identity=("Open MPI", *job), advice=advice)


def mpich(variables: Variables) -> Claim | None:
    """Also serves MPICH's derivatives, which share its launcher, Hydra."""
    if not variables.has(*_MPICH[2:]):
        # `srun --mpi=pmi2` sets PMI_RANK and PMI_SIZE too, and Slurm's own variables say more.
        if not variables.has(*_MPICH[:2]) or slurm.is_step(variables):
            return None
    elif variables.has("PMI_PORT") and not variables.has("PMI_SIZE"):
        raise ClusterError("PMI_PORT is set and PMI_SIZE is not. Run mpiexec without -pmi-port.")
    claim = read_ranks(variables, *_MPICH)
    return attrs.evolve(claim, identity=("MPICH", _proxy_id()) if claim.one_host else ())


def _proxy_id() -> str:
    """Return the id of the process that started this host's ranks, which stands in for a job id.

    That is Hydra's nearest proxy among the ancestors, whatever wrapper scripts lie between; else the parent.
    """
    import psutil  # type: ignore[import-untyped]

    with contextlib.suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            if ancestor.name() == "hydra_pmi_proxy":
                return str(ancestor.pid)
    return str(os.getppid())
