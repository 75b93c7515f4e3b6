"""Which node runs each task of a cluster, and at which address."""

import socket
from collections import Counter
from collections.abc import Mapping, Sequence

import attrs

from distcore.cluster import Address, Cluster, Task, gpus, interfaces, torch_variables
from distcore.cluster.address import numeric_hosts, several_free
from distcore.errors import ClusterError
from distcore.launch.job import MAX_PROCESSES, Worker
from distcore.launch.nodes import NodeStore

_SERVERS = ("ps", "input")
_ADDRESSED = ("worker", "ps")
"""The jobs that get free ports if they have no targets."""


def own_tasks(
    cluster: Cluster, nodes: NodeStore, taken: Address | None, environ: Mapping[str, str]
) -> list[Worker]:
    """Return this node's processes. `taken` is the launchers' own coordinator. All nodes call this."""
    _check_same(cluster, nodes)
    tasks = cluster.tasks()
    hosts = dict.fromkeys(task.address.host for task in tasks if task.address)
    places = place(tasks, nodes.exchange([host for host in hosts if _is_here(host)]))
    cluster, master = _with_addresses(cluster, tasks, places, nodes, taken)
    own = [task for task, node in zip(cluster.tasks(), places, strict=True) if node == nodes.number]
    training = sum(task.job == "worker" for task in own)
    visible = gpus.share_out([getattr(cluster, task.job).gpus_per_replica for task in own], training, environ)
    workers = []
    for index, (task, devices) in enumerate(zip(own, visible, strict=True)):
        view, rank, variables = task.cluster, None, {gpus.VISIBLE_DEVICES: devices}
        if task.job == "worker":  # They come first.
            view, rank = attrs.evolve(view, local_rank=index, local_world_size=training), task.index
            if cluster.synchronous:
                variables |= torch_variables.describe(view, nodes.number, master)
        workers.append(
            Worker(str(task), str(task), variables | view.to_environ(), rank, task.job in _SERVERS)
        )
    return workers


def place(tasks: Sequence[Task], hosts_of_nodes: Sequence[Sequence[str]]) -> list[int]:
    """Return each task's node: one that has its target's host. A job is spread evenly over those."""
    kinds = [(task.job, task.address.host if task.address else None) for task in tasks]
    sizes, seen, places = Counter(kinds), Counter[tuple[str, str | None]](), []
    for task, kind in zip(tasks, kinds, strict=True):
        able = [node for node, hosts in enumerate(hosts_of_nodes) if kind[1] is None or kind[1] in hosts]
        if not able:
            raise ClusterError(
                f"The target of {task} is {task.address}, which is on no node of this job. Correct it, leave "
                "the targets out, or run the command on that host too, with --nodes and --node-rank."
            )
        places.append(able[seen[kind] * len(able) // sizes[kind]])
        seen[kind] += 1
    loads = Counter(places)
    for node in range(len(hosts_of_nodes)):
        if not 0 < loads[node] <= MAX_PROCESSES:
            raise ClusterError(
                f"Node {node} would run {loads[node]} of the cluster's {len(tasks)} tasks, and a node runs "
                f"from 1 to {MAX_PROCESSES}. Change the number of nodes, the replicas or the targets."
            )
    return places


def _check_same(cluster: Cluster, nodes: NodeStore) -> None:
    # Each host may mount the log folder somewhere else.
    descriptions = nodes.exchange(attrs.evolve(cluster, logdir="").to_environ())
    for node, description in enumerate(descriptions):
        if description != descriptions[0]:
            raise ClusterError(f"Node {node}'s cluster differs from node 0's. Give every node the same file.")


def _is_here(host: str) -> bool:
    try:
        return any(map(interfaces.is_own, numeric_hosts(host)))
    except socket.gaierror:
        return False


def _with_addresses(
    cluster: Cluster, tasks: Sequence[Task], places: Sequence[int], nodes: NodeStore, taken: Address | None
) -> tuple[Cluster, Address]:
    """Return the cluster with free ports where it names none, and one more address for PyTorch's store."""
    spare = several_free(places.count(nodes.number) + 2, nodes.host)
    free = [map(Address.parse, offer) for offer in nodes.exchange(list(map(str, spare)))]
    specs = {}
    for job in _ADDRESSED:
        spec = getattr(cluster, job)
        found = [next(free[node]) for task, node in zip(tasks, places, strict=True) if task.job == job]
        if not spec.targets and len(found) == spec.replicas:
            specs[job] = attrs.evolve(spec, targets=found)
    if taken and taken in cluster.ps.addresses:
        raise ClusterError(f"{taken} is both a server's target and the nodes' coordinator. Change one port.")
    coordinator = next(free[places[0]]) if cluster.coordinator in (None, taken) else cluster.coordinator
    return attrs.evolve(cluster, coordinator=coordinator, **specs), next(free[places[0]])
