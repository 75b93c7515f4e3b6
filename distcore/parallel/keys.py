"""The keys of a plan, and the checks that their readers share."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import attrs

from distcore.errors import PlanError, ShardingError, offer
from distcore.reading import brief

UNSPLIT = "-"
MAX_NAME = 1024

AxisNames = tuple[str, ...]
Settings = Mapping[str, Any]
"""The values of the keys that a plan gives, as each `Key.read` returned them."""


@attrs.frozen
class PlanContext:
    """What the reader of a key may know about the rest of the plan."""

    axes: AxisNames
    """The mesh's axes, in order."""
    top_level: tuple[str, ...]
    """The keys that belong to no table. Users often write them below a table's header by mistake."""

    def read_axes(self, value: Any) -> AxisNames:
        """Return an axis, or a list of axes, as a tuple."""
        axes = tuple(value) if isinstance(value, list | tuple) else (value,)
        for axis in axes:
            if not isinstance(axis, str):
                raise PlanError(
                    f"{brief(axis)} is not the name of an axis. Use one of: {', '.join(self.axes)}."
                )
            if axis not in self.axes:
                raise PlanError(f"The mesh has no axis {brief(axis)}. {offer(axis, self.axes)}")
        check_distinct(axes)
        return axes


@attrs.frozen
class Key:
    """One key of a plan file, which is also a keyword of `Plan`."""

    name: str
    read: Callable[[Any, PlanContext], Hashable]
    """Checks what the user gave, raising `PlanError`, and returns it in one form. None is like no key."""
    write: Callable[[Any], Any] = lambda value: value
    """Undoes `read`."""
    is_table: bool = False
    """Whether a file gives it as a ``[table]``. Its reader then names the entry at fault in each error."""
    splits_model: bool = False
    """Whether a plan that gives it may leave a device with only a part of the model."""


@contextlib.contextmanager
def error_context(place: str | None) -> Iterator[None]:
    """Raise any sharding error as a `PlanError` that begins with the file, key or rule at fault."""
    try:
        yield
    except ShardingError as error:
        raise PlanError(f"{place}: {error}" if place else str(error)) from None


def write_axes(axes: AxisNames) -> str | list[str]:
    """Return axes as a plan gives them: a lone one needs no list."""
    return axes[0] if len(axes) == 1 else list(axes)


def misplaced(key: str) -> str:
    """Return the remedy for a top-level key that was written inside a table."""
    return f"In TOML, a key below a [table] header belongs to that table. Move {key} to the top of the file."


def check_name(name: Any, what: str) -> None:
    """Refuse what cannot be the name of an axis, or a pattern."""
    if not (isinstance(name, str) and 1 <= len(name) <= MAX_NAME and name.isprintable()):
        raise PlanError(f"{what} is a string of 1 to {MAX_NAME} printable characters, not {brief(name)}.")


def check_distinct(axes: AxisNames) -> None:
    """Refuse an axis that is named twice."""
    if len(set(axes)) < len(axes):
        raise PlanError(f"Axis {max(set(axes), key=axes.count)!r} is used twice. Use each axis once.")
