"""`Total`, a tensor that comes from all rows of a batch. Its mark keeps it from being summed over ranks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distcore.backend import calling_line
from distcore.tensors import totals
from distcore_torch._private import untraced, without_torch_function
from distcore_torch.rows import history, mirrors
from distcore_torch.rows.calls import TOTAL_RULES, changed_by, found_in, rule
from distcore_torch.rows.group import RowGroup
from distcore_torch.rows.scalars import FLOATS, INTEGERS
from distcore_torch.rows.scope import now

_ACCUMULATING = ("add_", "__iadd__", "__setitem__", "index_add_", "scatter_add_")
WHOLE_NUMBERS = (*INTEGERS, bool, np.bool_)
_MOST_INHERITED = 32
"""Of one line's numbers, to which a running average adds in every step."""


class Total(Tensor):
    """An ordinary tensor that comes from all rows of a batch, and so is the same on every rank."""

    has_constants = False
    """Whether ordinary tensors went into it that the ranks have not compared."""
    scalars: Mapping[str, list[float]] = {}
    """The numbers that went into it, by their source line, unless a backward pass would find them."""
    history = history.NONE
    """See `distcore_torch.rows.history`."""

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
            _check_constants(func, args, kwargs, result, target)
            if type(target) is Total:
                mirrors.write_through(target)
            elif not now.in_model and func.__name__ in _ACCUMULATING and type(target) is Tensor:
                target.__class__, target.has_constants = Total, True
            return result


def _check_constants(func: Any, args: Any, kwargs: dict[str, Any], returned: Any, target: Any) -> None:
    """Have the tensors and numbers that went into values of the whole batch compared when those are used."""
    group = RowGroup.latest
    if now.in_rule or group is None or group.is_closed or not group.batches_split:
        return
    if not (results := found_in([returned if target is None else target], (Total,), [])):
        return
    tensors = found_in((args, kwargs), (Tensor, Total, torch.nn.Parameter), [])
    constants = [
        each
        for each in tensors
        if getattr(each, "has_constants", True) and (each.is_leaf or not each.requires_grad)
    ]
    is_step = history.is_step(func)
    scalars = numbers_in(args, kwargs, WHOLE_NUMBERS if is_step else ())
    inputs = [each for each in tensors if type(each) is Total]
    terms = [each for each in tensors if type(each) is Tensor and each.grad_fn]
    is_step = is_step and not terms  # In per-rank code, each rank may add as many to a loss as it likes.
    past = history.after(func, inputs) if is_step else history.of_first(inputs)
    for result in results:
        if result is target or not any(result is each for each in inputs):
            result.history = past
    for result in results if constants or scalars or terms else ():
        if result.grad_fn is None:
            result.has_constants, result.scalars = result.has_constants or bool(constants), scalars
            continue
        for each in constants:
            group.operands.check_in_backward(each, result)
        for each in terms:
            group.operands.check_in_backward(each, result, is_term=True)
        if scalars:
            group.operands.note_scalars_in_backward(scalars, result)


def numbers_in(args: Any, kwargs: dict[str, Any], integers: tuple[type, ...]) -> dict[str, list[float]]:
    """Return a call's floats, its integers of some types, and the numbers in its totals, by source line."""
    by_line: dict[str, list[float]] = {}
    numbers: list[float] = []
    named = [kwargs[name] for name in sorted(kwargs) if name != "device"]
    for each in found_in((args, named), (Total, *FLOATS, *integers), []):
        if type(each) is Total:
            by_line.update(each.scalars)
        else:
            numbers.append(float(each) if type(each) in FLOATS else int(each))
    if numbers:
        line = calling_line()
        by_line[line] = by_line.get(line, [])[-_MOST_INHERITED:] + numbers
    return by_line


def numbers_for_model(args: Any, kwargs: dict[str, Any]) -> dict[str, list[float]]:
    """Do the same for a module's call, in which a flag counts only by what it changes in the history."""
    return numbers_in(args, kwargs, INTEGERS)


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
