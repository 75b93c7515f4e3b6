"""Choosing the rank, environment and cores of each process on this node."""

import logging
import os
from collections.abc import Sequence

import attrs

from distcore.cluster import Address, Cluster, gpus, interfaces, torch_variables
from distcore.cluster import environment as env
from distcore.cluster.address import several_free
from distcore.errors import ArgumentError
from distcore.launch import cores, tasks
from distcore.launch.job import LocalJob, Worker
from distcore.launch.nodes import NodeStore
from distcore.launch.restarts import Attempt

logger = logging.getLogger("distcore")


def plan_workers(job: LocalJob, nodes: NodeStore, attempt: Attempt) -> list[Worker]:
    """Share this machine out for one attempt, with new ports and a new token. All nodes call this."""
    inherited = torch_variables.without_any(os.environ)
    common = {"PYTHONUNBUFFERED": "1", **inherited, **job.environ, env.TOKEN: nodes.new_token()}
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
        own = tasks.own_tasks(job.cluster, nodes, job.node.coordinator if nodes.size > 1 else None, common)
    else:
        own = _ranks(attempt, nodes)
        if len(own) != job.processes:  # A rank that was given up may have failed because of its GPU.
            common |= gpus.of_slots(attempt.slots[nodes.number], common)
        gpus.check_enough(len(own), common)
    nodes.contents = dict(nodes.exchange([nodes.number, _listing(own)]))
    if len(own) > 1 or nodes.size > 1:  # For process groups that the program makes before `dc.init`.
        common = interfaces.engine_variables(nodes.host, common) | common

    # A share of the cores may lie on another NUMA node than the rank's GPU, which is worse than no pinning.
    pin = job.pin and not any(gpus.count(common | dict(worker.environ)) for worker in own)
    workers = []
    for worker, share in zip(own, cores.share_out(cores.available(), len(own)), strict=True):
        environ = common | cores.thread_limits(len(share) or 1, common) | dict(worker.environ)
        workers.append(attrs.evolve(worker, environ=environ, cpus=share if pin else ()))
        logger.debug("%s gets the CPUs %s", worker.name, workers[-1].cpus or "of the launcher")
    logger.info("attempt %d starts %s", attempt.number, _listing(own) or "nothing on this node")
    return workers


def _listing(workers: Sequence[Worker]) -> str:
    if len(workers) > 1 and all(worker.name == f"rank {worker.rank}" for worker in workers):
        return f"ranks {workers[0].rank} to {workers[-1].rank}"
    return ", ".join(worker.name for worker in workers[:8]) + " and more" * (len(workers) > 8)


def _ranks(attempt: Attempt, nodes: NodeStore) -> list[Worker]:
    offers = dict(nodes.exchange([nodes.number, list(map(str, several_free(2, nodes.host)))]))
    coordinator, master = map(Address.parse, offers[attempt.nodes[0]])
    first, processes = attempt.first_rank(nodes.number), len(attempt.slots[nodes.number])
    workers = []
    for rank in range(first, first + processes):
        cluster = Cluster(
            rank=rank,
            world_size=attempt.size,
            local_rank=rank - first,
            local_world_size=processes,
            coordinator=coordinator,
        )
        variables = torch_variables.describe(cluster, attempt.nodes.index(nodes.number), master)
        workers.append(Worker(str(rank), f"rank {rank}", variables | cluster.to_environ(), rank))
    return workers
