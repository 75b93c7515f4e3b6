"""The description of the job that a backend gets when it starts."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable
from types import ModuleType
from typing import Any

import attrs

from distcore.cluster import Address, Cluster, gpus, interfaces
from distcore.cluster.address import family_of
from distcore.cluster.binding import listening_only_at
from distcore.control import store
from distcore.control.watchdog import explain
from distcore.errors import CommunicationError


class OnHost:
    """Keeps a framework's sockets on one address of this machine."""

    __slots__ = ()
    host: str

    @property
    def interface(self) -> str | None:
        """The name of the network interface that has `host`."""
        return interfaces.name_of(self.host)

    def listen(self) -> socket.socket:
        """Return a socket that listens on a free port of `host`, and nowhere else."""
        return socket.create_server((self.host, 0), family=family_of(self.host), backlog=socket.SOMAXCONN)

    def restricting(self, address: Address, package: ModuleType) -> contextlib.AbstractContextManager[None]:
        """Return the scope in which to start a package's server, which would listen on every address."""
        return listening_only_at(address, package)


@attrs.frozen(kw_only=True)
class Job(OnHost):
    """What a backend needs to connect its framework: the cluster, a timeout and an exchange of values."""

    cluster: Cluster
    devices_per_process: int
    may_take_all_devices: bool = False
    """Whether nobody chose that number. A backend may then raise it in its own `Backend.job`."""
    timeout: float
    """Seconds that a collective may wait for a peer."""
    host: str
    """The address of this machine on which the framework should listen."""
    reduce: store.Reduce
    """``reduce(value, combine)`` gives all ranks what rank 0 combines from their JSON values, by rank."""
    linger: Callable[[float], None] = lambda seconds: None
    """In `Backend.close`, waits up to that long for the other ranks to be closing too."""
    check: Callable[[], None] = lambda: None
    """Raises `CommunicationError` if a rank has died or is out of reach. Any thread may call it."""

    @property
    def exchange(self) -> Callable[[Any], list[Any]]:
        """Gives every rank each rank's JSON value, such as a port. All ranks call it in the same order."""
        return functools.partial(store.exchange, self.reduce)

    def own_gpus(self, visible: int | None = None) -> range:
        """Return the indices of this process's GPUs among the visible ones, counted if not given."""
        visible = gpus.count(os.environ) if visible is None else visible
        return gpus.own(visible, self.cluster.local_rank, self.devices_per_process)

    def direct_nccl(self) -> None:
        """Have NCCL use the `interface`, unless the user has chosen one."""
        interfaces.direct_nccl(self.host)

    @staticmethod
    def explain(error: CommunicationError) -> CommunicationError:
        """Return an error that names the rank at fault, or the same one if no rank is late or gone."""
        return explain(error)
