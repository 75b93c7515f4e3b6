"""How a job ended."""

import signal

import attrs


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
