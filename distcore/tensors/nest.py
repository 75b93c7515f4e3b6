"""Nests: dicts, lists and tuples, to any depth up to `MAX_DEPTH`, with tensors at the leaves."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from distcore.errors import ArgumentError
from distcore.tensors.ops import Rebuild, TensorOps

MAX_DEPTH = 100


def flatten(ops: TensorOps, tree: Any) -> tuple[list[Any], Rebuild]:
    """Return the leaves other than None, and a function that builds the same nest around new ones.

    Dicts are read in key order, so ranks agree however they filled them, and rebuilt in their own order.
    """
    if ops.is_tensor(tree):
        return [tree], _only
    leaves: list[Any] = []
    build = _flatten(ops, tree, leaves, 0)
    return leaves, lambda values: build(iter(values))


def map_leaves(ops: TensorOps, function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to each leaf other than None."""
    leaves, rebuild = flatten(ops, tree)
    return rebuild([function(leaf) for leaf in leaves])


def path_of(ops: TensorOps, tree: Any, leaf: Any) -> str:
    """Return where a leaf is in a nest, such as ``['layers'][0]``, for an error message."""
    pending = [("", tree)]
    while pending:
        path, node = pending.pop()
        if node is leaf:
            return path
        if opened := _open(ops, node):
            keys = _sorted_keys(node) if isinstance(node, Mapping) else range(len(opened[0]))
            pending += [(f"{path}[{key!r}]", child) for key, child in zip(keys, opened[0], strict=False)]
    return ""


def _only(values: list[Any]) -> Any:
    return values[0]


def _flatten(ops: TensorOps, node: Any, leaves: list[Any], depth: int) -> Callable[[Iterator[Any]], Any]:
    if node is None:
        return lambda values: None
    opened = _open(ops, node)
    if opened is None:
        leaves.append(node)
        return next
    if depth == MAX_DEPTH:
        raise ArgumentError(f"The nest is more than {MAX_DEPTH} levels deep, or contains itself. Flatten it.")
    children, rebuild = opened
    builders = [_flatten(ops, child, leaves, depth + 1) for child in children]
    return lambda values: rebuild([build(values) for build in builders])


def _open(ops: TensorOps, node: Any) -> tuple[list[Any], Rebuild] | None:
    kind = type(node)
    if kind is list or kind is tuple:
        return list(node), kind
    if kind is not dict:
        if ops.is_tensor(node):
            return None
        if opened := ops.children(node):
            return opened
    if isinstance(node, Mapping):
        keys = _sorted_keys(node)
        return [node[key] for key in keys], lambda values: _refill(node, dict(zip(keys, values, strict=True)))
    if isinstance(node, tuple | list):
        return list(node), getattr(kind, "_make", kind)
    return None


def _sorted_keys(mapping: Mapping[Any, Any]) -> list[Any]:
    try:
        return sorted(mapping)
    except TypeError:
        return sorted(mapping, key=repr)


def _refill(mapping: Mapping[Any, Any], values: dict[Any, Any]) -> Mapping[Any, Any]:
    # A copy keeps the type, the order and extras such as a default factory.
    result = copy.copy(mapping) if isinstance(mapping, MutableMapping) else dict(mapping)
    for key, value in values.items():
        result[key] = value
    return result
