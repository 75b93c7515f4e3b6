"""The reference backend: a `Cluster` of one process, any number of simulated devices, no autodiff."""

from typing import ClassVar

import numpy as np

from distcore import UnsupportedError
from distcore.allreduce import Engine
from distcore.backend import Backend, Job, Lane, Network, Partition, Placement
from distcore_numpy.sharding import NumpySharding
from distcore_numpy.tensors import NumpyOps
from distcore_numpy.training import NumpyTraining

_ONE_PROCESS = (
    "The numpy backend runs in one process. Simulate devices with devices_per_process, "
    "or use the torch, jax or tensorflow backend."
)


class NumpyBackend(Backend):
    name = "numpy"
    parts: ClassVar = {
        "checkpoints": "distcore_numpy.checkpoints:NumpyCheckpoints",
        "roles": "distcore_numpy.roles:NumpyRoles",
    }
    version = np.__version__
    differentiates = False

    def __init__(self, job: Job) -> None:
        if job.cluster.world_size > 1:
            raise UnsupportedError(_ONE_PROCESS)
        super().__init__(job)
        self.ops = NumpyOps(job.devices_per_process)

    def engine(self, partition: Partition, lane: Lane) -> Engine:
        raise UnsupportedError(_ONE_PROCESS)

    def sharding(self, network: Network) -> NumpySharding:
        return NumpySharding(network)

    def training(self, network: Network, placement: Placement) -> NumpyTraining:
        return NumpyTraining(network, placement)
