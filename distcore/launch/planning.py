"""What each process of this node is given."""

import os

from distcore.cluster import Address, Cluster
from distcore.cluster import environment as env
from distcore.launch import cores, gpus, tasks
from distcore.launch.job import LocalJob, Part, Worker
from distcore.launch.nodes import NodeLink


def plan_workers(job: LocalJob, nodes: NodeLink) -> list[Worker]:
    """Share this machine out for one attempt, with new ports and a new token. All nodes call this."""
    common = {"PYTHONUNBUFFERED": "1", **os.environ, **job.environ, env.TOKEN: nodes.new_token()}
    for name, value in [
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
    if job.cluster is not None:
        parts = tasks.own_parts(job.cluster, nodes, job.node.coordinator if nodes.size > 1 else None, common)
    else:
        parts = _ranks(job.processes or 1, nodes)
        gpus.check_enough(len(parts), common)

    workers = []
    for part, share in zip(parts, cores.share_out(cores.available(), len(parts)), strict=True):
        environ = common | cores.thread_limits(len(share) or 1, common) | dict(part.environ)
        workers.append(Worker(part, job.command, environ, share if job.pin else ()))
    return workers


def _ranks(processes: int, nodes: NodeLink) -> list[Part]:
    counts, coordinators = zip(*nodes.exchange([processes, str(Address.free(nodes.host))]), strict=True)
    first = sum(counts[: nodes.number])
    parts = []
    for rank in range(first, first + processes):
        cluster = Cluster(
            rank=rank,
            world_size=sum(counts),
            local_rank=rank - first,
            local_world_size=processes,
            coordinator=coordinators[0],
        )
        parts.append(Part(str(rank), f"rank {rank}", cluster.to_environ(), reads_input=rank == 0))
    return parts
