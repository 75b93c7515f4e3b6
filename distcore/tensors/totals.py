"""Python numbers that remember that they describe the whole batch.

A program written for DistributedDataParallel adds its ranks' counts and losses up. Here each rank has the
whole batch's already, so the collectives refuse to sum these numbers. In all else they are plain numbers.
A number that can carry no mark, such as that of ``float(loss)`` or ``len(x)``, is remembered by its value.
"""

import collections
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from distcore import activity

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


class TotalNumber:
    """Arithmetic keeps the mark. Copies, pickles and YAML files get a plain number."""

    __slots__ = ()
    plain: type

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.plain, (self.plain(self),)


class TotalInt(TotalNumber, int):
    """A whole number that is marked."""

    __slots__ = ()
    plain = int


class TotalFloat(TotalNumber, float):
    __slots__ = ()
    plain = float


_KINDS: dict[type, type] = {int: TotalInt, float: TotalFloat}


_MOST_METRICS = 64
"""A larger tensor is not taken for a few numbers that the program has packed."""
_MOST_STEPS, _MOST_SITES = 1 << 14, 32
"""How many numbers are remembered of each place where the program reads one, and of how many places."""

_Series = dict[activity.Site, collections.deque[float]]


class _History:
    def __init__(self) -> None:
        self.latest: collections.deque[float] = collections.deque(maxlen=256)
        self.read: _Series = {}
        self.rows: _Series = {}
        self.has_per_rank_code = False


_history = _History()


class Totals:
    """Marks and remembers numbers that a program reads from a whole batch, so that none is summed again."""

    REFUSAL = (
        "comes from the whole batch already, so a sum over the ranks would count it once for each. Use it as "
        "it is, or compute it from rt.local(batch) to get this rank's share."
    )
    """Ends the message that refuses such a sum."""

    @staticmethod
    def has_per_rank_code() -> bool:
        """See `note_per_rank_code`."""
        return _history.has_per_rank_code

    @staticmethod
    def marked(value: Any, noted: bool = True) -> Any:
        """Return a number, or lists of them, as the whole batch's. Anything else is returned as it is."""
        if type(value) is list:
            return [Totals.marked(each, noted=False) for each in value]
        kind = _KINDS.get(type(value))
        if kind is None:
            return value
        if noted:
            _history.latest.append(value)
        return kind(value)

    @staticmethod
    def may_be_copied(size: int) -> bool:
        """Whether an array of this size is worth showing to `was_counted_again`."""
        return any_marked() and 0 < size <= _MOST_METRICS

    @staticmethod
    def note_per_rank_code() -> None:
        """Remember that the program works on a rank's own rows on purpose."""
        _history.has_per_rank_code = True

    @staticmethod
    def note_read(value: Any) -> None:
        """Remember a number, or a few, that the program has read from the whole batch."""
        values = np.asarray(value) if not isinstance(value, list) or len(value) <= _MOST_METRICS else None
        if values is None or values.dtype.kind not in "iuf" or values.size > _MOST_METRICS:
            return
        if values.size == 1:
            _extend(_history.read, values.item())
        elif values.dtype.kind == "f":  # Labels and other whole numbers would match too much.
            _history.latest.extend(values[values != np.floor(values)].tolist())

    @staticmethod
    def note_rows(rows: int) -> None:
        """Remember that the program has asked for the length of a batch."""
        _extend(_history.rows, rows)

    @staticmethod
    def teach_yaml() -> None:
        """Let PyYAML, if the program has imported it, write these numbers. It looks for exact types."""
        if (representer := sys.modules.get("yaml.representer")) is not None:
            for name in ("yaml.representer", "yaml.dumper", "yaml.cyaml"):
                for kind in vars(sys.modules.get(name, representer)).values():
                    if isinstance(kind, type) and issubclass(kind, representer.SafeRepresenter):
                        kind.add_multi_representer(TotalNumber, _represent)  # type: ignore[attr-defined]

    @staticmethod
    def unmarked(value: Any) -> Any:
        """Return a marked number as a plain one, and anything else as it is."""
        return value.plain(value) if isinstance(value, TotalNumber) else value

    @staticmethod
    def was_counted_again(given: Any, summed: Any, ranks: int) -> bool:
        """Whether a sum over ranks was of the whole batch's numbers, although they have no mark.

        It takes both signs: all ranks gave the same array, and a third or more of it are remembered numbers
        or running sums of them. A whole number may be a coincidence, so 0 and 1 never count, and with
        per-rank code none does.
        """
        given, summed = np.ravel(given), np.ravel(summed)
        if ranks < 2 or given.dtype.kind not in "iuf" or not np.allclose(given * ranks, summed, 1e-6, 0):
            return False
        is_telling = (given != np.floor(given)) | ((abs(given) > 1) & (not _history.has_per_rank_code))
        with np.errstate(all="ignore"):
            found = sum(map(_is_remembered, np.unique(given[is_telling]).tolist()))
        return bool(3 * found >= given.size)


def _extend(series: _Series, number: float) -> None:
    site = activity.calling_site()
    numbers = series[site] = series.pop(site, collections.deque(maxlen=_MOST_STEPS))  # The latest goes last.
    numbers.append(number)
    _history.latest.append(number)
    if len(series) > _MOST_SITES:
        del series[next(iter(series))]


def forget() -> None:
    """Start again, as for a new job."""
    _history.latest.clear()
    _history.read.clear()
    _history.rows.clear()
    _history.has_per_rank_code = False


def any_marked() -> bool:
    """Whether the program has read a number from a whole batch."""
    return bool(_history.latest)


def _is_remembered(number: float) -> bool:
    """A running sum is that of the latest numbers from one place, each perhaps times its batch's length."""
    if np.float32(number) in np.array(list(_history.latest), np.float32):
        return True
    read, rows = ([np.array(each)[::-1] for each in list(s.values())] for s in (_history.read, _history.rows))
    weighted = [values[: len(counts)] * counts[: len(values)] for values in read for counts in rows]
    for terms in (*read, *rows, *weighted):
        rounding = 0 if number % 1 == 0 else 2e-7 * np.sqrt(np.arange(1, len(terms) + 1))  # That of float32
        if (abs(np.cumsum(terms) - number) <= rounding * abs(number)).any():
            return True
    return False


def _represent(dumper: Any, value: TotalNumber) -> Any:
    return dumper.represent_data(Totals.unmarked(value))


def _keeping_mark(name: str) -> Callable[..., Any]:
    def method(self: TotalNumber, *others: Any) -> Any:
        value = Totals.unmarked(self)
        if type(value) is int and others and isinstance(others[0], float):
            value = float(value)
        return Totals.marked(getattr(value, name)(*map(Totals.unmarked, others)))

    return method


for _kind in _KINDS.values():
    for _name in (*ARITHMETIC, *(f"r{name}" for name in ARITHMETIC), "neg", "pos", "abs", "round"):
        setattr(_kind, f"__{_name}__", _keeping_mark(f"__{_name}__"))
