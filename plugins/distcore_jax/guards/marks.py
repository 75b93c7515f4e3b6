"""Notes on single arrays, which JAX's arrays have no place for."""

import weakref
from typing import Any, Generic, TypeVar

import jax
from jax.core import Tracer

Note = TypeVar("Note")


class Marks(Generic[Note]):
    """Holds a note for as long as its array lives."""

    def __init__(self, kind: type | None = None) -> None:
        """The notes are on concrete arrays, or else on values of a `kind`."""
        self._kind = kind
        self._notes: dict[int, tuple[weakref.ref[Any], Note]] = {}

    def __bool__(self) -> bool:
        return bool(self._notes)

    def get(self, value: Any) -> Note | None:
        """Return the note on an array, if it has one."""
        entry = self._notes.get(id(value))
        return entry[1] if entry and entry[0]() is value else None

    def put(self, value: Any, note: Note) -> None:
        """Make a note on an array. Anything else is passed over."""
        is_concrete = isinstance(value, jax.Array) and not isinstance(value, Tracer)
        if isinstance(value, self._kind) if self._kind else is_concrete:
            key, notes = id(value), self._notes
            notes[key] = weakref.ref(value, lambda _: notes.pop(key, None)), note
