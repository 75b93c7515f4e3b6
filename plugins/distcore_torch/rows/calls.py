"""PyTorch's calls: the tables of their rules, and the ways to find things among their arguments."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Rule = Callable[..., Any]
"""Takes the function and its arguments. If it returns `NotImplemented`, the rows are gathered.

Whether it does must follow from what all ranks have in common, never from the size or the values of a part.
"""

RULES: dict[Any, Rule] = {}
TOTAL_RULES: dict[Any, Rule] = {}
"""For the calls on a `Total` that do more than mark their results."""
READS_COUNTS: set[Rule] = set()
"""The rules that take a number of rows among their arguments as a size."""
KEEPS_NUMBERS: set[Rule] = set()
"""The rules that know what `Rows.numbers` means."""

_signature = functools.cache(inspect.signature)
OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in OPERATORS.split())}


def rule(
    names: str, *namespaces: Any, table: dict[Any, Rule] = RULES, also: Sequence[set[Rule]] = ()
) -> Callable[[Rule], Rule]:
    """Register a rule for functions by name, by default in `torch` and as methods, and `also` in sets."""

    def register(function: Rule) -> Rule:
        for rules in also:
            rules.add(function)
        for name in names.split():
            for namespace in namespaces or (torch, Tensor):
                if callable(known := getattr(namespace, name, None)):
                    table[known] = function
                elif hasattr(known, "__get__"):  # A property
                    table[known.__get__] = function  # type: ignore[union-attr]
        return function

    return register


def changed_by(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return what a call changes in place, if anything."""
    name = getattr(func, "__name__", "")
    if (name[-1:] == "_" and name[-2:] != "__") or name in _IN_PLACE_OPERATORS or kwargs.get("inplace"):
        return args[0] if args else kwargs.get("tensor")
    return kwargs.get("out")


def argument(
    args: Sequence[Any], kwargs: Mapping[str, Any], position: int, names: str, default: Any = None
) -> Any:
    """Return an argument that may come by position, or under one of some names."""
    if position < len(args):
        return args[position]
    return next((kwargs[name] for name in names.split() if name in kwargs), default)


def by_name(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that a Python function was given, by the names of its parameters."""
    return dict(zip(_signature(func).parameters, args, strict=False)) | kwargs


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to what is in the plain containers in which PyTorch takes and gives values."""
    kind = type(value)
    if (
        kind is tuple
        or kind is list
        or (isinstance(value, tuple) and kind.__module__ == "torch.return_types")
    ):
        return kind([map_nested(function, each) for each in value])
    if kind is torch.Size:
        return kind(map(function, value))
    if kind is dict:
        return {key: map_nested(function, each) for key, each in value.items()}
    if kind is slice:
        return slice(function(value.start), function(value.stop), function(value.step))
    return function(value)


def found_in(value: Any, kinds: tuple[type, ...], found: list[Any]) -> list[Any]:
    """Add to a list what is of exactly one of some types in those containers."""
    for each in value.values() if type(value) is dict else value:
        kind = type(each)
        if kind in kinds:
            found.append(each)
        elif kind is dict or issubclass(kind, tuple | list):
            found_in(each, kinds, found)
        elif kind is slice:
            found_in((each.start, each.stop, each.step), kinds, found)
    return found
