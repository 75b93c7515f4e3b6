"""What a backend provides."""

import contextlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar

from distcore.allreduce import Engine
from distcore.backend.defaults import AbsentPartError, NestTraining, NoSharding, describe_nest
from distcore.backend.job import Job
from distcore.backend.network import Lane, Network, Partition
from distcore.backend.sharding import Sharding
from distcore.backend.training import Training
from distcore.backend.worker import Worker
from distcore.errors import CommunicationError
from distcore.parameters import Parameter
from distcore.tensors import Tensor, TensorOps
from distcore.variables.wrapper import Placement


class Backend(ABC):
    """One framework, connected to the other ranks of a job. Constructing it is collective.

    A process may open several runtimes in its life, so a backend reuses whatever its framework can start
    only once.
    """

    name: ClassVar[str]
    differentiates: ClassVar[bool] = True
    """Whether the framework has autodiff."""
    traces_collectives: ClassVar[bool] = True
    """Whether collectives between processes also work inside the functions that the framework traces."""
    engine_takes_threads: ClassVar[bool] = True
    """Whether two threads may run the framework's collectives at once, each on its own lane."""
    parts: ClassVar[Mapping[str, str]] = {}
    """``module:name`` of each optional part, imported when used: "checkpoints", "roles" and "servers"."""
    version: str
    """Of the framework."""
    device_type: str = "cpu"
    """Of this process's `job.devices_per_process` devices."""
    ops: TensorOps

    def __init__(self, job: Job) -> None:
        self.job = job
        self.async_worker = Worker()
        """Runs what is on `Lane.ASYNC`."""

    @classmethod  # noqa: B027
    def prepare_process(cls, world_size: int) -> None:
        """Do what must come before `dc.init` starts any thread."""

    @abstractmethod
    def engine(self, partition: Partition, lane: Lane) -> Engine:
        """Return the framework's collectives among the ranks in this rank's part, in ascending order.

        The ranks of a part all call this, once per partition and lane. Parts have two ranks or more.
        """

    def training(self, network: Network, placement: Placement) -> Training:
        """Return the framework's side of training. Called once, after every rank has started.

        By default a model is a nest of tensors, and nothing takes gradients: set `differentiates` to False.
        """
        return NestTraining(network, placement)

    def sharding(self, network: Network) -> Sharding:
        """Return the framework's side of sharded tensors and variables. Called once, before `training`.

        By default there are none, and the calls that would make one raise `UnsupportedError`.
        """
        return NoSharding(network)

    @classmethod
    def parameters_of(cls, factory: Callable[[], Any]) -> list[Parameter]:
        """Describe the model that a factory builds, without a job and, if possible, without its memory."""
        return describe_nest(factory())

    def unwaited(self) -> contextlib.AbstractContextManager[None]:
        """Return a scope in which the engine may return before it has finished. See `receive`."""
        return contextlib.nullcontext()

    def receive(self, tensors: Sequence[Tensor]) -> None:
        """Take over tensors that were made by `async_worker` or in `unwaited`, and raise any late failure."""
        self.async_worker.receive(tensors)

    @classmethod
    def part(cls, name: str) -> Any:
        """Return the class of an optional part."""
        if name not in cls.parts:
            raise AbsentPartError(name)
        return pkgutil.resolve_name(cls.parts[name])

    def running_collective(self) -> Hashable | None:
        """Return a key for the collective that compiled code is running, if that can be known.

        The watchdog's thread asks twice a second.
        """
        return None

    def abort(self, error: CommunicationError) -> None:  # noqa: B027
        """Make the framework's running and later collectives fail, if it can, and leave local work alone.

        The watchdog's thread calls this. A process whose call still does not return is ended.
        """

    def failure_behind(self, error: BaseException) -> CommunicationError | None:
        """Return distcore's form of an error, if it is how the framework says that a collective failed."""
        return None

    def finish(self) -> None:  # noqa: B027
        """Wait for background work when this rank exits without an error, as other ranks may need it."""

    def close(self) -> None:  # noqa: B027
        """Release what the backend holds. Never waits for a rank that may have failed."""

    def keep_untraced(self, functions: Sequence[Callable[..., Any]]) -> None:  # noqa: B027
        """Keep a compiler that reads bytecode out of these functions of the core. Called at start-up."""
