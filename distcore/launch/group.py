"""The launcher's handle on a set of running workers."""

import contextlib
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import attrs

from distcore.cluster import environment as env
from distcore.cluster.journal import MAX_EVENTS, Journal
from distcore.control.reports import Inbox
from distcore.errors import ArgumentError
from distcore.launch import supervisor
from distcore.launch.job import LocalJob, Worker
from distcore.launch.outcome import Outcome


class WorkerGroup:
    """Workers under a supervisor process. Closing the group ends every process of the job."""

    def __init__(self, job: LocalJob, workers: Sequence[Worker]) -> None:
        self.stdout: dict[str, int] = {}
        """For each label, the descriptor from which its standard output is read. The reader closes it."""
        self.stderr: dict[str, int] = {}
        self.exits: dict[str, int] = {}
        """The return codes of the workers that ended by themselves, in that order, as soon as they do."""
        self.ends: dict[str, int] = {}
        """When each worker was known to have ended, by `time.monotonic_ns`."""
        self.workers = workers
        self._dismissed = False
        self._report = b""
        events = MAX_EVENTS if job.trace else 0
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.journal = journal = ours.enter_context(contextlib.closing(Journal(len(workers), events)))
            self.inbox = ours.enter_context(contextlib.closing(Inbox()))
            self._control, remote = socket.socketpair()
            ours.enter_context(self._control)
            theirs.enter_context(remote)
            described, inherited = [], [remote.fileno(), journal.descriptor]
            for worker, region in zip(workers, journal.regions, strict=True):
                environ = {**worker.environ, **region.to_environ(), env.REPORTS: self.inbox.address}
                described.append(attrs.asdict(attrs.evolve(worker, environ=environ)))
                for name, readers in (("stdout", self.stdout), ("stderr", self.stderr)):
                    reader, writer = os.pipe()
                    ours.callback(os.close, reader)
                    theirs.callback(os.close, writer)
                    readers[worker.label], described[-1][name] = reader, writer
                    inherited.append(writer)
            # The new session has no controlling terminal, so rank 0 reads the user's without getting SIGTTIN.
            self._supervisor = subprocess.Popen(
                [sys.executable, "-I", "-S", supervisor.__file__, str(remote.fileno())],
                stdout=subprocess.DEVNULL,
                pass_fds=inherited,
                start_new_session=True,
            )
            theirs.close()
            common = {"command": job.command, "journal": journal.descriptor}
            described = [worker | common for worker in described]
            line = json.dumps({"launcher": os.getpid(), "grace": job.grace, "workers": described})
            self._send(f"{line}\n".encode())
            ours.pop_all()

    @property
    def trained(self) -> bool:
        """Whether every task that trains has succeeded."""
        training = (worker.name for worker in self.workers if worker.rank is not None)
        return all(name in self.exits for name in training) and not any(self.exits.values())

    @property
    def has_joined_workers(self) -> bool:
        """Whether a worker still runs that has joined the job, and so hears of a failure by itself."""
        regions = zip(self.workers, self.journal.regions, strict=True)
        return any(worker.name not in self.exits and region.has_joined() for worker, region in regions)

    def dismiss_servers(self) -> None:
        """End the servers, unless they soon end by themselves."""
        if not self._dismissed:
            self._dismissed = True
            self._send(bytes([supervisor.DISMISS]))

    def signal(self, number: int) -> None:
        """Pause the job (SIGSTOP), resume it (SIGCONT) or, with any other signal, end it."""
        self._send(bytes([number]))

    def preempt(self, number: int) -> None:
        """End the job as SIGTERM does, but first give the workers a signal and their grace."""
        self._send(bytes([supervisor.PREEMPT + number]))

    def wait(self, seconds: float) -> Outcome | None:
        """Return the supervisor's outcome once every process has gone, or None if there is none yet."""
        outcome = self._receive(seconds)
        for name in [worker.name for worker in self.workers] if outcome else self.exits:
            self.ends.setdefault(name, time.monotonic_ns())
        return outcome

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        self._control.close()
        self._supervisor.wait()
        self.inbox.close()
        self.journal.close()

    def _receive(self, seconds: float) -> Outcome | None:
        with selectors.PollSelector() as selector:
            selector.register(self._control, selectors.EVENT_READ)
            selector.register(self.inbox, selectors.EVENT_READ)  # Its queue is short, and senders wait.
            if self._control not in [key.fileobj for key, _ in selector.select(seconds)]:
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
            self.exits[news["ended"]] = news["returncode"]
        return None

    def _send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # `wait` reports a supervisor that has gone.
            self._control.sendall(data)


def _read_outcome(report: dict[str, Any]) -> Outcome:
    if "error" in report:
        raise ArgumentError(f"Could not start {report['name']}: {report['error']}. Check the command.")
    return Outcome.stopped_by(report["signal"]) if "signal" in report else Outcome()
