"""`Rows`, a batch that looks whole while each rank holds its own rows.

A call of PyTorch on a batch goes to its rule in `RULES`, which runs it on the parts. Without one, the rows
are gathered and every rank runs the call on the whole, so the result is right in any case.
"""

import functools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from distcore import UnsupportedError
from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.rows import arrays, counts, history, mirrors, streams
from distcore_torch.rows.calls import KEEPS_NUMBERS, READS_COUNTS, RULES, changed_by, found_in, map_nested
from distcore_torch.rows.history import History
from distcore_torch.rows.ownership import Ownership, merged
from distcore_torch.rows.scope import mixes_rows, now
from distcore_torch.rows.total import WHOLE_NUMBERS, Total, as_total, numbers_in


def _from_part(name: str) -> Any:
    return property(lambda self: getattr(self.part, name), lambda self, new: setattr(self.part, name, new))


class Rows(Tensor):
    """A tensor with the whole batch's shape, of which this rank holds `part`. That has the autograd history.

    Attributes:
        row_dim: The dimension in which the ranks hold different positions.
        numbers: If the values are those of ``arange(rows)``, a list with the ownership of what they number.
            Views share the list, which is emptied when the values may have changed.
        history: See `distcore_torch.rows.history`.
    """

    part: Tensor
    row_dim: int
    owners: Ownership
    history: History
    numbers: list[Ownership] | None = None

    @staticmethod
    def of(part: Tensor, row_dim: int, owners: Ownership) -> "Rows":
        """Return the tensor of which each rank has a part."""
        if type(part) is Total:  # Just made from one, and now a different value on each rank.
            part.__class__ = Tensor
        with _private.unseen():
            shape = list(part.shape)
            if shape[row_dim] != owners.count:
                raise UnsupportedError(
                    f"A tensor of shape {tuple(shape)} should have this rank's {owners.count} rows in "
                    f"dimension {row_dim}. Does a module that is taken to treat each row alone mix them?"
                )
            shape[row_dim] = owners.size
            rows = _private.wrapper_subclass(Rows, shape, dtype=part.dtype, device=part.device)
        rows.part, rows.row_dim, rows.owners = part, row_dim, owners
        # PyTorch has shortcuts for empty tensors.
        rows.history = now.history if now.history and 0 not in owners.counts else history.NONE
        if now.watch is not None:
            now.watch.made.append(weakref.ref(rows))
        return rows

    def like(self, part: Tensor, row_dim: int | None = None) -> "Rows":
        """Return a batch whose rows have the same owners."""
        if part is self.part and row_dim in (None, self.row_dim):
            return self
        return Rows.of(part, self.row_dim if row_dim is None else row_dim, self.owners)

    def with_history(self, past: History) -> "Rows":
        """Set the history of a batch that no operation has made, and return it."""
        self.history = past
        return self

    def whole(self, asked: bool = False) -> Tensor:
        """Gather all rows, differentiably."""
        mixes_rows()
        arrays.take_back([self])
        if not now.history:
            self.owners.group.operands.note_history(self.history)
        return self.owners.group.gather(self.part, self.row_dim, self.owners, asked)

    def sizes(self) -> list[int]:
        """Return the whole shape in plain numbers."""
        sizes = list(self.part.shape)
        sizes[self.row_dim] = self.owners.size
        return sizes

    @property
    def shape(self) -> torch.Size:
        sizes = list(self.part.shape)
        if not now.local:
            sizes[self.row_dim] = counts.count_of(self.owners)
        return torch.Size(sizes)

    def size(self, dim: Any = None) -> Any:
        if dim is None:
            return self.shape
        own = self.part.size(dim)
        return counts.count_of(self.owners) if dim % self.ndim == self.row_dim and not now.local else own

    def numel(self) -> Any:
        if now.local:
            return self.part.numel()
        sizes = self.part.shape
        outer, inner = math.prod(sizes[: self.row_dim]), math.prod(sizes[self.row_dim + 1 :])
        return counts.count_of(merged(self.owners, outer, inner))

    nelement = numel

    def __len__(self) -> int:
        return int(self.size(0))

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind(0))

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self, **options: Any) -> str:
        """One rank may print a batch, so this does not gather."""
        return f"Rows of shape {tuple(self.sizes())}, of which this rank has {self.part!r}"

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    ndim, dtype, device, layout = map(_from_part, ("ndim", "dtype", "device", "layout"))
    grad_fn, is_leaf, output_nr = map(_from_part, ("grad_fn", "is_leaf", "output_nr"))
    dim, ndimension, is_contiguous = map(_from_part, ("dim", "ndimension", "is_contiguous"))

    @classmethod
    @untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(func, args, kwargs or {})

    @classmethod
    @untraced
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Catch what goes around `__torch_function__`, as `torch.vmap` does. That is below autograd."""
        kwargs = kwargs or {}
        if torch.is_grad_enabled() and any(rows.part.requires_grad for rows in rows_in((args, kwargs))):
            raise UnsupportedError(
                f"{func} was given a batch in a way that would lose its gradient, as torch.vmap does. Call "
                "it in a module marked with distcore_torch.rows.row_wise, or on rt.local(batch)."
            )
        if now.local:
            return func(*parts(args), **parts(kwargs))
        changed = _private.written_arguments(func, args, kwargs)
        wholes = {id(rows): rows.whole() for rows in rows_in((args, kwargs))}
        result = func(*_replace(args, wholes), **_replace(kwargs, wholes))
        for rows in rows_in(changed):
            rows.part.copy_(rows.owners.take(wholes[id(rows)], rows.row_dim))
        return result


def rows_in(values: Any) -> list[Rows]:
    """Return the batches among some arguments."""
    return found_in(values, (Rows,), [])


def part_of(value: Any) -> Any:
    """Return this rank's part of a batch, and anything else as it is."""
    return value.part if type(value) is Rows else value


