"""Running this machine's part of a job from start to end."""

import contextlib
import errno
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO, TextIO

from distcore.errors import ArgumentError, CommunicationTimeoutError, DistcoreError
from distcore.launch.group import WorkerGroup
from distcore.launch.job import LocalJob
from distcore.launch.nodes import NodeLink
from distcore.launch.outcome import Outcome
from distcore.launch.output import Relay, start_relays
from distcore.launch.planning import plan_workers
from distcore.launch.supervisor import STOP_SIGNALS

_TICK_SECONDS = 0.05
_DRAIN_SECONDS = 5.0
"""How long a job that has failed waits for the reader of its last output."""
_VERDICT_SECONDS = 5.0
"""How long a node that has failed waits to hear whether another failed first."""
_TIMED_OUT = Outcome(1, "the job ran out of time")
_OUTPUT_CLOSED = Outcome(128 + signal.SIGPIPE, "the job's output was closed")


def launch(
    job: LocalJob,
    *,
    timeout: float | None = None,
    stdout: BinaryIO | None = None,
    stderr: BinaryIO | None = None,
) -> int:
    """Run a job until all its processes have gone, and return the exit code of the first that failed, or 0.

    Output goes to `stdout` and `stderr`, by default this process's own. After `timeout` seconds the job is
    ended and `CommunicationTimeoutError` is raised. On the main thread, Ctrl-C, SIGTERM and SIGHUP end the
    job, and the code is 128 plus the signal's number.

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
        group = stack.enter_context(contextlib.closing(_start(job, nodes)))
        relays = start_relays(stdout, group.stdout, stderr, group.stderr)
        for relay in relays:
            stack.callback(relay.abandon)
        watch = _Watch(group, nodes, relays, deadline)
        stack.enter_context(
            _handling({**dict.fromkeys(STOP_SIGNALS, watch.stop), signal.SIGTSTP: watch.pause})
        )
        outcome = watch.run()
    if outcome is _TIMED_OUT:
        raise CommunicationTimeoutError(
            f"The job did not finish within {timeout:g} s and was ended. "
            "Its output shows how far each rank got; if it was only slow, raise the timeout."
        )
    return outcome.code


class _Watch:
    """Follows a running job, and ends it for the reasons that its supervisor cannot see."""

    def __init__(self, group: WorkerGroup, nodes: NodeLink, relays: list[Relay], deadline: float) -> None:
        self._group = group
        self._nodes = nodes
        self._relays = relays
        self._deadline = deadline
        self._cause: Outcome | None = None

    def run(self) -> Outcome:
        while (outcome := self._group.wait(_TICK_SECONDS)) is None:
            self._confer()
            self._check()
        if outcome.requested:
            outcome = self._cause or outcome
        outcome = self._settle(outcome)
        failure = outcome if outcome.code else None
        *others, last = self._relays
        for relay in others:
            self._drain(relay, failure, b"")
        told = failure or self._cause
        # Like any filter, the launcher says nothing when its reader has simply had enough.
        line = f"distcore: {told.reason}\n" if told and told is not _OUTPUT_CLOSED else ""
        self._drain(last, failure, line.encode(errors="replace"))
        return failure or self._cause or outcome

    def stop(self, number: int) -> None:
        self._cause = self._cause or Outcome.stopped_by(number)
        self._group.signal(number)

    def pause(self, number: int) -> None:
        """Pass Ctrl-Z on, since the terminal does not reach the workers."""
        self._group.signal(signal.SIGSTOP)
        handler = signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        signal.signal(number, handler)
        self._group.signal(signal.SIGCONT)

    def _confer(self) -> None:
        """Tell the other nodes how this one fares, and hear how they do."""
        if failure := self._group.failure or self._cause:
            self._nodes.fail(failure)
        elif self._group.trained:
            self._nodes.reach("trained")
        self._nodes.poll()
        if "trained" in self._nodes.reached:
            self._group.dismiss_servers()

    def _settle(self, own: Outcome) -> Outcome:
        """Return the whole job's outcome, given this node's."""
        if not own.code:
            self._nodes.reach("trained")
            self._nodes.reach("done")
            while not self._nodes.settled and not self._cause:
                time.sleep(_TICK_SECONDS)
                self._nodes.poll()
                self._check()
            own = own if self._nodes.settled else self._cause or own
        if own.code:
            self._nodes.fail(own)
            give_up_at = time.monotonic() + _VERDICT_SECONDS
            while not self._nodes.settled and time.monotonic() < give_up_at:
                time.sleep(_TICK_SECONDS)
                self._nodes.poll()
        return self._nodes.failure or own

    def _check(self) -> None:
        if self._cause:
            return
        error = next((relay.error for relay in self._relays if relay.error), None)
        if self._nodes.failure:
            self._cause = self._nodes.failure
        elif isinstance(error, BrokenPipeError):
            self._cause = _OUTPUT_CLOSED
        elif error:
            self._cause = Outcome(1, f"could not write the job's output: {error}")
        elif time.monotonic() > self._deadline:
            self._cause = _TIMED_OUT
        if self._cause:
            self._group.signal(signal.SIGTERM)

    def _drain(self, relay: Relay, failure: Outcome | None, closing_line: bytes) -> None:
        """Wait for the rest of the output: after a success, for as long as its reader likes."""
        relay.finish(closing_line)
        give_up_at = math.inf
        while time.monotonic() < give_up_at:
            relay.join(_TICK_SECONDS)
            done = not relay.is_alive()
            if relay.error or not done:
                self._check()
            if done:
                return
            if failure or self._cause:
                give_up_at = min(give_up_at, time.monotonic() + _DRAIN_SECONDS)


@contextlib.contextmanager
def _joining(job: LocalJob, seconds: float, stderr: BinaryIO) -> Iterator[NodeLink]:
    """Hold the link to the other nodes, and pass on any error that keeps this one from running."""
    node = job.node
    if node.count > 1:
        line = f"distcore: node {node.rank} of {node.count} is meeting the others at {node.coordinator}\n"
        with contextlib.suppress(OSError):
            stderr.write(line.encode(errors="replace"))
            stderr.flush()
    with contextlib.closing(NodeLink(job, seconds)) as nodes:
        try:
            yield nodes
        except DistcoreError as error:
            nodes.fail(Outcome(2 if isinstance(error, ArgumentError) else 1, f"the launcher failed: {error}"))
            raise


def _start(job: LocalJob, nodes: NodeLink) -> WorkerGroup:
    workers = plan_workers(job, nodes)
    try:
        return WorkerGroup(workers)
    except OSError as error:
        remedy = f" Raise `ulimit -n` above {4 * len(workers) + 32}." if error.errno == errno.EMFILE else ""
        raise DistcoreError(f"Could not start {len(workers)} processes: {error}.{remedy}") from None


def _fill_standard_descriptors() -> None:
    """Put the null device where a standard stream is closed, lest one of the job's pipes take its number."""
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
