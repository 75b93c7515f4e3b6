"""Nests: dicts, lists and tuples, to any depth up to `MAX_DEPTH`, with tensors at the leaves."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from distcore.errors import ArgumentError
from distcore.tensors.ops import Rebuild, TensorOps

__all__ = ["MAX_DEPTH", "dotted_paths", "flatten", "map_leaves", "open_node", "path_of"]

MAX_DEPTH = 100
"""The most levels that a nest may have."""


IsLeaf = Callable[[Any], bool] | None


class Container(ABC):
    """One of distcore's own objects that holds tensors."""

    @abstractmethod
    def open(self) -> tuple[list[Any], Rebuild]:
        """Return what it holds, and a function that builds its like around other values."""


def flatten(ops: TensorOps | None, tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Rebuild]:
    """Return the leaves other than None, and a function that builds the same nest around new ones.

    Dicts are read in key order, so ranks agree however they filled them, and rebuilt in their own order.
    Without `ops`, the framework's own containers are leaves.
    """
    if ops is not None and ops.is_tensor(tree):
        return [tree], _only
    leaves: list[Any] = []
    build = _visit(ops, tree, is_leaf, leaves, 0)
    return leaves, lambda values: build(iter(values))


def map_leaves(ops: TensorOps | None, function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to each leaf other than None."""
    leaves, rebuild = flatten(ops, tree)
    return rebuild([function(leaf) for leaf in leaves])


def match(
    ops: TensorOps, prefix: Any, tree: Any, is_leaf: IsLeaf, prefix_name: str, tree_name: str
) -> list[tuple[Any, Any]]:
    """Pair each leaf of `prefix` with the part of `tree` at its place. The names are for the error."""
    if prefix is None and not flatten(ops, tree, is_leaf)[0]:
        return []
    ours = open_node(ops, prefix)
    if ours is None and prefix is not None:
        return [(prefix, tree)]
    theirs = None if is_leaf and is_leaf(tree) else open_node(ops, tree)
    if ours is None or theirs is None or keys_of(prefix, ours[0]) != keys_of(tree, theirs[0]):
        wanted = "None" if ours is None else f"entries {keys_of(prefix, ours[0])}"
        found = f"a {type(tree).__name__}" if theirs is None else f"entries {keys_of(tree, theirs[0])}"
        raise ArgumentError(f"{prefix_name} has {wanted} where {tree_name} have {found}. Make them match.")
    pairs = zip(ours[0], theirs[0], strict=True)
    return [
        pair for left, right in pairs for pair in match(ops, left, right, is_leaf, prefix_name, tree_name)
    ]


def path_of(ops: TensorOps, tree: Any, leaf: Any) -> str:
    """Return where a leaf is in a nest, such as ``['layers'][0]``, for an error message."""
    pending = [("", tree)]
    while pending:
        path, node = pending.pop()
        if node is leaf:
            return path
        if opened := open_node(ops, node):
            children = zip(keys_of(node, opened[0]), opened[0], strict=False)
            pending += [(f"{path}[{key!r}]", child) for key, child in children]
    return ""


def _visit(
    ops: TensorOps | None, node: Any, is_leaf: IsLeaf, leaves: list[Any], depth: int
) -> Callable[[Iterator[Any]], Any]:
    if node is None:
        return lambda values: None
    opened = None if is_leaf and is_leaf(node) else open_node(ops, node)
    if opened is None:
        leaves.append(node)
        return next
    if depth == MAX_DEPTH:
        raise ArgumentError(f"The nest is more than {MAX_DEPTH} levels deep, or contains itself. Flatten it.")
    children, rebuild = opened
    builders = [_visit(ops, child, is_leaf, leaves, depth + 1) for child in children]
    return lambda values: rebuild([build(values) for build in builders])


def leaf_paths(ops: TensorOps, tree: Any, is_leaf: IsLeaf = None) -> list[str]:
    """Return where every leaf is, as `path_of` writes it, in the order of `flatten`."""
    if tree is None or (opened := None if is_leaf and is_leaf(tree) else open_node(ops, tree)) is None:
        return [] if tree is None else [""]
    children = zip(keys_of(tree, opened[0]), opened[0], strict=False)
    return [f"[{key!r}]{path}" for key, child in children for path in leaf_paths(ops, child, is_leaf)]


def dotted_paths(ops: TensorOps | None, tree: Any) -> list[str]:
    """Return the path of each leaf, such as ``layers.0.weight``, in the order of `flatten`."""
    if tree is None or (opened := open_node(ops, tree)) is None:
        return [] if tree is None else [""]
    children = zip(keys_of(tree, opened[0]), opened[0], strict=True)
    return [
        f"{key}.{path}" if path else str(key) for key, child in children for path in dotted_paths(ops, child)
    ]


def _only(values: list[Any]) -> Any:
    return values[0]


def keys_of(node: Any, children: list[Any]) -> list[Any]:
    """Return the keys or the positions of what `open_node` found in a container."""
    return _sorted_keys(node) if isinstance(node, Mapping) else list(range(len(children)))


def open_node(ops: TensorOps | None, node: Any) -> tuple[list[Any], Rebuild] | None:
    """Return a container's children and a function that builds its like, or None for a leaf."""
    kind = type(node)
    if kind is list or kind is tuple:
        return list(node), kind
    if kind is not dict:
        if ops is not None and ops.is_tensor(node):
            return None
        if isinstance(node, Container):
            return node.open()
        if ops is not None and (opened := ops.children(node)):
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
