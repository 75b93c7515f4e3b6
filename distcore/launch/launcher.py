"""Running this machine's part of a job from start to end."""

import contextlib
import errno
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, TextIO

import attrs

from distcore.errors import ArgumentError, CommunicationTimeoutError, DistcoreError
from distcore.launch.attempts import OUTPUT_CLOSED, TIMED_OUT, AttemptMonitor
from distcore.launch.causes import RootCause
from distcore.launch.group import WorkerGroup
from distcore.launch.job import LocalJob, Worker
from distcore.launch.nodes import NodeStore
from distcore.launch.outcome import Outcome
from distcore.launch.output import start_relays
from distcore.launch.planning import plan_workers
from distcore.launch.restarts import Attempt, RestartCoordinator
from distcore.launch.supervisor import STOP_SIGNALS
from distcore.launch.trace import Trace

logger = logging.getLogger("distcore")


def launch(
    job: LocalJob,
    *,
    timeout: float | None = None,
    stdout: BinaryIO | None = None,
    stderr: BinaryIO | None = None,
) -> int:
    """Run a job until all its processes have gone, and return the exit code of the first that failed, or 0.

    Output goes to `stdout` and `stderr`, by default this process's own. After `timeout` seconds, restarts
    included, the job is ended and `CommunicationTimeoutError` is raised. On the main thread, Ctrl-C, SIGTERM
    and SIGHUP end the job, and the code is 128 plus the signal's number.

    On several nodes, it first waits for all of them, and returns the same code on each once all have ended.
    """
    if timeout is not None and not timeout > 0:
        raise ArgumentError(f"timeout is {timeout}. Give a positive number of seconds, or None for no limit.")
    _fill_standard_descriptors()
    stdout = _unbuffered(1, sys.stdout) if stdout is None else stdout
    stderr = _unbuffered(2, sys.stderr) if stderr is None else stderr
    deadline = time.monotonic() + (timeout or math.inf)
    with contextlib.ExitStack() as stack:
        nodes = stack.enter_context(_joining(job, min(job.node.join_timeout, timeout or math.inf), stderr))
        trace = (
            None if job.trace is None else stack.enter_context(contextlib.closing(Trace(job.trace, nodes)))
        )
        monitor = AttemptMonitor(nodes, stderr, deadline)
        stack.enter_context(
            _handling({**dict.fromkeys(STOP_SIGNALS, monitor.stop), signal.SIGTSTP: monitor.pause})
        )
        outcome = _Launcher(job, nodes, monitor, trace, stdout, stderr).run()
    if outcome.reason == TIMED_OUT.reason and monitor.stopped() is TIMED_OUT:
        raise CommunicationTimeoutError(
            f"The job did not finish within {timeout:g} s and was ended. "
            "Its output shows how far each rank got; if it was only slow, raise the timeout."
        )
    return outcome.code


