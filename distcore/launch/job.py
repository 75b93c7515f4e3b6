"""The description of a job to launch, and of each of its processes."""

import os
from collections.abc import Iterable, Mapping

import attrs

from distcore.cluster import Address, Cluster
from distcore.cluster.devices import MAX_DEVICES_PER_PROCESS
from distcore.errors import ArgumentError

MAX_PROCESSES = 256
MAX_NODES = 16384
MAX_JOIN_SECONDS = 1e6
MAX_GRACE = 86_400
MAX_RESTARTS = 1_000_000


def _to_command(value: Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    words = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else []
    if not words or not all(isinstance(word, str | os.PathLike) for word in words):
        raise ArgumentError(
            f"command is {value!r:.100}. Give a list of strings, such as [sys.executable, 'train.py']."
        )
    return tuple(os.fspath(word) for word in words)


def _to_environ(value: Mapping[str, str]) -> Mapping[str, str]:
    for name, text in value.items():
        if not (isinstance(name, str) and isinstance(text, str)):
            raise ArgumentError(f"environ maps {name!r} to {text!r:.100}. Give names and values as strings.")
    return dict(value)


def _check_count(what: str, value: object, limit: int, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= limit:
        raise ArgumentError(
            f"The number of {what} is {value!r:.40}. Give a whole number from {least} to {limit}."
        )


def _to_path(value: str | os.PathLike[str] | None) -> str | None:
    if value is not None and not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise ArgumentError(f"trace is {value!r:.100}. Give the path of a file, such as 'out.json'.")
    return None if value is None else os.fspath(value)


def _to_address(value: Address | str | None) -> Address | None:
    return value if value is None or isinstance(value, Address) else Address.parse(str(value))


@attrs.frozen(kw_only=True)
class Node:
    """This machine's place among those of a job, each of which runs a launcher. The default is alone."""

    rank: int = 0
    count: int = 1
    coordinator: Address | None = attrs.field(default=None, converter=_to_address)
    """Where node 0's launcher listens for the others."""
    interface: str | None = None
    """The name or address of the network interface on which this node's processes serve."""
    join_timeout: float = 600.0
    """Seconds to wait for the other nodes to start, and before a restart for a lost one to come back."""

    def __attrs_post_init__(self) -> None:
        _check_count("nodes", self.count, MAX_NODES)
        if type(self.rank) is not int or not 0 <= self.rank < self.count:
            raise ArgumentError(
                f"The node rank is {self.rank!r:.40} and the number of nodes is {self.count}. "
                f"Give each node its own rank from 0 to {self.count - 1}."
            )
        if self.count > 1 and self.coordinator is None:
            raise ArgumentError(
                f"A job of {self.count} nodes needs a coordinator. Give every node the same HOST:PORT, "
                "a free port on node 0."
            )
        if not isinstance(self.interface, str | None):
            raise ArgumentError(f"interface is {self.interface!r:.40}. Give a name, such as 'eth0'.")
        if not (isinstance(self.join_timeout, int | float) and 0 < self.join_timeout <= MAX_JOIN_SECONDS):
            raise ArgumentError(
                f"The join timeout is {self.join_timeout!r:.40}. "
                f"Give seconds, above 0 and at most {MAX_JOIN_SECONDS:.0f}."
            )


@attrs.frozen
class LocalJob:
    """Copies of one command on this machine, which work together and with those of any other nodes."""

    command: tuple[str, ...] = attrs.field(converter=_to_command)
    """The program and its arguments."""
    processes: int | None = None
    """How many ranks this machine runs. A job has either this or a `cluster`."""
    backend: str | None = attrs.field(default=None, kw_only=True)
    devices_per_process: int | None = attrs.field(default=None, kw_only=True)
    environ: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, converter=_to_environ, hash=False)
    """Variables added to the launcher's own."""
    pin: bool = attrs.field(default=True, kw_only=True)
    """Whether each rank is confined to its share of the cores. Ranks that use GPUs never are."""
    cpu: bool = attrs.field(default=False, kw_only=True)
    """Whether the GPUs are hidden from the job."""
    cluster: Cluster | None = attrs.field(default=None, kw_only=True)
    """The jobs whose tasks to run, one process for each."""
    node: Node = attrs.field(default=Node(), kw_only=True)
    grace: float = attrs.field(default=30.0, kw_only=True)
    """Seconds that the processes have to save their work when the launcher gets SIGTERM."""
    max_restarts: int = attrs.field(default=0, kw_only=True)
    """How often the job is started again after a failure."""
    min_processes: int | None = attrs.field(default=None, kw_only=True)
    """How few processes, on all nodes together, a restart may have. By default, it has them all."""
    trace: str | None = attrs.field(default=None, kw_only=True, converter=_to_path)
    """The file in which node 0 writes the timeline of all processes."""

    def __attrs_post_init__(self) -> None:
        if self.cluster is None:
            _check_count("processes", self.processes, MAX_PROCESSES)
        elif not isinstance(self.cluster, Cluster):
            raise ArgumentError(
                f"cluster is {self.cluster!r:.100}. Give a Cluster, as from Cluster.from_file."
            )
        elif self.processes is not None:
            raise ArgumentError("A cluster says how many processes there are. Give only one of the two.")
        if not isinstance(self.node, Node):
            raise ArgumentError(f"node is {self.node!r:.100}. Give a Node, or leave it out.")
        if self.devices_per_process is not None:
            _check_count("devices per process", self.devices_per_process, MAX_DEVICES_PER_PROCESS)
        if not isinstance(self.grace, int | float) or not 0 <= self.grace <= MAX_GRACE:
            raise ArgumentError(f"The grace is {self.grace!r}. Give 0 to {MAX_GRACE} seconds.")
        _check_count("restarts", self.max_restarts, MAX_RESTARTS, least=0)
        if self.min_processes is not None:
            self._check_shrinking()

    def _check_shrinking(self) -> None:
        _check_count("processes to keep", self.min_processes, MAX_PROCESSES * self.node.count)
        if self.cluster is not None:
            raise ArgumentError(
                "A cluster fixes its tasks, so it cannot shrink. Give no minimum of processes."
            )
        if not self.max_restarts:
            raise ArgumentError("A job shrinks only when it restarts. Give a maximum of restarts too.")


@attrs.frozen
class Worker:
    """One process that the launcher starts."""

    label: str
    """What its lines of output start with."""
    name: str
    """What messages call it."""
    environ: Mapping[str, str] = attrs.field(repr=False, hash=False)
    rank: int | None = None
    """None for a task that does not train. Rank 0 reads standard input."""
    serves: bool = False
    """Whether it is needed only until the tasks that train have ended."""
    cpus: tuple[int, ...] = ()
    """The CPUs it is pinned to; empty when it is not pinned."""
