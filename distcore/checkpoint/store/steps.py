"""A series of checkpoints: one folder per step, inside one directory."""

import re

from distcore.checkpoint.store import names
from distcore.checkpoint.store.files import Folder

MAX_STEP = 10**18

_STEP = re.compile(r"step-([0-9]{8,19})")


def step_name(step: int) -> str:
    """Return the name of a step's folder."""
    return f"step-{step:08d}"


def step_of(name: str) -> int | None:
    """Undo `step_name`, or return None for any other name."""
    match = _STEP.fullmatch(name)
    return int(match[1]) if match and step_name(int(match[1])) == name else None


def all_steps(directory: Folder) -> list[int]:
    """Return the steps that have a folder, oldest first."""
    return sorted(step for step in map(step_of, directory.names()) if step is not None)


def complete_steps(directory: Folder) -> list[int]:
    """Return the steps whose save was committed, oldest first."""
    return [s for s in all_steps(directory) if directory.child(step_name(s)).size(names.MANIFEST) is not None]
