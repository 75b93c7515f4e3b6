"""What to run, and what each of its processes is given."""

import os
import secrets
from collections.abc import Iterable, Mapping

import attrs

from distcore.cluster import Address, Cluster
from distcore.cluster import environment as env
from distcore.cluster.devices import MAX_DEVICES_PER_PROCESS
from distcore.errors import ArgumentError
from distcore.launch import cores, gpus

MAX_PROCESSES = 256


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


def _check_count(what: str, value: object, limit: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= limit:
        raise ArgumentError(f"The number of {what} is {value!r:.40}. Give a whole number from 1 to {limit}.")


@attrs.frozen
class LocalJob:
    """Copies of one command that work together on this machine."""

    command: tuple[str, ...] = attrs.field(converter=_to_command)
    """The program and its arguments."""
    processes: int
    backend: str | None = None
    devices_per_process: int | None = None
    environ: Mapping[str, str] = attrs.field(factory=dict, converter=_to_environ, hash=False)
    """Variables added to the launcher's own."""
    pin: bool = True
    """Whether each rank is confined to its share of the cores."""
    cpu: bool = False
    """Whether the GPUs are hidden from the job."""

    def __attrs_post_init__(self) -> None:
        _check_count("processes", self.processes, MAX_PROCESSES)
        if self.devices_per_process is not None:
            _check_count("devices per process", self.devices_per_process, MAX_DEVICES_PER_PROCESS)


@attrs.frozen
class Worker:
    """One process to start."""

    rank: int
    command: tuple[str, ...]
    environ: Mapping[str, str] = attrs.field(repr=False, hash=False)
    cpus: tuple[int, ...]
    """The CPUs it is pinned to; empty when it is not pinned."""


def plan_workers(job: LocalJob) -> list[Worker]:
    """Share this machine out among the ranks, for one attempt: every call picks a new port and token."""
    common = {"PYTHONUNBUFFERED": "1", **os.environ, **job.environ, env.TOKEN: secrets.token_hex(32)}
    if job.backend is not None:
        common[env.BACKEND] = job.backend
    if job.devices_per_process is not None:
        common[env.DEVICES_PER_PROCESS] = str(job.devices_per_process)
    if job.cpu:
        common[gpus.VISIBLE_DEVICES] = ""
    gpus.check_enough(job.processes, common)

    coordinator = Address.free()
    workers = []
    for rank, share in enumerate(cores.share_out(cores.available(), job.processes)):
        cluster = Cluster(rank=rank, world_size=job.processes, coordinator=coordinator)
        environ = common | cores.thread_limits(len(share) or 1, common) | cluster.to_environ()
        workers.append(Worker(rank, job.command, environ, share if job.pin else ()))
    return workers
