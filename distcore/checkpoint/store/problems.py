"""Wording errors about files that cannot be trusted."""

import reprlib

from distcore.errors import CheckpointError


class DamagedError(CheckpointError):
    """A file of a checkpoint is missing, or is not what was written. An older checkpoint may still load."""


class Invalid(Exception):
    """A document breaks the format. Whoever knows the file's name turns this into a `DamagedError`."""


_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 200
_BRIEF.maxlevel = 3


def brief(value: object) -> str:
    """Quote a value from a file: short, and with control characters escaped."""
    return _BRIEF.repr(value)
