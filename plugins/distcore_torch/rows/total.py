"""`Total`, a tensor that comes from all rows of a batch. Its mark keeps it from being summed over ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from distcore.backend import calling_line
from distcore.tensors import totals
from distcore_torch._private import untraced, without_torch_function
from distcore_torch.rows import mirrors
from distcore_torch.rows.calls import TOTAL_RULES, changed_by, found_in, rule
from distcore_torch.rows.group import RowGroup
from distcore_torch.rows.scalars import FLOATS
from distcore_torch.rows.scope import now

_ACCUMULATING = ("add_", "__iadd__", "__setitem__", "index_add_", "scatter_add_")
_MOST_INHERITED = 32
"""Of one line's floats, to which a running average adds in every step."""


class Total(Tensor):
    """An ordinary tensor that comes from all rows of a batch, and so is the same on every rank."""

    has_constants = False
    """Whether ordinary tensors went into it that the ranks have not compared."""
    scalars: Mapping[str, list[float]] = {}
    """The floats that went into it, by their source line, unless a backward pass would find them."""

    @classmethod
    @untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Total, Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        if mirrors.sources and func.__name__ != "__get__":
            mirrors.refresh(found_in((args, kwargs), (Total,), []))
        if func in TOTAL_RULES:
            return TOTAL_RULES[func](func, *args, **kwargs)
        with without_torch_function():
            result = func(*args, **kwargs)
            if now.local or (func.__name__ == "__get__" and not _makes_view(func)):
                return result
            target = changed_by(func, args, kwargs)
            if target is None:
                as_total(result, args)
            _check_constants((args, kwargs), result if target is None else target)
            if type(target) is Total:
                mirrors.write_through(target)
            elif not now.in_model and func.__name__ in _ACCUMULATING and type(target) is Tensor:
                target.__class__, target.has_constants = Total, True
            return result


def _check_constants(arguments: Any, results: Any) -> None:
    """Have the tensors and floats that went into values of the whole batch compared when those are used."""
    group = RowGroup.latest
    if now.in_rule or group is None or group.is_closed or not group.batches_split:
        return
    constants = [
        each
        for each in found_in(arguments, (Tensor, Total, torch.nn.Parameter), [])
        if getattr(each, "has_constants", True) and (each.is_leaf or not each.requires_grad)
    ]
    scalars = scalars_in(arguments)
    for result in found_in([results], (Total,), []) if constants or scalars else ():
        if result.grad_fn is None:
            result.has_constants, result.scalars = result.has_constants or bool(constants), scalars
            continue
        for each in constants:
            group.operands.check_in_backward(each, result)
        if scalars:
            group.operands.note_scalars_in_backward(scalars, result)


def scalars_in(arguments: Any) -> dict[str, list[float]]:
    """Return the floats among a call's arguments, and those that went into its totals, by source line."""
    by_line: dict[str, list[float]] = {}
    floats = []
    for each in found_in(arguments, (Total, *FLOATS), []):
        if type(each) is Total:
            by_line.update(each.scalars)
        else:
            floats.append(float(each))
    if floats:
        line = calling_line()
        by_line[line] = by_line.get(line, [])[-_MOST_INHERITED:] + floats
    return by_line


def _makes_view(getter: Any) -> bool:
    return getattr(getter.__self__, "__name__", "") in ("T", "mT", "H", "mH", "data", "real", "imag")


def as_total(result: Any, given: Any = ()) -> Any:
    """Mark the new tensors among a call's results. It may also return one of those that it was given."""
    if type(result) is Tensor:
        if not any(result is each for each in given):
            result.__class__ = Total
    elif isinstance(result, tuple | list):
        for each in result:
            as_total(each, given)
    return result


def ordinary(total: Total) -> Tensor:
    """Return the same values without the mark, differentiably."""
    with without_torch_function():
        return total.as_subclass(Tensor)


@rule("item tolist __float__ __int__ __index__", Tensor, table=TOTAL_RULES)
def _read(func: Any, tensor: Tensor) -> Any:
    with without_torch_function():
        value = func(tensor)
    if not now.local:
        totals.note_read(value)
    return value


@rule("numpy __array__", Tensor, table=TOTAL_RULES)
def _as_array(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    array = _as_ordinary(func, tensor, *args, **kwargs)
    with without_torch_function():
        if tensor.is_cpu and array.ctypes.data == tensor.data_ptr():
            mirrors.export(tensor, array)
    if not now.local:
        totals.note_read(array)
    return array


@rule("__repr__ __format__ __reduce_ex__", Tensor, table=TOTAL_RULES)
def _as_ordinary(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    tensor.__class__ = Tensor
    try:
        return func(tensor, *args, **kwargs)
    finally:
        tensor.__class__ = Total


@rule("__deepcopy__", Tensor, table=TOTAL_RULES)
def _copied(func: Any, tensor: Tensor, memo: dict[int, Any]) -> Any:
    return as_total(_as_ordinary(func, tensor, memo))
