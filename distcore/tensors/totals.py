"""Refusing a sum over ranks of numbers that describe the whole batch already.

A program written for DistributedDataParallel adds its ranks' counts and losses up. Here each rank has the
whole batch's, so that sum would count them once for each rank. A number that has been through Python or
NumPy carries no sign of where it came from, except that every rank has the same.
"""

import collections
import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from distcore import activity
from distcore.errors import ArgumentError
from distcore.tensors.examples import is_per_rank

__all__ = [
    "REFUSAL",
    "RecountCheck",
    "RowCount",
    "has_per_rank_code",
    "note_count",
    "note_per_rank_code",
    "note_read",
    "note_rows",
    "noted",
]

REFUSAL = (
    "comes from the whole batch already, so it would count once for each rank. Use it as it "
    "is, or compute it from rt.local(batch) to get this rank's share."
)
"""Ends the message that refuses such a sum."""

_MOST_PACKED = 64
"""An array up to this size may be unrelated numbers, so each is judged alone."""
_MOST_TURNS = 64
"""Later sums by one line between two batches count as one."""
_MOST_LOOKS = 16
"""At a sum whose values have differed. Each look copies them to the host."""
_Turn: TypeAlias = tuple[activity.Site, int]
"""A line, and which of its sums since the latest batch."""
_Reads: TypeAlias = dict[tuple[activity.Site, bool], tuple[float, float]]
"""The latest number that each line has read, or has gathered, and the total of all. A gather may be both."""


class RowCount(int):
    """A size of a sharded batch whose uses a backend follows. A checkpoint stores it as a plain int."""


@attrs.define
class _Undecided:
    """The numbers of one sum that have been zero on all ranks so far, while others in it have differed."""

    places: np.ndarray
    reads: _Reads
    """What the program had read when it last made the sum."""
    looks: int = 0


@attrs.define
class _Program:
    """What the program has done so far."""

    batches: collections.deque[int] = attrs.Factory(lambda: collections.deque(maxlen=1 << 16))
    """The rows of each of the latest."""
    has_per_rank_code: bool = False
    has_read: bool = False
    has_read_counts: bool = False
    """Whether it may have whole numbers from a batch. If not, those that it sums are its own."""
    has_read_rows: bool = False
    has_read_one: bool = False
    """Whether it has read the number 1. If not, a sum of ones counts ranks or flags."""
    reads: _Reads = attrs.Factory(dict)
    turns: collections.Counter[activity.Site] = attrs.Factory(collections.Counter)
    """How many sums each line has made since the latest batch."""
    own_sums: set[_Turn] = attrs.Factory(set)
    """The lines and turns whose values have differed between the ranks, and so are each rank's own."""
    undecided: dict[_Turn, _Undecided] = attrs.Factory(dict)


_program = _Program()


def forget() -> None:
    """Start again, as for a new program."""
    global _program
    _program = _Program()


def note_batch(rows: int) -> None:
    """Note that the program has sharded a batch."""
    _program.batches.append(rows)
    _program.turns.clear()


def note_per_rank_code() -> None:
    """Note that the program works on a rank's own rows on purpose."""
    _program.has_per_rank_code = True


def has_per_rank_code() -> bool:
    """Whether the program has worked on a rank's own rows on purpose."""
    return _program.has_per_rank_code


def note_count() -> None:
    """Note that the program has asked for a batch's size."""
    _program.has_read = _program.has_read_counts = True


def note_rows() -> None:
    """Note that the program has read all rows of a batch, from which it can also count."""
    _program.has_read_rows = True
    note_count()


def note_read(value: Any) -> None:
    """Note that the program has read a number, a list or an array that comes from the whole batch."""
    _note_value(value, is_gathered=False)


def _note_value(value: Any, is_gathered: bool) -> None:
    _program.has_read = True
    if isinstance(value, list) or np.size(value) != 1:
        note_rows()
        return
    if (number := np.asarray(value).item()) == 1:
        _program.has_read_one = _program.has_read_counts = True
    elif not isinstance(number, float) or number.is_integer():
        note_count()
    if isinstance(number, int | float) and math.isfinite(number):
        site = activity.calling_site(), is_gathered
        _program.reads[site] = number, _program.reads.get(site, (0, 0))[1] + number


def noted(gathered: np.ndarray) -> np.ndarray:
    """Return an array that the program has gathered, which may come from a batch if it has any."""
    if _program.batches:
        _note_value(gathered, is_gathered=True)
    return gathered


