"""The parent of a job's workers, which makes sure that no process of the job outlives it.

It is a program of its own, in a session of its own, so that it survives whatever kills the launcher and is
never held up by output. It imports only the standard library, and so starts quickly.

It talks to the launcher over one socket. The launcher sends a line of JSON that describes the workers, then
one byte for each signal to pass on. The answers are JSON lines: each worker's end as it happens and, once
every process has gone, the outcome. A worker's failure ends nothing here, since it may be caused by
one that is not yet reported: the launcher decides.
"""

import contextlib
import ctypes
import functools
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
from typing import Any

GRACE_SECONDS = 3.0
"""How long processes have between being asked to end and being killed."""
PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
"""After one of these, the workers have time to save their work."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, *PREEMPTION_SIGNALS)
DISMISS = 0
"""Not a signal to pass on: it says that the servers are no longer needed."""
PREEMPT = 128
"""The launcher adds this to the number of a preemption signal that it has received."""

_SERVER_SECONDS = 5.0
"""How long dismissed servers have to end by themselves."""
_KILL_SECONDS = 10.0
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _prepare_worker(cpus: list[int]) -> None:
    """Run between fork and exec, so that every thread of the worker inherits the affinity."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if cpus and hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):  # Some sandboxes forbid it, and the job is right without it.
            os.sched_setaffinity(0, cpus)


def _report(control: socket.socket, news: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        control.sendall(json.dumps(news).encode() + b"\n")


def _descendants() -> list[int]:
    """Return every process below this one, parents first; none on a system without Linux's /proc."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


class _Supervisor:
    def __init__(self, control: socket.socket, launcher: int, grace: float) -> None:
        self._grace = grace
        self._preempted = 0
        self._control = control
        self._launcher = launcher
        self._running: dict[int, tuple[dict[str, Any], subprocess.Popen[bytes]]] = {}
        self._failure: dict[str, Any] | None = None
        self._requests: list[int] = []
        self._servers_end_at = math.inf

        self._wakeup, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self._sources = [self._wakeup, control.fileno()]
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda received, _: self._request(received))
        # Orphans, daemons included, become children of this process instead of escaping to init.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)

    def run(self, workers: list[dict[str, Any]]) -> dict[str, Any]:
        """Run the workers to the end. The outcome is empty if they all ended by themselves."""
        try:
            for worker in workers:
                if self._failure is None and not self._requests:
                    self._start(worker)
                    self._wait(0)
            while self._running and self._failure is None and not self._requests:
                self._wait(0.5)
                if time.monotonic() > self._servers_end_at:
                    self._end_servers()
            return self._failure or ({"signal": self._requests[0]} if self._requests else {})
        finally:
            self._end_all()

    def _start(self, worker: dict[str, Any]) -> None:
        try:
            process = subprocess.Popen(
                worker["command"],
                env=worker["environ"],
                stdin=None if worker["rank"] == 0 else subprocess.DEVNULL,
                stdout=worker["stdout"],
                stderr=worker["stderr"],
                pass_fds=[worker["journal"]],
                preexec_fn=functools.partial(_prepare_worker, worker["cpus"]),
            )
        except (OSError, ValueError) as error:
            self._failure = {"name": worker["name"], "error": str(error)}
        else:
            self._running[process.pid] = worker, process
        os.close(worker["stdout"])
        os.close(worker["stderr"])

    def _wait(self, seconds: float) -> None:
        """Sleep until something happens, and take note of it."""
        poll = select.poll()
        for source in self._sources:
            poll.register(source, select.POLLIN)
        ready = dict(poll.poll(seconds * 1000))
        if self._wakeup in ready:
            os.read(self._wakeup, 4096)
        # A fork of the launcher can hold the socket open after the launcher has died.
        if self._control.fileno() in self._sources and (
            self._control.fileno() in ready or os.getppid() != self._launcher
        ):
            self._read_requests()
        self._reap()

    def _read_requests(self) -> None:
        try:
            numbers = self._control.recv(64, socket.MSG_DONTWAIT)
        except OSError:
            numbers = b""
        if not numbers:
            self._sources.remove(self._control.fileno())
            self._requests = self._requests or [signal.SIGTERM]
        for number in numbers:
            if number in (signal.SIGSTOP, signal.SIGCONT):
                self._signal_all(number)
            elif number == DISMISS:
                self._servers_end_at = time.monotonic() + _SERVER_SECONDS
            elif number > PREEMPT:
                self._request(number - PREEMPT)
            else:
                self._requests.append(number)

    def _request(self, number: int) -> None:
        """Note a signal from outside. A scheduler may send it to this process as well as to the launcher."""
        if number in PREEMPTION_SIGNALS and not self._requests:
            self._preempted = number
        self._requests.append(number)

    def _reap(self) -> bool:
        """Collect the children that have ended, and return whether any is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self._running:
                worker, process = self._running.pop(pid)
                process.returncode = os.waitstatus_to_exitcode(status)
                if self._failure is None and not self._requests:
                    _report(self._control, {"ended": worker["name"], "returncode": process.returncode})

    def _end_servers(self) -> None:
        """Stop waiting for the servers, and stop caring how they end."""
        self._servers_end_at = math.inf
        servers = [pid for pid, (worker, _) in self._running.items() if worker["serves"]]
        for pid in servers:
            self._running.pop(pid)[1].returncode = 0
        if self._running:  # Otherwise everything is about to be ended.
            for pid in servers:
                os.kill(pid, signal.SIGTERM)

    def _signal_all(self, number: int) -> None:
        for pid in _descendants() or self._running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)

    def _let_workers_save(self) -> None:
        """Ask the workers alone to end. Their data loaders and their servers must outlast them."""
        asked = {pid for pid, (worker, _) in self._running.items() if not worker["serves"]}
        for pid in asked:
            os.kill(pid, self._preempted)
        self._signal_all(signal.SIGCONT)
        deadline = time.monotonic() + self._grace
        while (
            asked & self._running.keys()
            and time.monotonic() < deadline
            and signal.SIGINT not in self._requests
        ):
            self._wait(0.05)

    def _end_all(self) -> None:
        if self._preempted:
            self._let_workers_save()
        if not self._reap():
            return
        self._signal_all(signal.SIGINT if self._requests[:1] == [signal.SIGINT] else signal.SIGTERM)
        self._signal_all(signal.SIGCONT)  # A stopped process cannot act on the request.
        deadline = time.monotonic() + GRACE_SECONDS
        # A second Ctrl-C cuts the grace short. Other signals often arrive twice without meaning to.
        while self._reap() and time.monotonic() < deadline and self._requests.count(signal.SIGINT) < 2:
            self._wait(0.05)
        # Killing repeats because a process may fork between being listed and being killed.
        deadline = time.monotonic() + _KILL_SECONDS
        while self._reap() and time.monotonic() < deadline:
            self._signal_all(signal.SIGKILL)
            self._wait(0.05)


def _main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    # Peeking finds the end of the line without swallowing a signal's byte that follows it.
    line = bytearray()
    while not line.endswith(b"\n"):
        waiting = control.recv(1 << 16, socket.MSG_PEEK)
        if not waiting:
            return
        line += control.recv(waiting.find(b"\n") + 1 or len(waiting))
    description = json.loads(line)
    outcome = _Supervisor(control, description["launcher"], description["grace"]).run(description["workers"])
    _report(control, {"outcome": outcome})
    # Where there are no subreapers, the process group is the only handle on the workers' own children.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _main()