@attrs.frozen
class _Launcher:
    """Makes attempts at a job until one succeeds or no more are due, and says how it went."""

    _job: LocalJob
    _nodes: NodeStore
    _monitor: AttemptMonitor
    _trace: Trace | None
    _stdout: BinaryIO
    _stderr: BinaryIO

    def run(self) -> Outcome:
        outcome = self._attempts()
        lines: list[str] = []
        if self._trace and self._trace.error:
            problem = Outcome(1, f"could not write the trace to {self._job.trace}: {self._trace.error}")
            lines, outcome = (self._describe(problem), outcome) if outcome.code else ([], problem)
        elif self._trace and self._nodes.number == 0:
            lines = [f"distcore: the timeline is in {self._job.trace}", *self._trace.summary.lines()]
        self._monitor.say(lines + self._describe(outcome), hurry=bool(outcome.code))
        return outcome

    def _attempts(self) -> Outcome:
        restarts = RestartCoordinator(self._job, self._nodes, self._monitor.stopped, self._say)
        outcome = Outcome()
        while isinstance(attempt := restarts.next_attempt(), Attempt):
            if self._nodes.number and not attempt.slots[self._nodes.number]:
                return Outcome(outcome.code or 1, "the job goes on without this node")
            if attempt.number:
                size = f", on {attempt.size} process{'es' * (attempt.size > 1)}" * (not self._job.cluster)
                self._say(f"restart {attempt.number} of {self._job.max_restarts}{size}")
            outcome = self._attempt(attempt)
            if not outcome.code:
                stop = self._monitor.stopped()
                return outcome if stop in (None, TIMED_OUT) else stop
            outcome, restart = restarts.review(outcome)
            if not restart:
                return outcome
            self._monitor.say(self._describe(outcome))
        return attempt

    def _attempt(self, attempt: Attempt) -> Outcome:
        """Run this node's processes once. Nothing of theirs is left afterwards."""
        workers = plan_workers(self._job, self._nodes, attempt)
        if self._trace:
            self._trace.begin()
        with contextlib.ExitStack() as stack:
            group = stack.enter_context(contextlib.closing(self._start(workers)))
            relays = start_relays(self._stdout, group.stdout, self._stderr, group.stderr)
            for relay in relays:
                stack.callback(relay.abandon)
            # A single process's traceback is already the last thing in the output.
            repeat = len(workers) > 1 or self._nodes.size > 1
            outcome = self._monitor.follow(group, relays, RootCause(workers, group.inbox), repeat)
            logger.info("attempt %d has ended: %s", attempt.number, outcome.reason or "all succeeded")
            if self._trace:
                self._trace.add(group, (self._nodes.failure or outcome).reason)
        return outcome

    def _start(self, workers: Sequence[Worker]) -> WorkerGroup:
        count = len(workers)
        try:
            return WorkerGroup(self._job, workers)
        except OSError as error:
            remedy = f" Raise `ulimit -n` above {4 * count + 32}." if error.errno == errno.EMFILE else ""
            raise DistcoreError(f"Could not start {count} processes: {error}.{remedy}") from None

    def _describe(self, outcome: Outcome) -> list[str]:
        reason = outcome.told_on(self._nodes.number)
        # Like any filter, the launcher says nothing when its reader has closed the pipe.
        return [] if reason in ("", OUTPUT_CLOSED.reason) else [*outcome.evidence, f"distcore: {reason}"]

    def _say(self, text: str) -> None:
        self._monitor.say([f"distcore: {text}"])


@contextlib.contextmanager
def _joining(job: LocalJob, seconds: float, stderr: BinaryIO) -> Iterator[NodeStore]:
    """Hold the connection to the other nodes, and pass on any error that keeps this one from running."""
    node = job.node
    if node.count > 1:
        line = f"distcore: node {node.rank} of {node.count} is meeting the others at {node.coordinator}\n"
        with contextlib.suppress(OSError):
            stderr.write(line.encode(errors="replace"))
            stderr.flush()
    with contextlib.closing(NodeStore(job, seconds)) as nodes:
        try:
            yield nodes
        except DistcoreError as error:
            code = 2 if isinstance(error, ArgumentError) else 1
            nodes.fail(Outcome(code, f"the launcher failed: {error}", final=True))
            raise


def _fill_standard_descriptors() -> None:
    """Put the null device where a standard stream is closed, so that no pipe of the job gets its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _unbuffered(descriptor: int, stream: TextIO | None) -> BinaryIO:
    """Bypass a standard stream's buffer, whose lock a stalled relay would hold while Python exits."""
    if stream is not None:
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    return open(descriptor, "wb", buffering=0, closefd=False)


@contextlib.contextmanager
def _handling(handlers: dict[signal.Signals, Callable[[int], None]]) -> Iterator[None]:
    """Install signal handlers where Python allows it. An ignored signal, as under nohup, stays ignored."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in handlers:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    previous = signal.signal(number, lambda got, _: handlers[signal.Signals(got)](got))
                    stack.callback(signal.signal, number, previous)
        yield
