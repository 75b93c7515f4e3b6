"""Choosing the rank, environment and cores of each process on this node."""

import logging
import os
from collections.abc import Sequence

from distcore.cluster import Address, Cluster, gpus
from distcore.cluster import environment as env
from distcore.errors import ArgumentError
from distcore.launch import cores, tasks
from distcore.launch.job import LocalJob, ProcessRole, WorkerSpec
from distcore.launch.nodes import NodeStore
from distcore.launch.restarts import Attempt

logger = logging.getLogger("distcore")


def plan_workers(job: LocalJob, nodes: NodeStore, attempt: Attempt) -> list[WorkerSpec]:
    """Share this machine out for one attempt, with new ports and a new token. All nodes call this."""
    common = {"PYTHONUNBUFFERED": "1", **os.environ, **job.environ, env.TOKEN: nodes.new_token()}
    for name, value in [
        (env.ATTEMPT, attempt.number),
        (env.BACKEND, job.backend),
        (env.DEVICES_PER_PROCESS, job.devices_per_process),
        (env.INTERFACE, job.node.interface),
        (gpus.VISIBLE_DEVICES, "" if job.cpu else None),
    ]:
        if value is not None:
            common[name] = str(value)
    if nodes.size == 1:  # Loopback is all that it needs.
        common.pop(env.INTERFACE, None)
    nodes.agree("backend", common.get(env.BACKEND))
    nodes.agree("number of devices per process", common.get(env.DEVICES_PER_PROCESS))
    nodes.agree("use of --cluster", job.cluster is not None)
    nodes.agree("use of --trace", job.trace is not None)
    nodes.agree("maximum of restarts", job.max_restarts)
    nodes.agree("minimum of processes", job.min_processes)
    if attempt.size < (job.min_processes or 0):
        raise ArgumentError(
            f"The minimum of processes is {job.min_processes}, and the job has only {attempt.size}. Lower it."
        )
    if job.cluster is not None:
        parts = tasks.own_parts(job.cluster, nodes, job.node.coordinator if nodes.size > 1 else None, common)
    else:
        parts = _ranks(attempt, nodes)
        if len(parts) != job.processes:  # A rank that was given up may have failed because of its GPU.
            common |= gpus.of_slots(attempt.slots[nodes.number], common)
        gpus.check_enough(len(parts), common)
    nodes.contents = dict(nodes.exchange([nodes.number, _listing(parts)]))

    workers = []
    for part, share in zip(parts, cores.share_out(cores.available(), len(parts)), strict=True):
        environ = common | cores.thread_limits(len(share) or 1, common) | dict(part.environ)
        workers.append(WorkerSpec(part, job.command, environ, share if job.pin else ()))
        logger.debug("%s gets the CPUs %s", part.name, workers[-1].cpus or "of the launcher")
    logger.info("attempt %d starts %s", attempt.number, _listing(parts) or "nothing on this node")
    return workers


def _listing(parts: Sequence[ProcessRole]) -> str:
    if len(parts) > 1 and all(part.name == f"rank {part.rank}" for part in parts):
        return f"ranks {parts[0].rank} to {parts[-1].rank}"
    return ", ".join(part.name for part in parts[:8]) + " and more" * (len(parts) > 8)


def _ranks(attempt: Attempt, nodes: NodeStore) -> list[ProcessRole]:
    coordinators = dict(nodes.exchange([nodes.number, str(Address.free(nodes.host))]))
    first, processes = attempt.first_rank(nodes.number), len(attempt.slots[nodes.number])
    parts = []
    for rank in range(first, first + processes):
        cluster = Cluster(
            rank=rank,
            world_size=attempt.size,
            local_rank=rank - first,
            local_world_size=processes,
            coordinator=coordinators[attempt.nodes[0]],
        )
        parts.append(
            ProcessRole(str(rank), f"rank {rank}", cluster.to_environ(), reads_input=rank == 0, rank=rank)
        )
    return parts
