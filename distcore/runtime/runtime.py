"""The object through which a program uses its job."""

import atexit
import contextlib
import numbers
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from distcore.backend import Backend, Network
from distcore.backend.leaving import Ending, fail_at_exit
from distcore.cluster import Cluster, Device
from distcore.errors import ArgumentError, DriftError
from distcore.runtime.collective_api import CollectiveApi
from distcore.runtime.fast_path import FastPath
from distcore.runtime.guards import Allow, allow
from distcore.runtime.handles import Background
from distcore.runtime.means import Mean
from distcore.runtime.role import TaskRole
from distcore.runtime.sharded import shards
from distcore.runtime.sharded.manual_tensor import ManualTensor
from distcore.runtime.sharded.sharder import Sharder
from distcore.runtime.sharded_api import ShardedApi
from distcore.runtime.training.api import TrainingApi
from distcore.runtime.untraced import untraced_functions
from distcore.tensors import Tensor, totals
from distcore.tensors.buffers import free_idle
from distcore.tensors.dtypes import host_array
from distcore.variables import VarWrapper


class Runtime(CollectiveApi, ShardedApi, TrainingApi):
    """One process's handle on a job, made by `distcore.init`.

    Collectives take one value per process: a tensor, or a nest of dicts, lists and tuples, in which None
    stays None. They run over all processes or, with `axis`, over those along an axis of the default mesh,
    or else of the latest made by `mesh`. Inside `manual` they take one value per device instead, run over
    all manual axes by default. Gradients flow through them. ``algorithm="native"`` forces the framework's
    own engine.

    With parameter servers, a worker shares no collectives: it is rank 0 of 1, and ``cluster.rank``.
    """

    def __init__(
        self,
        backend: Backend,
        network: Network,
        resources: contextlib.ExitStack,
        cluster: Cluster | None = None,
    ) -> None:
        self.backend = backend
        self.cluster: Cluster = cluster or backend.job.cluster
        self.rank: int = backend.job.cluster.rank
        self.world_size: int = backend.job.cluster.world_size
        self.devices: tuple[Device, ...] = network.devices
        self.local_devices: tuple[Device, ...] = network.local_devices
        backend.keep_untraced(untraced_functions())
        self._ops = backend.ops
        self._network = network
        self._everyone = network.checker()
        self._fast_path = FastPath(network)
        self._sharder = Sharder(backend.sharding(network), backend.job.reduce)
        self._training = backend.training(network, self._sharder)
        self._mean = Mean(self._sharder, self._training)
        self._background = Background(backend, network)
        resources.callback(self._background.close)
        resources.callback(free_idle)
        self._role = TaskRole(self.cluster, backend, resources)
        self._resources = resources.pop_all()
        self._closed = False
        self._ending = Ending()
        atexit.register(self._close_at_exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        is_normal_end = not self._closed and self._ending.error(exception[1]) is None
        self._closed = True
        atexit.unregister(self._close_at_exit)
        totals.forget()
        if self._network.checks:
            self._network.checks.leave()
        try:
            drift = self._network.last_steps.compare_at_close() if is_normal_end else None
        finally:
            self._network.last_steps.forget()
            self._resources.__exit__(*exception)
        if drift:
            raise drift

    def _close_at_exit(self) -> None:
        try:
            self.close()
        except DriftError as error:
            fail_at_exit(error)

    def __repr__(self) -> str:
        return f"<Runtime {self.backend.name}, rank {self.rank} of {self.world_size}>"

    @allow(Allow.ALWAYS)
    def close(self) -> None:
        """Leave the job. This also happens at the end of a ``with`` block and when the program exits."""
        self.__exit__(None, None, None)

    @property
    def uses_shared_memory(self) -> bool:
        """Whether ``algorithm="auto"`` sends CPU tensors between all processes through shared memory."""
        return self._network.world().shared is not None

    # Tensors

    @allow(Allow.ALWAYS)
    def tensor(self, array: Any, *, device: int = 0) -> Tensor:
        """Copy an array, with its dtype, to the device at that position in `local_devices`."""
        if not isinstance(device, numbers.Integral) or not 0 <= device < len(self.local_devices):
            raise ArgumentError(
                f"tensor: device is {device!r}. Use one from 0 to {len(self.local_devices) - 1}, a position "
                "in rt.local_devices."
            )
        ops = self._ops
        tensor = ops.from_numpy(
            host_array(ops.to_numpy(array) if ops.is_tensor(array) else array, "tensor: the value")
        )
        if device == 0:
            return tensor
        with ops.exact():
            return ops.devices.move(tensor, ops.devices.natives[device])

    @allow(Allow.ALWAYS)
    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        """Copy a tensor that this process holds whole to a NumPy array."""
        if isinstance(tensor, VarWrapper):
            tensor = tensor.value()
        if isinstance(tensor, ManualTensor) and len(local := tensor.local()) == 1:
            tensor = local[0]
        return shards.gather(self._sharder, tensor, alone=True)

    # Placement

    @allow(Allow.WHILE_OPEN)
    def place(self, model: Any, device: str | None = None, *, strategy: str | None = None) -> Any:
        """Put a model's variables on devices, and return the model. Use what is returned.

        With a `device` they all go there, and if the model is a layer, its calls run there too. Without
        one the cluster's placer chooses, by a `strategy`, for each variable that has not been placed.
        A variable that is bound for a parameter server goes there in `distribute`.
        """
        return self._role.place(model, device, strategy)

    @allow(Allow.WHILE_OPEN)
    def to_device(self, tree: Any, device: str) -> Any:
        """Return a nest with its tensors on one of this process's devices. Gradients flow back."""
        return self._role.placing.to_device(tree, device)

    @allow(Allow.WHILE_OPEN)
    def locate(self, model: Any) -> dict[str, str]:
        """Ask the framework where each variable of a model lives, and return device strings by path.

        An optimizer whose state is on parameter servers may stand for the model.
        """
        return self._role.locate(model)

    # Parameter servers

    @allow(Allow.WHILE_OPEN)
    def serve(self) -> None:
        """Be a parameter server until all workers have closed their runtimes. In sync mode, return now."""
        self._role.serve()

    @allow(Allow.WHILE_OPEN)
    def steps(self, stop: int, *, start: int = 0) -> Iterator[int]:
        """Iterate over the job's global steps, from `start` up to but not including `stop`.

        Synchronous workers each get every step. Asynchronous ones enter the loop together, with worker 0's
        `start`; then each step goes to whichever asks first, and all leave when the last one has been run.
        """
        for name, value in (("stop", stop), ("start", start)):
            if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 0:
                raise ArgumentError(f"steps: {name} is {value!r}. Give a whole number, 0 or more.")
        return self._role.steps(int(start), int(stop))
