"""Starting `torch.distributed.rpc` on one address, and calling the parameter servers through it."""

import contextlib
import datetime
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed import rpc

from distcore import BackendError, DistcoreError
from distcore.backend.roles import Team
from distcore_torch import _private
from distcore_torch.cluster import serve_store

_SCHEME = "distcore"
_THREADS = 8
# Without these, TensorPipe and gloo look up the host's name and listen wherever that leads.
_INTERFACE_VARIABLES = ("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")

_meetings: list[tuple[dist.Store, int, int]] = []
"""What the next `init_rpc` finds at `_SCHEME`."""


class Connection:
    """One task's RPC agent."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._store = _open_store(team)
        size = team.cluster.ps.replicas + team.cluster.worker.replicas
        options = _private.rpc_options(
            init_method=_address(), rpc_timeout=team.timeout, num_worker_threads=_THREADS
        )
        _meetings.append((self._store, team.number, size))
        try:
            with _listening_on(team.interface), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "You are using a Backend")  # It is init_rpc that does.
                rpc.init_rpc(
                    _name(team.number), rank=team.number, world_size=size, rpc_backend_options=options
                )
        except RuntimeError as error:
            raise BackendError(f"torch.distributed.rpc could not start on {team.host}: {error}") from error
        finally:
            _meetings.clear()

    def call(self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Run a function on several servers at once, and return each one's answer."""
        self._team.check()
        try:
            calls = {i: rpc.rpc_async(_name(i), function, args) for i, args in arguments.items()}
            answers = {server: call.wait() for server, call in calls.items()}
        except RuntimeError as error:
            raise self._team.explain(error) from error
        for server, answer in answers.items():
            if "error" in answer:
                raise DistcoreError(f"Server {server} could not do what this worker asked. {answer['error']}")
        return answers

    def close(self, *, together: bool) -> None:
        """Stop the agent. Together, the agents part without warning of each other's loss."""
        with contextlib.suppress(RuntimeError):  # All work is done, or an earlier error says why not.
            rpc.shutdown(graceful=together, timeout=self._team.timeout)


def _name(number: int) -> str:
    return f"distcore_task_{number}"


@functools.cache
def _address() -> str:
    dist.register_rendezvous_handler(_SCHEME, lambda url, **_: iter([_meetings[-1]]))
    return f"{_SCHEME}://"


def _open_store(team: Team) -> dist.Store:
    if team.number:
        return dist.TCPStore(*team.exchange(None)[0], timeout=datetime.timedelta(seconds=team.timeout))
    store, port = serve_store(team)
    team.exchange([team.host, port])
    return store


@contextlib.contextmanager
def _listening_on(interface: str | None) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in _INTERFACE_VARIABLES}
    os.environ.update(dict.fromkeys(before, interface) if interface else {})
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
