"""Finding and replacing tensors in whatever objects a module takes and returns, such as a cache of keys."""

import copy
import dataclasses
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from distcore_torch import _private
from distcore_torch.rows.tensor import Rows

MAX_DEPTH, MAX_OBJECTS = 8, 20_000
"""Of a search. A module whose batches lie beyond is not taken for row-wise."""

Step = tuple[bool, Any]
"""Whether it is to an attribute, and the name or else the key."""
Path = tuple[Step, ...]

OPAQUE = (torch.Tensor, torch.nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)
PRIMITIVE = frozenset((type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device))


def _children(node: Any) -> Iterable[tuple[Step, Any]]:
    if isinstance(node, OPAQUE):
        return
    if isinstance(node, dict):
        yield from (((False, key), value) for key, value in dict.items(node))
    elif isinstance(node, tuple | list):
        yield from (((False, key), value) for key, value in enumerate(node))
    yield from (((True, name), value) for name, value in getattr(node, "__dict__", {}).items())
    for name in getattr(node, "__dataclass_fields__", ()) if not hasattr(node, "__dict__") else ():
        yield (True, name), getattr(node, name)


def search(root: Any, kind: type | tuple[type, ...] = Rows) -> dict[Path, Any]:
    """Return the batches, or the values of another kind, that an object leads to."""
    found: dict[Path, Any] = {}
    pending: list[tuple[Path, Any]] = [((), root)]
    seen: set[int] = set()
    for path, node in pending:
        if issubclass(type(node), kind):
            found[path] = node
        elif len(path) < MAX_DEPTH and len(pending) < MAX_OBJECTS and id(node) not in seen:
            if not isinstance(node, tuple):  # A tuple is rebuilt, in each place where it is.
                seen.add(id(node))
            pending += [
                ((*path, step), each) for step, each in _children(node) if type(each) not in PRIMITIVE
            ]
    return found


def replace(node: Any, changes: dict[Path, Callable[[Any], Any]], in_place: bool) -> Any:
    """Apply functions to what lies at some paths, if it is there. Without `in_place`, work on copies."""
    if () in changes:
        return changes[()](node)
    by_step: dict[Step, dict[Path, Any]] = {}
    for path, change in changes.items():
        by_step.setdefault(path[0], {})[path[1:]] = change
    items: dict[Step, Any] = {}
    for step, inner in by_step.items():
        try:
            old = getattr(node, step[1]) if step[0] else node[step[1]]
        except (AttributeError, LookupError, TypeError):
            continue
        if (new := replace(old, inner, in_place)) is not old:
            items[step] = new
    if items and isinstance(node, tuple):
        values = [items.get((False, i), value) for i, value in enumerate(node)]
        return getattr(node, "_make", type(node))(values)
    node = copy.copy(node) if items and not in_place else node
    for (is_attribute, key), new in items.items():
        if is_attribute:
            object.__setattr__(node, key, new)
        else:
            node[key] = new
    return node


def map_outputs(function: Callable[[torch.Tensor], torch.Tensor], output: Any) -> Any:
    """Apply a function to the tensors that a module returned. If it changes none, return the same object."""
    leaves, rebuild = _private.flatten(output)
    mapped = []
    for leaf in leaves:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            for field in dataclasses.fields(leaf):
                object.__setattr__(leaf, field.name, map_outputs(function, getattr(leaf, field.name, None)))
        mapped.append(function(leaf) if isinstance(leaf, torch.Tensor) else leaf)
    return output if all(new is old for new, old in zip(mapped, leaves, strict=True)) else rebuild(mapped)


def ordinary(value: Any) -> Any:
    """Gather a tensor that tensor parallelism has split, differentiably. Return anything else as it is."""
    if type(value) is Rows:
        return value.like(ordinary(value.part)).with_history(value.history)
    return value.gathered() if hasattr(type(value), "gathered") else value
