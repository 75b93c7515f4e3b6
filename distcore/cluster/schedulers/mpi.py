"""The variables of Open MPI's mpirun and of Hydra, which is the mpiexec of MPICH and its derivatives."""

import contextlib
import os

import attrs

from distcore.cluster import environment as env
from distcore.cluster.schedulers import slurm
from distcore.cluster.schedulers.claims import Claim, Variables, read_ranks
from distcore.errors import ClusterError

_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
# Before version 5 a job's number has only 16 bits of its own, so the server's address is added.
_OPEN_MPI_JOB = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMIX_SERVER_URI2")
_HYDRA_PROXY = "hydra_pmi_proxy"


def open_mpi(variables: Variables) -> Claim | None:
    if not variables.has(*_OPEN_MPI[:2]):
        return None
    claim = read_ranks(variables, *_OPEN_MPI)
    if variables.has("PMI_RANK") and variables.has("MPI_LOCALRANKID"):
        other = read_ranks(variables, *_HYDRA)
        if (other.rank, other.world_size) != (claim.rank, claim.world_size):
            raise ClusterError(
                f"{_OPEN_MPI[0]} and {_OPEN_MPI[1]} say rank {claim.rank} of {claim.world_size}, but "
                f"PMI_RANK and PMI_SIZE say rank {other.rank} of {other.world_size}. "
                "Unset those of the outer launcher."
            )
    job = tuple(filter(None, map(variables.text, _OPEN_MPI_JOB))) or (_starter(),)
    advice = f"Pass it on with mpirun -x {env.COORDINATOR}."
    return attrs.evolve(claim, identity=("Open MPI", *job), advice=advice)


def hydra(variables: Variables) -> Claim | None:
    if not variables.has(*_HYDRA[2:]):
        # `srun --mpi=pmi2` sets PMI_RANK and PMI_SIZE too, and Slurm's own variables say more.
        if not variables.has(*_HYDRA[:2]) or slurm.is_step(variables):
            return None
    elif variables.has("PMI_PORT") and not variables.has("PMI_SIZE"):
        raise ClusterError("PMI_PORT is set and PMI_SIZE is not. Run mpiexec without -pmi-port.")
    claim = read_ranks(variables, *_HYDRA)
    return attrs.evolve(claim, identity=("MPICH", _starter()) if claim.one_host else ())


def check_no_other(variables: Variables) -> None:
    """Refuse to let the later ranks of an unknown PMIx launcher each train alone."""
    if variables.count("PMIX_RANK"):
        raise ClusterError(
            "PMIX_RANK is set, by a launcher that does not give the size of the job. "
            f"Set {env.RANK}, {env.WORLD_SIZE} and {env.COORDINATOR}."
        )


def _starter() -> str:
    """Return the id of the process that started this host's ranks, since Hydra gives a job no name.

    That is the nearest proxy among the ancestors, whatever wrapper scripts lie between; else the parent.
    """
    import psutil  # type: ignore[import-untyped]

    with contextlib.suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            if ancestor.name() == _HYDRA_PROXY:
                return str(ancestor.pid)
    return str(os.getppid())
