"""A framework's side of placing variables on devices, and of parameter servers."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from distcore.backend.contract import Backend
from distcore.backend.job import OnHost
from distcore.cluster import Cluster, DeviceName
from distcore.errors import CommunicationError
from distcore.tensors import Tensor

__all__ = ["Roles", "Servers", "Team", "Variable"]

HOST = DeviceName(type="CPU", index=0)


@attrs.frozen(eq=False)
class Variable:
    """One tensor of a model's state. A tied one appears once."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    itemsize: int
    native: Any
    """The framework's object, whose identity lasts for as long as the framework allows."""


@attrs.frozen(kw_only=True)
class Team(OnHost):
    """What a server or an asynchronous worker is told when its engine starts."""

    cluster: Cluster
    number: int
    """This task's place in an `exchange`: the servers come first, then the workers."""
    host: str
    """The address of this machine on which the engine should listen."""
    timeout: float
    exchange: Callable[[Any], list[Any]]
    """Gives every task each task's JSON value. All call it in the same order, and only while starting."""
    check: Callable[[], None]
    """Raises if a task has failed."""
    explain: Callable[[BaseException], CommunicationError]
    """Turns the framework's error for a lost connection into one that names the task at fault."""


class Servers(ABC):
    """The optional part "servers" of a backend: this task's end of the framework's parameter servers.

    All tasks construct it together, from a `Team` and the backend's `Roles`. A server's then answers workers
    on threads of its own. Only workers call the methods between `check_start` and `close`.
    """

    @classmethod  # noqa: B027
    def check_start(cls, cluster: Cluster) -> None:
        """Raise if this task cannot play its role in an asynchronous job. The backend has not started."""

    @abstractmethod
    def check(self, model: Any, optimizers: Sequence[Any]) -> None:
        """Refuse what `share` could not handle, without communicating."""

    @abstractmethod
    def share(self, model: Any, optimizers: Sequence[Any], homes: Mapping[str, DeviceName]) -> Any:
        """Keep each variable, and its optimizer state, on the server's device that its path leads to.

        Worker 0 gives the values, and has returned before the others call this. Returns the model.
        """

    @abstractmethod
    def locate(self, variables: Sequence[Variable]) -> list[DeviceName | None]:
        """Ask the engine which server's device has each variable, if any has."""

    @abstractmethod
    def locate_state(self, optimizer: Any) -> dict[str, DeviceName] | None:
        """Do the same for an optimizer's state, by name. None means that it is not a shared optimizer."""

    def synchronize(self) -> None:  # noqa: B027
        """If this worker has copies of the variables: send those that it has assigned, and renew the rest."""

    @abstractmethod
    def withdraw(self) -> None:
        """Make the shared models and optimizers ordinary again, with the servers' last values."""

    def is_lost_connection(self, error: BaseException) -> bool:
        """Whether this is how the framework tells the program's own code that a server has gone."""
        return False

    @abstractmethod
    def close(self, *, together: bool) -> None:
        """Stop the engine. Unless all tasks are known to be doing so `together`, wait for none."""


class Roles(ABC):
    """The optional part "roles" of a backend, which puts variables and layers on devices.

    A `DeviceName` without a job is one of this process's.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def devices(self) -> Mapping[DeviceName, Any]:
        """Return the framework's object for each of this process's devices, and then for its host."""
        local, kind = self.backend.ops.devices, self.backend.device_type.upper()
        own = {DeviceName(type=kind, index=index): native for index, native in enumerate(local.natives)}
        own.setdefault(HOST, local.cpu)
        return own

    @abstractmethod
    def variables(self, model: Any) -> list[Variable]:
        """Return a model's variables, in the same order in every process."""

    @abstractmethod
    def device_of(self, variable: Variable) -> DeviceName:
        """Ask the framework where a variable is, or this process's copy of it."""

    @abstractmethod
    def move(self, model: Any, devices: Mapping[str, Any]) -> Any:
        """Put variables, by path, on native devices. Returns the model, changed in place if it is mutable."""

    def transfer(self, tensor: Tensor, device: Any) -> Tensor:
        """Return a tensor's value on a native device. Its gradient goes back to where it came from."""
        return self.backend.ops.devices.move(tensor, device)

    def compute_on(self, layer: Any, device: Any) -> None:  # noqa: B027
        """Have a layer's calls run on a native device, wherever their inputs are. Ignore any other model."""

    @staticmethod
    def route_calls(layer: Any, around: Callable[..., Any], device: Any) -> None:
        """Make ``layer(...)`` run ``around(device, call, ...)``, through a subclass of the same name.

        Python looks ``__call__`` up on the class, so nothing that is stored in the object could do this.
        """
        layer.__class__ = _routed(vars(type(layer)).get("_unrouted", type(layer)), around, device)


@functools.cache
def _routed(kind: Any, around: Callable[..., Any], device: Any) -> type:
    @functools.wraps(kind.__call__)
    def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(device, functools.partial(kind.__call__, layer), *args, **kwargs)

    members = {"__call__": call, "__module__": kind.__module__, "_unrouted": kind}
    return type(kind)(kind.__name__, (kind,), members)
