"""The PyTorch backend, which builds the parts that serve all five interfaces."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from distcore import BackendError, CommunicationError
from distcore.backend import Backend, Job, Lane, Network, Parameter, Partition, Placement
from distcore_torch._private import untraced
from distcore_torch.cluster import ProcessGroups, choose_devices, failure, is_engine_error
from distcore_torch.collectives import TorchEngine
from distcore_torch.devices import StreamWorker
from distcore_torch.mesh import Meshes
from distcore_torch.models.parameters import describe
from distcore_torch.models.pending import note_step
from distcore_torch.models.structure import Model
from distcore_torch.parallel.data.buckets import Deferral
from distcore_torch.parallel.data.reducer import Reducers
from distcore_torch.sharding import TorchSharding
from distcore_torch.tensors import TorchOps
from distcore_torch.training import TorchTraining
from distcore_torch.transport.routing import drop_routes


class TorchBackend(Backend):
    name = "torch"
    parts: ClassVar = {
        "checkpoints": "distcore_torch.checkpoints:TorchCheckpoints",
        "roles": "distcore_torch.roles:TorchRoles",
        "servers": "distcore_torch.servers.engine:TorchServers",
    }
    version = str(torch.__version__)
    network: Network

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if gpus and not torch.distributed.is_nccl_available():
            raise BackendError("This PyTorch has no NCCL. Set CUDA_VISIBLE_DEVICES='' to run on the CPU.")
        self.devices = choose_devices(job, gpus)
        """This process's devices. New tensors and distributed models go to the first."""
        device = self.devices[0]
        if gpus:
            self.device_type = "gpu"
            torch.cuda.set_device(device)
        self.ops = TorchOps(*self.devices)
        self._groups = ProcessGroups(job, device)
        self.worker = StreamWorker([device])
        self.async_worker = StreamWorker(self.devices)
        self._training: TorchTraining | None = None
        self._has_finished = job.cluster.world_size == 1
        self._step_hook = register_optimizer_step_post_hook(note_step)

    def engine(self, partition: Partition, lane: Lane) -> TorchEngine:
        rank = self.job.cluster.rank
        ranks = next(part for part in partition if rank in part)
        groups = self._groups.connect(ranks, f"{lane.name} {hash(partition)}")
        return TorchEngine(groups, ranks, rank, self.job.timeout)

    def sharding(self, network: Network) -> TorchSharding:
        self._sharding = TorchSharding(network, Meshes(self._groups, network, self.devices[0].type))
        return self._sharding

    def training(self, network: Network, placement: Placement) -> TorchTraining:
        self.network = network
        reducers = Reducers(network, self.worker, Deferral(network, self.async_worker))
        self._training = TorchTraining(network, placement, self.devices[0], reducers, self._sharding)
        return self._training

    @classmethod
    def parameters_of(cls, factory: Callable[[], Any]) -> list[Parameter]:
        try:
            with torch.device("meta"):
                model = factory()
        except (RuntimeError, TypeError):  # The factory reads values, which meta tensors lack.
            model = factory()
        leaves = Model(TorchOps(torch.device("cpu")), model, "plan").by_path()
        return [ref.description for ref in describe(leaves)]

    def keep_untraced(self, functions: Sequence[Callable[..., Any]]) -> None:
        for function in functions:
            untraced(function)

    def abort(self, error: CommunicationError) -> None:
        self._groups.abort()

    def failure_behind(self, error: BaseException) -> CommunicationError | None:
        return failure("A collective", error, self.job.timeout) if is_engine_error(error) else None

    def finish(self) -> None:
        if self._training is not None:
            with contextlib.suppress(CommunicationError):
                self.network.world().catch_up()
        self._has_finished = True
        if self.device_type == "gpu":
            for device in self.devices:
                with contextlib.suppress(RuntimeError):
                    torch.cuda.synchronize(device)

    def close(self) -> None:
        self._step_hook.remove()
        if self._training is not None:
            self._training.close()
            drop_routes(self.network)
        self.worker.close()
        self._groups.close(has_failed=not self._has_finished)
