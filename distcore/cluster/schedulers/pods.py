"""The variables of Kubernetes's indexed Jobs, of Kubeflow Trainer and of TPU slices. Each pod is one rank."""

import attrs

from distcore.cluster import checks
from distcore.cluster import environment as env
from distcore.cluster.schedulers.claims import Claim, Variables, read_master, read_ranks
from distcore.errors import ClusterError

POD_INDEX = "JOB_COMPLETION_INDEX"

_TPU_PORT = 8482
"""That of JAX's own coordinator on TPUs."""


def indexed_job(variables: Variables) -> Claim | str | None:
    """An indexed Job tells a pod its index, but neither the number of pods nor where they are."""
    if not variables.has(POD_INDEX):
        return None
    size = variables.first(env.WORLD_SIZE, "WORLD_SIZE")
    if not variables.has(size):
        return f"{POD_INDEX} is set, but {env.WORLD_SIZE} is not"
    claim = read_ranks(variables, POD_INDEX, size, env.LOCAL_RANK, env.LOCAL_WORLD_SIZE)
    job, _, index = variables.text("HOSTNAME").rpartition("-")
    pod = f"{job if job and index == str(claim.rank) else 'JOB'}-0"
    advice = f"With a headless Service as the pods' subdomain, that is {pod:.70}.SERVICE:29400."
    return attrs.evolve(claim, one_host=False, advice=advice)


def kubeflow_jax(variables: Variables) -> Claim | None:
    """The variables are the arguments of `jax.distributed.initialize`. People also set them by hand."""
    if not variables.has("JAX_PROCESS_ID"):
        return None
    claim = read_ranks(variables, "JAX_PROCESS_ID", "JAX_NUM_PROCESSES")
    if coordinator := variables.address("JAX_COORDINATOR_ADDRESS"):
        return claim.meeting_at(coordinator)
    return attrs.evolve(claim, advice="Or set JAX_COORDINATOR_ADDRESS.")


def kubeflow_torch(variables: Variables) -> Claim | None:
    """The variables are the options of torchrun, which comes first if it has started this process."""
    if not variables.has("PET_NODE_RANK"):
        return None
    if (each := variables.text("PET_NPROC_PER_NODE")).isdigit() and each != "1":
        raise ClusterError(
            f"PET_NPROC_PER_NODE asks for {each:.20} processes on this node, but no launcher has started "
            "them. Start the program with torchrun, or set numProcPerNode to 1."
        )
    claim = read_ranks(variables, "PET_NODE_RANK", "PET_NNODES")
    if master := read_master(variables, "PET_"):
        return claim.meeting_at(master)
    return attrs.evolve(claim, advice="Or set PET_MASTER_ADDR.")


def tpu_slices(variables: Variables) -> Claim | None:
    """As in JAX, ranks count through the hosts of slice 0, then those of slice 1, and so on."""
    listed = variables.first("TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES")
    hosts, slices = variables.text(listed).split(","), variables.count("MEGASCALE_NUM_SLICES") or 1
    if not variables.has(listed) or len(hosts) * slices == 1:
        return None
    rank = _index(variables, "TPU_WORKER_ID", len(hosts), listed)
    if slices > 1:
        rank += len(hosts) * _index(variables, "MEGASCALE_SLICE_ID", slices, "MEGASCALE_NUM_SLICES")
    claim = Claim(rank=rank, world_size=len(hosts) * slices)
    first = "MEGASCALE_COORDINATOR_ADDRESS" if slices > 1 else listed
    if host := variables.text(first).partition(",")[0].partition(":")[0]:
        with checks.prefixing(f"{first}: "):
            return claim.meeting_at(checks.address(f"{host}:{_TPU_PORT}"))
    return attrs.evolve(claim, advice=f"Or set {first}.")


def _index(variables: Variables, name: str, count: int, source: str) -> int:
    index = variables.count(name)
    if index is None or index >= count:
        state = "not set" if index is None else index
        raise ClusterError(f"{name} is {state}, and {source} gives {count}. Set it to 0 to {count - 1}.")
    return index