parts = functools.partial(map_nested, part_of)


def _replace(values: Any, by_id: dict[int, Any]) -> Any:
    def replace(value: Any) -> Any:
        if isinstance(value, tuple) and rows_in(value):  # A named tuple
            return value._make(map(replace, value))  # type: ignore[attr-defined]
        return by_id.get(id(value), value)

    return map_nested(replace, values)


def dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a call that has a batch among its arguments."""
    changed = []
    if arrays.in_use:
        arrays.take_back(rows_in((args, kwargs)))
        changed = [] if now.local else rows_in([changed_by(func, args, kwargs)])
    before = now.in_rule, now.history
    try:
        if not (now.local or now.in_rule):
            _note_call(func, args, kwargs)
        now.in_rule = True
        result = _dispatch(func, args, kwargs)
    finally:
        now.in_rule, now.history = before
    if changed:
        arrays.follow(changed)
    return result


def _note_call(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Have a call's numbers compared between the ranks, and set the history of its results."""
    is_step = history.is_step(func)
    for each in found_in((args, kwargs), _SPECIAL, [])[:1]:
        operands = each.owners.group.operands
        operands.note_use()
        if func is not Tensor.new_tensor:
            operands.note_scalars(numbers_in(args, kwargs, WHOLE_NUMBERS if is_step else ()))
    values = [*args, *(kwargs[name] for name in sorted(kwargs) if name != "device")]
    inputs = found_in(values, (Rows, Total, str), [])
    now.history = history.after(func, inputs, values) if is_step else history.of_first(inputs)
    if type(target := changed_by(func, args, kwargs)) is Rows and is_step:
        target.history = now.history


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if now.local:
        return func(*parts(args), **parts(kwargs))
    if mirrors.sources:
        mirrors.refresh(found_in((args, kwargs), (Total,), []))
    if not args and "input" in kwargs:
        args = (kwargs.pop("input"),)
    chosen = RULES.get(func)
    found = found_in((args, kwargs), _SPECIAL, [])
    for each in found:
        if type(each) is not Rows:
            if chosen not in READS_COUNTS:
                args, kwargs = without_counts((args, kwargs))
        elif each.numbers and chosen not in KEEPS_NUMBERS:
            mixes_rows()
            if changed_by(func, args, kwargs) is each:
                each.numbers.clear()
    if chosen is not None and kwargs.get("out") is None:
        try:
            if (result := chosen(func, *args, **kwargs)) is not NotImplemented:
                return result
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # Otherwise the rule lacks a keyword.
                raise
    return on_whole(func, *args, **kwargs)


_SPECIAL = (Rows, *counts.KINDS)


def without_counts(values: Any) -> Any:
    """Return arguments in which numbers of rows are just numbers, which a row-wise module would not need."""
    mixes_rows()
    return map_nested(counts.number, values)


def on_whole(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Gather the rows and run a call on every rank. A result that seems to have the rows is split again."""
    args, kwargs = without_counts((args, kwargs))
    batches = {id(rows): rows for rows in rows_in((args, kwargs))}
    target = changed_by(func, args, kwargs)
    for rows in list(batches.values())[:1]:
        for tensor in found_in((args, kwargs), (Tensor, Total, torch.nn.Parameter), []):
            if tensor is not target:
                rows.owners.group.operands.check(tensor)
    wholes = {key: rows.whole() for key, rows in batches.items()}
    result = streams.call_on_whole(func, *_replace(args, wholes), **_replace(kwargs, wholes))
    if target is not None:
        for rows in rows_in([target]):
            rows.part.copy_(rows.owners.take(wholes[id(rows)], rows.row_dim))
        for whole in found_in([target], (Total,), []):
            mirrors.write_through(whole)
        return result if result is None else target

    def restore(value: Any) -> Any:
        if type(value) not in (Tensor, Total) or value.layout is not torch.strided:
            return value
        for key, rows in batches.items():
            if value is wholes[key]:
                return rows
            if _private.share_memory(value, wholes[key]):
                return as_total(mirrors.view_of(rows, wholes[key], value))
        for rows in batches.values():
            if value.ndim > rows.row_dim and value.shape[rows.row_dim] == rows.owners.size > 1:
                return rows.like(rows.owners.take(value, rows.row_dim).clone())
        return as_total(value, args)

    return map_nested(restore, result)
