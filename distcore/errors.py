"""Every error that distcore raises."""

import difflib
from collections.abc import Iterable, Mapping


class DistcoreError(Exception):
    """Base of every distcore error."""


class ArgumentError(DistcoreError, ValueError):
    """A value passed to distcore is not one it can use."""


class ClusterError(ArgumentError):
    """The description of the job, or the environment it is read from, is invalid."""


class ShardingError(ArgumentError):
    """A mesh, a sharding spec and a tensor do not fit together."""


class PlanError(ShardingError):
    """A plan is invalid, or does not fit the model or the devices."""


class BackendError(DistcoreError):
    """A backend is unknown, is not installed, or could not start."""


class UnsupportedError(DistcoreError):
    """The backend cannot do what was asked."""


class CheckpointError(DistcoreError):
    """A checkpoint is missing, damaged, does not fit its target, or could not be written."""


class DriftError(DistcoreError):
    """Copies that should be equal differ.

    Attributes:
        ranks: For the name of each such tensor or value, the ranks whose copy is not the majority's. Where
            there is no majority, the copy of the lowest rank stands for it.
    """

    def __init__(self, message: str, ranks: Mapping[str, tuple[int, ...]] | None = None) -> None:
        super().__init__(message)
        self.ranks = dict(ranks or {})


class CommunicationError(DistcoreError):
    """Ranks could not complete an exchange."""


class CommunicationTimeoutError(CommunicationError, TimeoutError):
    """A rank did not arrive within the job's timeout."""


class MismatchError(CommunicationError):
    """Ranks disagree on a call."""


def offer(name: object, valid: Iterable[str]) -> str:
    """Return the sentence that follows "unknown name": the nearest valid name, then all of them."""
    names = list(valid)
    nearest = difflib.get_close_matches(str(name)[:100], names, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}Use one of: {', '.join(names)}." if names else "There are none to choose from."
