"""The list that holds a batch's strings, ragged fields and other values of which each example has one."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from distcore.tensors.nest import Container
from distcore.tensors.ops import Rebuild


class _Scope(threading.local):
    per_rank = False


_scope = _Scope()


def is_per_rank() -> bool:
    """Whether this thread is inside `Runtime.per_rank`."""
    return _scope.per_rank


@contextlib.contextmanager
def per_rank(enabled: bool = True) -> Iterator[None]:
    """Return a scope in which a `PerExample` shows only this rank's entries."""
    before, _scope.per_rank = _scope.per_rank, enabled
    try:
        yield
    finally:
        _scope.per_rank = before


class PerExample(list[Any], Container):
    """A list with one entry for each row of a batch.

    Wrap a list in it to tell `Runtime.shard_batch` so. In a sharded batch it has the whole batch's entries,
    as the tensors have the whole batch's shape. It also equals a list of only this rank's entries.
    """

    def __init__(self, entries: Iterable[Any] = (), positions: Iterable[int] | None = None) -> None:
        """`positions` are those of this rank's entries, by default all."""
        super().__init__(entries)
        self.positions = None if positions is None else tuple(positions)

    @property
    def own(self) -> list[Any]:
        """The entries of this rank's rows."""
        whole = self._whole()
        return whole if self.positions is None else [whole[row] for row in self.positions]

    def open(self) -> tuple[list[Any], Rebuild]:
        """Return the entries, and a function that builds its like around others."""
        rows = None if _scope.per_rank else self.positions
        return list(iter(self)), lambda entries: PerExample(entries, rows)

    def __len__(self) -> int:
        return len(self.positions) if _scope.per_rank and self.positions is not None else super().__len__()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.own) if _scope.per_rank else super().__iter__()

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self.own) if _scope.per_rank else super().__reversed__()

    def __contains__(self, entry: object) -> bool:
        return entry in self.own if _scope.per_rank else super().__contains__(entry)

    def __getitem__(self, index: Any) -> Any:
        return self.own[index] if _scope.per_rank else super().__getitem__(index)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | tuple):
            return NotImplemented
        is_own = self.positions is not None and len(other) == len(self.positions)
        return (self.own if is_own else list(iter(self))) == list(iter(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return PerExample, (self._whole(), self.positions)

    def _whole(self) -> list[Any]:
        return list(super().__iter__())
