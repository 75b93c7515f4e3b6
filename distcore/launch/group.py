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

import attrs

from distcore.errors import ArgumentError
from distcore.launch import supervisor
from distcore.launch.job import Worker


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


@attrs.frozen
class Outcome:
    """How a job ended."""

    code: int = 0
    reason: str = ""
    requested: bool = False
    """Whether it was told to end before any rank had failed."""

    @classmethod
    def stopped_by(cls, number: int) -> "Outcome":
        return cls(128 + number, f"the job was stopped by {_signal_name(number)}", requested=True)

    @classmethod
    def of_process(cls, name: str, returncode: int) -> "Outcome":
        if returncode < 0:
            return cls(128 - returncode, f"{name} was killed by {_signal_name(-returncode)}")
        return cls(returncode, f"{name} exited with code {returncode}")


class WorkerGroup:
    """Workers under a supervisor process. Closing the group ends every process of the job."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.stdout: dict[int, int] = {}
        """For each rank, the descriptor from which its standard output is read. The reader closes it."""
        self.stderr: dict[int, int] = {}
        self._report = b""
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._control, remote = socket.socketpair()
            ours.enter_context(self._control)
            theirs.enter_context(remote)
            described, inherited = [], [remote.fileno()]
            for worker in workers:
                described.append(attrs.asdict(worker))
                for name, readers in (("stdout", self.stdout), ("stderr", self.stderr)):
                    reader, writer = os.pipe()
                    ours.callback(os.close, reader)
                    theirs.callback(os.close, writer)
                    readers[worker.rank], described[-1][name] = reader, writer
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
        self._report += data
        return self._read_report() if self._report.endswith(b"\n") else None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        self._control.close()
        self._supervisor.wait()

    def _send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # `wait` reports a supervisor that has gone.
            self._control.sendall(data)

    def _read_report(self) -> Outcome:
        report = json.loads(self._report)
        if "error" in report:
            raise ArgumentError(
                f"Could not start rank {report['rank']}: {report['error']}. Check the command."
            )
        if "returncode" in report:
            return Outcome.of_process(f"rank {report['rank']}", report["returncode"])
        return Outcome.stopped_by(report["signal"]) if "signal" in report else Outcome()
