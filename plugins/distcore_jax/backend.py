"""The JAX backend, which assembles its `Cluster`, `Mesh`, `ShardingSpec`, `VarWrapper` and collectives."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import attrs
import jax
import numpy as np

from distcore import CommunicationError
from distcore.allreduce import Engine, Reduction
from distcore.backend import Backend, Heap, Job, Lane, Network, Parameter, Partition, Placement
from distcore.tensors import Tensor
from distcore_jax import cluster
from distcore_jax.collectives import ProcessEngine, connect
from distcore_jax.devices import JaxDevices
from distcore_jax.models import parameters
from distcore_jax.models.sharded_init import ShardedInit
from distcore_jax.sharding import JaxSharding
from distcore_jax.tensors import JaxOps
from distcore_jax.training import JaxTraining
from distcore_jax.transport import failures, pending, threads

_LINGER_SECONDS = 3.0


class JaxBackend(Backend):
    name = "jax"
    parts: ClassVar = {
        "checkpoints": "distcore_jax.checkpoints:JaxCheckpoints",
        "roles": "distcore_jax.roles:JaxRoles",
    }
    traces_collectives = False
    engine_takes_threads = False
    version = jax.__version__
    ops: JaxOps
    _training: JaxTraining | None = None

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._serves = job.cluster.rank == 0 and not jax.distributed.is_initialized()
        if job.cluster.world_size > 1:
            threads.claim_caches()
        self._devices = cluster.start(job)
        own = self._devices[job.cluster.rank]
        self.job = attrs.evolve(job, devices_per_process=len(own))
        self.device_type = own[0].platform
        self.ops = JaxOps(JaxDevices(own))
        if job.cluster.world_size > 1:
            pending.drain_at_exit()

    @classmethod
    def prepare_process(cls, world_size: int) -> None:
        if world_size > 1 and cluster.has_only_cpus():
            Heap.share_one_arena()  # A thread of XLA takes a step's working memory as one block.

    def engine(self, partition: Partition, lane: Lane) -> Engine:
        ranks = next(part for part in partition if self.job.cluster.rank in part)
        return ProcessEngine([self._devices[rank][0] for rank in ranks], self.job.timeout)

    def sharding(self, network: Network) -> JaxSharding:
        return JaxSharding(network, self._devices)

    def training(self, network: Network, placement: Placement) -> JaxTraining:
        devices = [device for own in self._devices for device in own]
        if network.world_size > 1:
            # Gloo gives a new group only 30 s to meet, so these two meet now, while the ranks are in step.
            connect(tuple(own[0] for own in self._devices))
            connect(tuple(devices))
        if (world := network.world()).partly_shared:  # So do the groups that join the hosts.
            Reduction().algorithm.all_reduce(world, [self.ops.from_numpy(np.zeros(1, np.int32))], "sum")
        self._training = JaxTraining(network, placement, devices)
        return self._training

    def unwaited(self) -> contextlib.AbstractContextManager[None]:
        return failures.unwaited()

    def receive(self, tensors: Sequence[Tensor]) -> None:
        with failures.reporting("all_reduce"):
            jax.block_until_ready(tensors)

    def failure_behind(self, error: BaseException) -> CommunicationError | None:
        return failures.failure_behind(error)

    def finish(self) -> None:
        pending.finish()

    def close(self) -> None:
        if self._training:
            self._training.close()
        if self._serves:  # Ranks that still work need this one's coordination service to connect new groups.
            self.job.linger(_LINGER_SECONDS)

    @classmethod
    def parameters_of(cls, factory: Callable[[], Any]) -> list[Parameter]:
        return [parameter for parameter, _ in parameters.describe(ShardedInit(factory).model)]