class RecountCheck:
    """Finds a batch counted again in a sum or a gather, whose result shows whether all gave the same."""

    def __init__(self, name: str, turn: _Turn) -> None:
        self._name, self._turn = name, turn

    @classmethod
    def begin(cls, name: str) -> "RecountCheck | None":
        """Return the check for a sum or gather that the program is about to make, unless it needs none."""
        if not _program.has_read or is_per_rank():
            return None
        site = activity.calling_site()
        _program.turns[site] += 1
        turn = site, min(_program.turns[site], _MOST_TURNS)
        return None if turn in _program.own_sums and turn not in _program.undecided else cls(name, turn)

    def verify_sum(
        self,
        given: Sequence[np.ndarray],
        summed: Sequence[np.ndarray],
        ranks: int,
        counted: Container[int] = (),
    ) -> None:
        """Raise if this rank's arrays, given their sums, have numbers that may be the whole batch's.

        `counted` has the places of those that NumPy has counted, where even a 1 is no flag.
        """
        arrays = [(own, _is_alike(own, total, ranks)) for own, total in zip(given, summed, strict=True)]
        # A count that is summed beside a loss of this rank's own is this rank's too, unless it was read.
        has_own_fraction = any((_is_fraction(own) & ~alike).any() for own, alike in arrays)
        is_new = self._turn not in _program.own_sums
        for place, (own, alike) in enumerate(arrays) if ranks > 1 and is_new else ():
            telling = (
                _is_fraction(own) | _counts_all_rows(own, ranks)
                if has_own_fraction
                else _may_be_read(own, place in counted)
            )
            if (alike & telling).any() and (own.size <= _MOST_PACKED or alike.all()):
                self._refuse()
        if not (is_new and all(alike.all() for _, alike in arrays)):
            self._verify_each([pair for pair in arrays if pair[0].size <= _MOST_PACKED], ranks)
            _program.own_sums.add(self._turn)

    def _verify_each(self, arrays: Sequence[tuple[np.ndarray, np.ndarray]], ranks: int) -> None:
        """Beside numbers of each rank's own, judge each of the others by its first value that is not zero."""
        values = np.array([number for own, _ in arrays for number in own.real.flat], np.float64)
        places = np.array([same for _, alike in arrays for same in alike.flat], bool)
        before = _program.undecided.pop(self._turn, None) or _Undecided(places, {})
        if len(before.places) != len(places):
            return
        places = places & before.places
        if (places & _was_read(values, ranks, before.reads)).any():
            self._refuse()
        if (places := places & (values == 0)).any() and before.looks < _MOST_LOOKS:
            _program.undecided[self._turn] = _Undecided(places, dict(_program.reads), before.looks + 1)

    def _refuse(self) -> None:
        raise ArgumentError(
            f"{self._name}: all ranks gave the same value, so it seems to come from the whole batch already, "
            "and the sum would count it once for each rank. Use it as it is. If it is a count of each rank's "
            "own, add it up with rt.all_gather(count).sum()."
        )

    def verify_gather(self, parts: Sequence[Any], are_equal: Callable[[Any, Any], bool]) -> None:
        """Raise if all ranks gave a gather the same entries, one for each row of the latest batches."""
        lengths = itertools.accumulate(reversed(list(_program.batches)))
        if not all(are_equal(parts[0], part) for part in parts[1:]):
            _program.own_sums.add(self._turn)
        elif _program.has_read_rows and len(parts) > 1 and len(parts[0]) in lengths:
            raise ArgumentError(
                f"{self._name}: all ranks gave the same values, so they seem to cover the whole batch "
                "already, and gathering would repeat each row. Use them as they are."
            )


def _is_alike(own: np.ndarray, total: np.ndarray, ranks: int) -> np.ndarray:
    """Return where the sum is what it would be if every rank had given this one's numbers."""
    expected = (own.astype(np.float64) * ranks).astype(total.dtype).astype(np.float64)
    rounding = ranks * np.finfo(total.dtype).eps / 2 if total.dtype in (np.float32, np.float64) else 0
    return np.isclose(expected, total.astype(np.float64), rounding, 0)


def _is_fraction(own: np.ndarray) -> np.ndarray:
    values = own.astype(np.float64)
    return np.isfinite(values) & (values != np.floor(values))


def _counts_all_rows(own: np.ndarray, ranks: int) -> np.ndarray:
    """Return which numbers are the size of the latest batch or of all, and no rank's share of any."""
    sizes = list(itertools.accumulate(reversed(list(_program.batches)))) if _program.has_read_counts else []
    return np.isin(own, [size for size in sizes[:1] + sizes[-1:] if size * ranks not in sizes])


def _was_read(values: np.ndarray, ranks: int, earlier: _Reads) -> np.ndarray:
    """Return which numbers are a line's latest read, or the total of its reads, ever or since `earlier`."""
    known = {
        number
        for site, (latest, total) in _program.reads.items()
        for number in (latest, total, total - earlier.get(site, (0, 0))[1])
    }
    wanted = [number for number in known - {0, 1} if number * ranks not in known]
    return np.asarray(np.isclose(values[:, None], wanted, 1e-6, 0).any(1))


def _may_be_read(own: np.ndarray, is_numpy_count: bool) -> np.ndarray:
    """Return which numbers could be wrong when summed, given what the program has read."""
    may_be_one = _program.has_read_one or (_program.has_read_rows and is_numpy_count)
    is_count = np.isfinite(own) & (own != 0) & ((own != 1) | may_be_one) & (own.dtype != bool)
    return _is_fraction(own) | (is_count & _program.has_read_counts)
