"""Joining a job."""

import logging
import numbers
import os
from collections.abc import Sequence

import attrs

from distcore import logs
from distcore.backend import Job, Network, discovery
from distcore.backend.leaving import Leaving
from distcore.cluster import Cluster, Device, detection
from distcore.cluster import environment as env
from distcore.cluster.devices import MAX_DEVICES_PER_PROCESS
from distcore.comm.shm import SharedMemory
from distcore.control import threads
from distcore.control.checks import RankChecks
from distcore.control.messenger import Messenger
from distcore.control.store import RankStore
from distcore.control.watchdog import Watchdog
from distcore.errors import ArgumentError
from distcore.runtime import data_workers, timeline
from distcore.runtime.forks import Resources
from distcore.runtime.role import collective_cluster
from distcore.runtime.runtime import Runtime

logger = logging.getLogger("distcore")

MAX_TIMEOUT = 1e6


def init(
    backend: str | None = None,
    *,
    cluster: Cluster | None = None,
    devices_per_process: int | None = None,
    timeout: float = 600.0,
) -> Runtime:
    """Join the job and return its runtime. Every rank calls this, before the framework computes anything.

    Args:
        backend: Defaults to ``$DISTCORE_BACKEND``, else the framework already imported, else the only one
            installed.
        cluster: Defaults to `Cluster.detect`, which without a launcher is a one-process job.
        devices_per_process: Defaults to what the launcher was told, else to this task's job spec, else 1.
            On JAX, ranks that are each alone on their host then take all its GPUs or TPUs.
        timeout: Seconds to wait for another rank, at start-up and in each collective.
    """
    logs.configure(os.environ.get(env.LOG))
    if not isinstance(timeout, numbers.Real) or not 0 < timeout <= MAX_TIMEOUT:
        raise ArgumentError(f"timeout is {timeout!r}. Give seconds, above 0 and at most {MAX_TIMEOUT:.0f}.")
    if cluster is not None and not isinstance(cluster, Cluster):
        raise ArgumentError(f"cluster is a {type(cluster).__name__}. Pass a dc.Cluster, or leave it out.")
    described = detection.cluster_to_join(cluster)
    chosen = _device_count(devices_per_process, described)
    devices_per_process = chosen or 1
    registry = discovery.discover()
    name = backend or os.environ.get(env.BACKEND)
    info = registry.find(name) if name else registry.choose()
    factory = discovery.load(info)
    cluster = collective_cluster(described, factory)
    factory.prepare_process(cluster.world_size)

    with Resources() as resources:
        if cluster.world_size > 1:
            resources.enter_context(threads.owning_job())
        resources.enter_context(data_workers.protecting(data_workers.LOADERS))
        store = RankStore(cluster, timeout, os.environ.get(env.TOKEN, ""))
        resources.callback(store.close)
        store.agree("backend", info.name)
        store.agree("devices_per_process", devices_per_process)
        if cluster.world_size > 1:  # From here on, it relays the store's tables.
            messenger = Messenger(store, float(timeout))
            resources.callback(messenger.close)
        job = Job(
            cluster=detection.with_local_rank(cluster, store.exchange),
            devices_per_process=devices_per_process,
            may_take_all_devices=chosen is None,
            timeout=float(timeout),
            host=store.host,
            reduce=store.reduce,
        )
        watchdog = checks = None
        if cluster.world_size > 1:
            watchdog = Watchdog(store, messenger, job.timeout)
            resources.callback(watchdog.close)
            resources.enter_context(Leaving(watchdog))
            job = attrs.evolve(job, reduce=watchdog.reduce, linger=watchdog.linger, check=watchdog.check)
        memory = SharedMemory(cluster.rank, cluster.world_size, job.exchange, timeout)
        resources.callback(memory.close)
        started = factory(job)
        resources.callback(started.close)
        store.agree("device type", started.device_type)
        if memory.reason and not memory.disabled and cluster.rank == 0 and cluster.world_size > 1:
            logger.warning(
                "distcore uses %s's own collectives, not shared memory: %s", info.name, memory.reason
            )
        devices = _number_devices(memory.host_of, started.job.devices_per_process, started.device_type)
        if watchdog:
            checks = RankChecks(started.ops, memory, messenger, watchdog, started.device_type == "cpu")
            resources.callback(checks.close)
            resources.guard(checks)
            watchdog.stalls.compiled = started.running_collective
            watchdog.stalls.spins = started.device_type != "cpu"
            watchdog.abort_own, watchdog.abort_framework = checks.abort, started.abort
            resources.enter_context(Leaving(watchdog, started))
        network = Network(started.ops, started.engine, memory, devices, cluster.rank, checks)
        timeline.follow()
        network.world()
        runtime = Runtime(started, network, resources, described)
        if watchdog:
            network.last_steps.listen(watchdog.membership)
            watchdog.stalls.starting = False
        logger.info("rank %d of %d has joined, on %s", cluster.rank, cluster.world_size, info.name)
        return runtime


def _device_count(given: int | None, cluster: Cluster) -> int | None:
    """Return the number of devices that the program, the launcher or the job spec chose, if any did."""
    count = env.read_count(os.environ, env.DEVICES_PER_PROCESS) if given is None else given
    if count is None:
        count = cluster.num_devices_per_replica
        if count == 1 and not (cluster.job_spec.gpus_per_replica or cluster.tpus_per_replica):
            return None
    if not isinstance(count, numbers.Integral) or not 1 <= count <= MAX_DEVICES_PER_PROCESS:
        raise ArgumentError(f"devices_per_process is {count!r}. Give 1 to {MAX_DEVICES_PER_PROCESS}.")
    return int(count)


def _number_devices(host_of: Sequence[int], per_process: int, device_type: str) -> list[Device]:
    return [
        Device(rank * per_process + index, rank, index, device_type, host)
        for rank, host in enumerate(host_of)
        for index in range(per_process)
    ]
