"""The variables that srun gives each task of a job step."""

import attrs

from distcore.cluster import checks
from distcore.cluster import environment as env
from distcore.cluster.address import Address
from distcore.cluster.schedulers import hostlist
from distcore.cluster.schedulers.claims import Claim, Variables, derived_port, read_ranks
from distcore.errors import ClusterError

JOB_ID = ("SLURM_JOB_ID", "SLURM_JOBID")

_STEP_ID = ("SLURM_STEP_ID", "SLURM_STEPID")
_STEP_MARKS = (*_STEP_ID, "SLURM_STEP_NODELIST", "SLURM_STEP_NUM_TASKS")
_SIZE = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")
_HOSTS = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
_PER_NODE = "SLURM_STEP_TASKS_PER_NODE"
# Slurm numbers its batch, interactive and extern steps from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_SHELLS = ("bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh")


def is_step(variables: Variables) -> bool:
    """Whether srun started this process. A batch script has SLURM_NTASKS too, and a SLURM_PROCID of 0."""
    if not (variables.has("SLURM_PROCID") and variables.has(*_SIZE)):
        return False
    return variables.has(*_STEP_MARKS) or bool(variables.count("SLURM_PROCID"))


def srun(variables: Variables) -> Claim | str | None:
    if not is_step(variables):
        present = variables.has(*JOB_ID, "SLURM_PROCID", "SLURM_NTASKS")
        return "this is a batch script or a shell in a job, not a task that srun started" if present else None
    step = variables.text(variables.first(*_STEP_ID))
    if _is_shell(variables, step):
        return "this is the interactive shell of a job, not one of several tasks"
    size, listed = variables.first(*_SIZE), variables.first(*_HOSTS)
    claim = read_ranks(variables, "SLURM_PROCID", size, "SLURM_LOCALID")
    with checks.prefixing(f"{listed}: "):
        hosts = hostlist.expand_hosts(variables.text(listed))
    node = variables.count("SLURM_NODEID")
    if hosts and node is not None and node >= len(hosts):
        raise ClusterError(f"SLURM_NODEID is {node}, but {listed} has {len(hosts)} hosts. Make them agree.")
    identity = ("Slurm", variables.text(variables.first(*JOB_ID)), step)
    if claim.rank == 0 and node and not variables.has(env.COORDINATOR):
        raise ClusterError(
            f"SLURM_PROCID is 0 and SLURM_NODEID is {node}, but the other tasks look for rank 0 on the "
            f"step's first node. Set {env.COORDINATOR} to a HOST:PORT on this one."
        )
    return attrs.evolve(
        claim,
        local_world_size=_tasks_on_node(variables, claim, size, node),
        one_host=len(hosts) == 1,
        identity=identity,
        may_be_inherited=True,
        coordinator=Address(hosts[0], derived_port(identity)) if hosts else None,
        advice=f"Slurm's {listed} would do too.",
    )


def _is_shell(variables: Variables, step: str) -> bool:
    if step.isascii() and step.isdigit() and len(step) <= 10 and int(step) >= _FIRST_SPECIAL_STEP:
        return True
    # `srun --pty bash` makes a job that is named after the shell, which is its first step. Steps started from
    # that shell inherit the port and the name, but have higher numbers.
    return (
        variables.has("SLURM_PTY_PORT")
        and (step, variables.text("SLURM_PROCID")) == ("0", "0")
        and variables.text("SLURM_JOB_NAME").rpartition("/")[2] in _SHELLS
    )


def _tasks_on_node(variables: Variables, claim: Claim, size: str, node: int | None) -> int | None:
    if not variables.has(_PER_NODE):
        return None
    with checks.prefixing(f"{_PER_NODE}: "):
        counts = hostlist.expand_counts(variables.text(_PER_NODE))
    if sum(counts) != claim.world_size:
        raise ClusterError(
            f"{_PER_NODE} adds up to {sum(counts)} tasks, but {size} is {claim.world_size}. Make them agree."
        )
    if node is None:
        return counts[0] if len(set(counts)) == 1 else None
    if node >= len(counts) or (claim.local_rank or 0) >= counts[node]:
        raise ClusterError(
            f"{_PER_NODE} has no task {claim.local_rank or 0} (SLURM_LOCALID) on node {node} (SLURM_NODEID). "
            "Make them agree."
        )
    return counts[node]
