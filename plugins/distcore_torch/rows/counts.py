"""The number of rows that `shape` reports, which remembers each rank's share of it.

That lets ``torch.zeros(len_of_batch, 3)`` hold only this rank's rows, and shows whether a module uses the
number for anything but shapes.
"""

import functools
import operator
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from distcore.backend import is_user_code
from distcore.tensors import totals
from distcore_torch import _private
from distcore_torch.rows.ownership import Ownership, merged, unmerged
from distcore_torch.rows.scope import mixes_rows, now


class Count:
    """The size of a dimension whose positions have these owners."""

    __torch_function__ = _private.NO_TORCH_FUNCTION
    owners: Ownership

    def __hash__(self) -> int:
        mixes_rows()
        return hash(self.owners.size)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        mixes_rows()
        return int, (self.owners.size,)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return _combine(operator.mul, self, -1)


class _Integer(Count, totals.RowCount):
    pass


class _Watched(Count, torch.SymInt):
    """A count that reports every use. An int subclass cannot: ``1.0 / count`` calls none of its methods."""

    def __index__(self) -> int:
        mixes_rows()
        return self.owners.size

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __repr__(self) -> str:
        return repr(self.owners.size)

    def __format__(self, spec: str) -> str:
        return format(self.owners.size, spec)

    def __getattr__(self, name: str) -> Any:
        getattr(0, name)  # PyTorch probes its arguments for attributes, which is no use of the number.
        return getattr(int(self), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Models check their sizes with ``isinstance(size, int)``."""
        return _Integer


KINDS = (_Integer, _Watched)
_HERE = os.path.dirname(__file__)
_is_user_code = functools.cache(is_user_code)


def count_of(owners: Ownership) -> Any:
    """Return the size of a dimension as the program sees it."""
    if not now.in_model and _is_asked_by_program():
        totals.note_count()
    count: Any
    if now.watch is None or not now.watch.row_wise:
        count = _Integer(owners.size)
    else:
        count = _Watched(_private.constant_node(owners.size))
        now.watch.made.append(weakref.ref(count))
    count.owners = owners
    return count


def _is_asked_by_program() -> bool:
    frame = sys._getframe(2)
    while os.path.dirname(frame.f_code.co_filename) == _HERE and frame.f_back:
        frame = frame.f_back
    return _is_user_code(frame.f_code.co_filename)


def teach_yaml() -> None:
    """Let PyYAML, if the program has imported it, write a count. It looks for exact types."""
    if (yaml := sys.modules.get("yaml")) is not None:
        for dumper in (yaml.Dumper, yaml.SafeDumper, *filter(None, [getattr(yaml, "CSafeDumper", None)])):
            dumper.add_representer(_Integer, lambda dumper, count: dumper.represent_int(int(count)))


def number(value: Any) -> Any:
    """Return a count as a plain int without noting a use of it, and anything else as it is."""
    return value.owners.size if type(value) in KINDS else value


def _combine(op: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Apply an operator, and note a result that this rank's rows alone would not have given."""
    whole = op(number(left), number(right))
    sides = [side for side in (left, right) if type(side) in KINDS]
    owners = sides[0].owners
    if len(sides) == 1 and isinstance(other := right if sides[0] is left else left, int) and other > 0:
        if op is operator.mul:
            return count_of(merged(owners, 1, int(other)))
        if op is operator.floordiv and other is right and (fewer := unmerged(owners, 1, int(other))):
            return count_of(fewer)
    shares = [s.owners.counts if type(s) in KINDS else [s] * len(owners.counts) for s in (left, right)]
    if now.watch is not None and not _all_give(whole, op, *shares):
        mixes_rows()
    return whole


def _all_give(wanted: Any, op: Callable[[Any, Any], Any], lefts: Any, rights: Any) -> bool:
    try:
        return all(op(left, right) == wanted for left, right in zip(lefts, rights, strict=True))
    except (ArithmeticError, ValueError):
        return False


def _method(op: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float):
            if type(self) is _Integer or op in (operator.eq, operator.ne):
                return NotImplemented
            return op(other, int(self)) if reflected else op(int(self), other)
        return _combine(op, other, self) if reflected else _combine(op, self, other)

    return method


def _on_value(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(int(self), name)(*map(number, others))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Count, f"__{_name}__", _method(getattr(operator, _name), False))
    setattr(Count, f"__r{_name}__", _method(getattr(operator, _name), True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Count, f"__{_name}__", _method(getattr(operator, _name), False))
for _name in "abs pos round ceil floor trunc divmod rdivmod and rand or ror lshift rlshift rshift".split():  # noqa: SIM905
    setattr(_Watched, f"__{_name}__", _on_value(f"__{_name}__"))
