"""The launcher's handle on a set of running workers."""

import contextlib
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from distcore.errors import ArgumentError
from distcore.launch import supervisor
from distcore.launch.job import Worker
from distcore.launch.outcome import Outcome


class WorkerGroup:
    """Workers under a supervisor process. Closing the group ends every process of the job."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.stdout: dict[str, int] = {}
        """For each label, the descriptor from which its standard output is read. The reader closes it."""
        self.stderr: dict[str, int] = {}
        self.failure: Outcome | None = None
        """The first failure, known as soon as it happens."""
        self._training = {worker.part.name for worker in workers if worker.part.trains}
        self._dismissed = False
        self._report = b""
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._control, remote = socket.socketpair()
            ours.enter_context(self._control)
            theirs.enter_context(remote)
            described, inherited = [], [remote.fileno()]
            for worker in workers:
                described.append(_describe(worker))
                for name, readers in (("stdout", self.stdout), ("stderr", self.stderr)):
                    reader, writer = os.pipe()
                    ours.callback(os.close, reader)
                    theirs.callback(os.close, writer)
                    readers[worker.part.label], described[-1][name] = reader, writer
                    inherited.append(writer)
            # The new session has no controlling terminal, so rank 0 reads the user's without getting SIGTTIN.
            self._supervisor = subprocess.Popen(
                [sys.executable, "-I", "-S", supervisor.__file__, str(remote.fileno())],
                stdout=subprocess.DEVNULL,
                pass_fds=inherited,
                start_new_session=True,
            )
            theirs.close()
            self._send(json.dumps({"launcher": os.getpid(), "workers": described}).encode() + b"\n")
            ours.pop_all()

    @property
    def trained(self) -> bool:
        """Whether every task that trains has succeeded."""
        return not self._training and self.failure is None

    def dismiss_servers(self) -> None:
        """End the servers, unless they soon end by themselves."""
        if not self._dismissed:
            self._dismissed = True
            self._send(bytes([supervisor.DISMISS]))

    def signal(self, number: int) -> None:
        """Pause the job (SIGSTOP), resume it (SIGCONT) or, with any other signal, end it."""
        self._send(bytes([number]))

    def wait(self, seconds: float) -> Outcome | None:
        """Return the outcome once every process has gone, or None if that takes longer than `seconds`."""
        with selectors.PollSelector() as selector:
            selector.register(self._control, selectors.EVENT_READ)
            if not selector.select(seconds):
                return None
        try:
            data = self._control.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            # The supervisor has not been reaped, so its id still names the job's process group and no other.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._supervisor.pid, signal.SIGKILL)
            return Outcome.of_process("the job's supervisor", self._supervisor.wait() or 1)
        *lines, self._report = (self._report + data).split(b"\n")
        for news in map(json.loads, lines):
            if "outcome" in news:
                return _read_outcome(news["outcome"])
            if news["ended"]["returncode"]:
                self.failure = _read_outcome(news["ended"])
            self._training.discard(news["ended"]["name"])
        return None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        self._control.close()
        self._supervisor.wait()

    def _send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # `wait` reports a supervisor that has gone.
            self._control.sendall(data)


def _describe(worker: Worker) -> dict[str, Any]:
    return {
        "name": worker.part.name,
        "reads_input": worker.part.reads_input,
        "serves": worker.part.serves,
        "command": worker.command,
        "environ": worker.environ,
        "cpus": worker.cpus,
    }


def _read_outcome(report: dict[str, Any]) -> Outcome:
    if "error" in report:
        raise ArgumentError(f"Could not start {report['name']}: {report['error']}. Check the command.")
    if "returncode" in report:
        return Outcome.of_process(report["name"], report["returncode"])
    return Outcome.stopped_by(report["signal"]) if "signal" in report else Outcome()
