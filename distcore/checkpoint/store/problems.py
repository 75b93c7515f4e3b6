"""Errors about damaged or unreadable files."""

import contextlib
import reprlib
from collections.abc import Iterator

from distcore.errors import CheckpointError


class DamagedError(CheckpointError):
    """A file of a checkpoint is missing, or is not what was written. An older checkpoint may still load."""


class OverwriteError(CheckpointError):
    """What had been verified could not be read again. Taking an older checkpoint would hide that."""


class Invalid(Exception):
    """A document breaks the format. Whoever knows the file's name turns this into a `DamagedError`."""


class Unsupported(Exception):
    """A file is sound, but holds something that is not read. The message ends with the remedy."""


@contextlib.contextmanager
def error_context(where: str, verdict: str = "is damaged") -> Iterator[None]:
    """Turn `Invalid` and `Unsupported` into errors that name the file."""
    try:
        yield
    except Invalid as problem:
        raise DamagedError(f"{where} {verdict}: {problem}.") from None
    except Unsupported as problem:
        raise CheckpointError(f"{where} cannot be read: {problem}.") from None


_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 200
_BRIEF.maxlevel = 3


def brief(value: object) -> str:
    """Quote a value from a file: short, and with control characters escaped."""
    return _BRIEF.repr(value)
