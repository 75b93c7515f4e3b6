"""The TensorFlow backend, which starts a `Cluster` and hands out what serves the other four interfaces."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, cast

import tensorflow as tf

from distcore import CommunicationError, DistcoreError
from distcore.allreduce import Engine
from distcore.backend import Backend, Job, Lane, Network, Parameter, Partition, Placement
from distcore.tensors import nest
from distcore_keras.layers import check_built
from distcore_tensorflow import _private, _private_cluster, cluster
from distcore_tensorflow.collectives import TensorFlowEngine
from distcore_tensorflow.devices import TensorFlowDevices
from distcore_tensorflow.models.sharded_init import meta_init
from distcore_tensorflow.models.structure import STRUCTURE
from distcore_tensorflow.sharded.launching import Launcher
from distcore_tensorflow.sharded.layouts import noting_arguments
from distcore_tensorflow.sharded.placing import Placer
from distcore_tensorflow.sharded.workarounds import running_synchronously
from distcore_tensorflow.sharding import TensorFlowSharding
from distcore_tensorflow.tensors import TensorFlowOps
from distcore_tensorflow.training import TensorFlowTraining
from distcore_tensorflow.transport.failures import failure_behind
from distcore_tensorflow.transport.ordering import Sequencer
from distcore_tensorflow.variables import refusing_retired_storage

_LINGER_SECONDS = 2.0

_private.exempt_from_autograph("distcore", "distcore_keras", "distcore_tensorflow")
_private.keep_from_autograph(DistcoreError)
_private.keep_from_operators(DistcoreError)


class TensorFlowBackend(Backend):
    name = "tensorflow"
    parts: ClassVar = {
        "checkpoints": "distcore_tensorflow.checkpoints:TensorFlowCheckpoints",
        "roles": "distcore_tensorflow.roles:TensorFlowRoles",
        "servers": "distcore_tensorflow.servers.engine:TensorFlowServers",
    }
    version = tf.__version__
    ops: TensorFlowOps
    _placer: Placer

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.device_type = cluster.start(job)
        self._resources = contextlib.ExitStack()
        self._sequencer = Sequencer() if job.cluster.world_size > 1 else None
        devices = TensorFlowDevices(self.device_type, job.devices_per_process, job.cluster.rank)
        self.ops = TensorFlowOps(self.device_type, devices, self._sequencer)

    def engine(self, partition: Partition, lane: Lane) -> Engine:
        rank = self.job.cluster.rank
        ranks = next(part for part in partition if rank in part)
        return TensorFlowEngine(self.ops, cast(Sequencer, self._sequencer), ranks, rank, lane)

    def sharding(self, network: Network) -> TensorFlowSharding:
        launcher = Launcher(self.job.devices_per_process, self._sequencer)
        self._resources.callback(launcher.close)
        self._resources.enter_context(noting_arguments())
        self._resources.enter_context(running_synchronously())
        self._resources.enter_context(refusing_retired_storage())
        if self._sequencer:
            self._resources.enter_context(self._sequencer.patching())
        self._placer = Placer(network, launcher)
        return TensorFlowSharding(network, self._placer)

    def training(self, network: Network, placement: Placement) -> TensorFlowTraining:
        training = TensorFlowTraining(network, placement, self._placer)
        self._resources.callback(training.close)
        return training

    @classmethod
    def parameters_of(cls, factory: Callable[[], Any]) -> list[Parameter]:
        with meta_init():
            model = factory()
        check_built(nest.flatten(None, model)[0])
        return [each.parameter for each in STRUCTURE.describe(model)]

    def running_collective(self) -> Hashable | None:
        return self._sequencer.running() if self._sequencer else None

    def abort(self, error: CommunicationError) -> None:
        _private_cluster.abort_collectives(str(error))

    def failure_behind(self, error: BaseException) -> CommunicationError | None:
        return failure_behind(error)

    def close(self) -> None:
        self.job.linger(_LINGER_SECONDS)  # An op returns before its last bytes have left.
        self._resources.close()
