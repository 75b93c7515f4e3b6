"""Starting processes: ranks that make one call, and a contender's, which take orders."""

import contextlib
import json
import os
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from launching import DISTCORE, Process, call_apart
from network_hosts import address_of

from distcore.cluster.address import several_free
from race import delay

HERE = Path(__file__).resolve().parents[1]
TIMEOUT = 900


def _launcher(pinned):
    return [*DISTCORE, "run", *["--no-pin"] * (not pinned)]


def on_ranks(processes, function, *arguments, pinned=True, environ=None):
    """Call a function on every rank of a new job, and return rank 0's result. The job's output is shown."""
    launcher, shown = [*_launcher(pinned), f"-n{processes}"], {"stdout": None, "stderr": None}
    return call_apart(function, *arguments, launcher=launcher, environ=environ, timeout=3600, **shown)


class Kind(NamedTuple):
    """Contenders of the same kind share a job."""

    job: str
    environ: tuple[tuple[str, str], ...]
    mpi: bool
    pinned: bool
    processes: int
    network: int | None
    """That between the hosts, if there are several."""
    only_for: str | None

    @property
    def hosts(self):
        return self.network is not None

    @classmethod
    def of(cls, row, contender):
        """Return the kinds of job in which a contender is tried."""
        pinnings = contender.pinnings if row.processes <= len(os.sched_getaffinity(0)) else [False]
        only_for = str(row) if contender.apart else None
        environs = [tuple({**contender.environ, **tuning}.items()) for tuning in contender.tunings]
        network = (delay.NETWORK if row.delayed else 0) if row.hosts else None
        return [
            cls(contender.job, environ, contender.mpi, pinned, row.processes, network, only_for)
            for environ in environs
            for pinned in pinnings
        ]


class JobFailed(Exception):
    pass


class Job:
    def __init__(self, kind, hosts):
        self.kind = kind
        self._lines = []
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(str(folder / "orders"))
            self._listener.listen(kind.processes)
            self._listener.settimeout(1)
            environ = {"PYTHONPATH": os.pathsep.join(sys.path), **dict(kind.environ)}
            if kind.hosts:  # As one launcher would share the cores out.
                threads = max(len(os.sched_getaffinity(0)) // kind.processes, 1)
                environ |= {"DISTCORE_TOKEN": hosts.token, "OMP_NUM_THREADS": str(threads)}
            self._launchers = [
                stack.enter_context(Process(*command, environ=environ, cwd=HERE))
                for command in _commands(kind, hosts, str(folder / "orders"))
            ]
            stack.callback(self._end)
            self._stack = stack.pop_all()

    def close(self):
        self._stack.close()

    def ask(self, *order):
        """Have every rank carry an order out, and return their answers."""
        try:
            self._accept()
            for line in self._lines:
                print(json.dumps(order), file=line, flush=True)
            return [json.loads(line.readline()) for line in self._lines]
        except (OSError, ValueError) as error:
            self._end()
            told = "\n".join(str(launcher.ending()) for launcher in self._launchers)
            raise JobFailed(f"{self.kind} failed in {order}:\n{told}") from error

    def _accept(self):
        deadline = time.monotonic() + TIMEOUT
        while len(self._lines) < self.kind.processes:
            if time.monotonic() > deadline or any(each.code is not None for each in self._launchers):
                raise ConnectionError("The ranks did not start.")
            with contextlib.suppress(TimeoutError), self._listener.accept()[0] as connection:
                connection.settimeout(TIMEOUT)
                self._lines.append(connection.makefile("rw"))

    def _end(self):
        while self._lines:
            with contextlib.suppress(OSError):
                self._lines.pop().close()
        deadline = time.monotonic() + 10  # Ranks end by themselves when their lines close.
        while time.monotonic() < deadline and any(each.code is None for each in self._launchers):
            time.sleep(0.05)


def _commands(kind, hosts, path):
    meeting, *ports = (address.port for address in several_free(kind.processes + 1))
    names = [address_of(rank, kind.network) if kind.hosts else "127.0.0.1" for rank in range(kind.processes)]
    addresses = [f"{name}:{port}" for name, port in zip(names, ports, strict=True)]
    program = ["-m", "race.rank", kind.job, path, f"net{kind.network}" if kind.hosts else "lo", *addresses]
    if kind.mpi:
        mpiexec, binding = Path(sys.executable).with_name("mpiexec"), "core" if kind.pinned else "none"
        options = ["-hosts", names[0], "-iface", "lo", "-bind-to", binding, "-n", str(kind.processes)]
        return [[mpiexec, *options, sys.executable, *program]]
    run = _launcher(kind.pinned)
    if not kind.hosts:
        return [[*run, f"-n{kind.processes}", *program]]
    cores, commands = sorted(os.sched_getaffinity(0)), []
    for host in range(kind.processes):
        own = ",".join(map(str, cores[host :: kind.processes] if kind.pinned else cores))
        node = [f"--nodes={kind.processes}", f"--node-rank={host}", f"--coordinator={names[0]}:{meeting}"]
        commands.append(hosts.inside(host, "taskset", "-c", own, *run, "-n1", *node, *program, cwd=HERE))
    return commands
