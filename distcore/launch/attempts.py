"""Following one attempt from its start to its end, and the reasons to end a job for good."""

import math
import signal
import time
from collections.abc import Sequence
from typing import BinaryIO

import attrs

from distcore.launch.causes import RootCause
from distcore.launch.group import WorkerGroup
from distcore.launch.lines import escape_controls
from distcore.launch.nodes import NodeStore
from distcore.launch.outcome import Outcome
from distcore.launch.output import Relay
from distcore.launch.supervisor import PREEMPTION_SIGNALS

TIMED_OUT = Outcome(1, "the job ran out of time", final=True)
OUTPUT_CLOSED = Outcome(128 + signal.SIGPIPE, "the job's output was closed", final=True)

_TICK_SECONDS = 0.05
_NOTICE_SECONDS = 5.0
"""How long ranks have to raise their own error about a failure, and to save their work, before SIGTERM."""
_DRAIN_SECONDS = 5.0
"""How long a job that has failed waits for the reader of its last output."""


class AttemptMonitor:
    """Follows each attempt, and ends the job on a signal, a timeout, lost output or a failed node."""

    def __init__(self, nodes: NodeStore, stderr: BinaryIO, deadline: float) -> None:
        self._nodes = nodes
        self._stderr = stderr
        self._deadline = deadline
        self._group: WorkerGroup | None = None
        self._relays: Sequence[Relay] = ()
        self._stop: Outcome | None = None
        self._ending = False

    def stopped(self) -> Outcome | None:
        """Return why this launcher has to end the job for good, if it has."""
        if self._stop is None:
            error = next((relay.error for relay in self._relays if relay.error), None)
            if isinstance(error, BrokenPipeError):
                self._stop = OUTPUT_CLOSED
            elif error:
                self._stop = Outcome(1, f"could not write the job's output: {error}", final=True)
            elif time.monotonic() > self._deadline:
                self._stop = TIMED_OUT
        return self._stop

    def stop(self, number: int) -> None:
        """Handle a signal that ends the job."""
        if self._group:
            self._ending = True
            if number in PREEMPTION_SIGNALS:
                self._group.preempt(number)
            else:
                self._group.signal(number)
        elif self._stop and number == signal.SIGINT and self._nodes.size > 1:
            raise KeyboardInterrupt  # The user will not wait for the other nodes.
        self._stop = self._stop or Outcome.stopped_by(number)

    def pause(self, number: int) -> None:
        """Pass Ctrl-Z on, since the terminal does not reach the workers."""
        if group := self._group:
            group.signal(signal.SIGSTOP)
        handler = signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        signal.signal(number, handler)
        if group:
            group.signal(signal.SIGCONT)

    def follow(self, group: WorkerGroup, relays: Sequence[Relay], causes: RootCause, repeat: bool) -> Outcome:
        """Return this node's view of an attempt's outcome. With `repeat`, a failure has its traceback."""
        self._ending, self._relays, self._group = False, relays, group
        end_at = math.inf
        try:
            while (ended := group.wait(_TICK_SECONDS)) is None:
                failure = self._exchange_progress(group, causes, running=True)
                if failure or any(group.exits.values()):
                    end_at = min(end_at, time.monotonic() + _NOTICE_SECONDS)
                if failure and not self._ending:
                    self._ending = failure.final or not group.has_joined_workers or time.monotonic() > end_at
                    if failure.final and failure.code - 128 in PREEMPTION_SIGNALS:  # On another node.
                        group.preempt(failure.code - 128)
                    elif self._ending:
                        group.signal(signal.SIGTERM)
        finally:
            self._group = None
        outcome = self._settle(group, causes, ended)
        for relay in relays:
            self._drain(relay, b"", bool(outcome.code))
        if repeat and outcome is causes.failure:
            return attrs.evolve(outcome, evidence=causes.evidence(relays[-1].tails()))
        return outcome

    def say(self, lines: Sequence[str], *, hurry: bool = True) -> None:
        """Write lines of the launcher's own. With `hurry`, they are dropped if nobody reads them soon."""
        if lines:
            relay = Relay(self._stderr)
            relay.start()
            text = "".join(f"{escape_controls(line)}\n" for line in lines)
            self._drain(relay, text.encode(errors="replace"), hurry)

    def _exchange_progress(self, group: WorkerGroup, causes: RootCause, running: bool) -> Outcome | None:
        """Send this node's progress and read the others'. Return why the attempt must end, if it must."""
        causes.examine(group.exits, not self.stopped() and (running or self._nodes.size > 1))
        if failure := causes.failure or self.stopped():
            self._nodes.fail(failure)
        elif group.trained:
            self._nodes.reach("trained")
        self._nodes.poll()
        if "trained" in self._nodes.reached:
            group.dismiss_servers()
        return failure or self._nodes.failure

    def _settle(self, group: WorkerGroup, causes: RootCause, ended: Outcome) -> Outcome:
        """Wait, now that this node's processes have gone, until the attempt has failed or succeeded."""
        if ended.code and not self._ending:  # The supervisor itself was signalled.
            self._nodes.fail(ended)
            return ended
        while not (failure := self._exchange_progress(group, causes, running=False)):
            if not any(group.exits.values()):
                self._nodes.reach("done")
            if self._nodes.settled:
                return Outcome()
            time.sleep(_TICK_SECONDS)
        return failure

    def _drain(self, relay: Relay, closing: bytes, hurry: bool) -> None:
        """Wait until the remaining output is written. After a success there is no time limit."""
        relay.finish(closing)
        give_up_at = math.inf
        while relay.is_alive() and time.monotonic() < give_up_at:
            relay.join(_TICK_SECONDS)
            if self._nodes.settled:
                self._nodes.poll()
            if hurry or (relay.is_alive() and self.stopped()):
                give_up_at = min(give_up_at, time.monotonic() + _DRAIN_SECONDS)
        relay.abandon()
