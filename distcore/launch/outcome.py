"""How a job ended."""

import signal
from collections.abc import Sequence

import attrs


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


@attrs.frozen
class Outcome:
    """How a job, or one attempt at it, ended."""

    code: int = 0
    reason: str = ""
    final: bool = False
    """Whether it rules out a restart, as being told to stop does."""
    rank: int | None = None
    """The rank at fault, if that is known."""
    node: int | None = None
    """The node that reported it, once the nodes have been told."""
    evidence: Sequence[str] = ()
    """Lines that show the cause, such as a traceback."""

    @classmethod
    def stopped_by(cls, number: int) -> "Outcome":
        return cls(128 + number, f"the job was stopped by {_signal_name(number)}", final=True)

    @classmethod
    def of_process(cls, name: str, returncode: int, rank: int | None = None) -> "Outcome":
        if returncode < 0:
            return cls(128 - returncode, f"{name} was killed by {_signal_name(-returncode)}", rank=rank)
        return cls(returncode, f"{name} exited with code {returncode}", rank=rank)

    def told_on(self, node: int) -> str:
        """Return the reason as a node's launcher gives it."""
        return self.reason if self.node in (None, node) else f"on node {self.node}, {self.reason}"
