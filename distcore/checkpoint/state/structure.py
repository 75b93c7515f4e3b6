"""The containers of a saved state, from which a placeholder such as None gets them back.

A dotted name does not say whether "0" was a string, an integer or a position, nor which dots were in a key.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from distcore.checkpoint.store import values
from distcore.tensors.nest import MAX_DEPTH

Path: TypeAlias = tuple[str, ...]

VALUE, TENSOR, ARRAY, SCALAR = LEAVES = "value", "tensor", "array", "scalar"
"""A plain value or an object's state; a framework's tensor; a NumPy array; a NumPy scalar."""

_MAPPINGS: dict[str, Callable[[Any], Any]] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": lambda pairs: collections.Counter(dict(pairs)),
}
_SEQUENCES: dict[str, Callable[[Any], Any]] = {"list": list, "tuple": tuple}


class SavedContainer(NamedTuple):
    """One container. A state has a list of them, in which each comes after those that it holds."""

    kind: str
    keys: list[str | int]
    children: list[str | int]
    """For each key: a position in that list, one of `LEAVES`, or "object:" and the name of a class."""


def describe(value: Any, names: Sequence[str], children: list[str | int]) -> SavedContainer:
    """Describe a container, given the names of its children."""
    kind, keys = type(value), list[str | int](names)
    if isinstance(value, dict) and all(type(key) in (str, int, bool) for key in value):
        own = {str(key): key for key in value}
        keys = [own.get(name, name) for name in names]
        if kind is collections.defaultdict:
            return SavedContainer(f"defaultdict:{values.factory_name(value)}", keys, children)
        if kind in (dict, collections.OrderedDict, collections.Counter):
            return SavedContainer(kind.__name__, keys, children)
    if values.is_named_tuple(value):
        return SavedContainer(f"namedtuple:{kind.__qualname__}", keys, children)
    return SavedContainer(kind.__name__ if kind in (list, tuple) else object_kind(value), keys, children)


def object_kind(value: Any) -> str:
    """Return the kind of something that a load cannot make."""
    return f"object:{type(value).__name__}"


def builder(container: SavedContainer) -> Callable[[list[tuple[Any, Any]]], Any] | None:
    """Return what makes a container from its keys and children, unless that would run the program's code."""
    kind, _, detail = container.kind.partition(":")
    if kind in _SEQUENCES:
        return lambda pairs: _SEQUENCES[kind](child for _, child in pairs)
    if kind == "defaultdict" and detail in values.FACTORIES:
        return lambda pairs: collections.defaultdict(values.FACTORIES[detail], pairs)
    if kind == "namedtuple" and (found := values.named_tuple(detail, container.keys)):
        return lambda pairs: tuple.__new__(found, [child for _, child in pairs])
    return _MAPPINGS.get(kind)


def parse(document: Any) -> list[SavedContainer]:
    """Read the containers from a manifest. Anything but a tree raises `ValueError` or `TypeError`."""
    containers = [SavedContainer(*each) for each in document]
    depths: dict[int, int] = {}
    for number, (kind, keys, children) in enumerate(containers):
        if type(kind) is not str or not (type(keys) is type(children) is list and len(keys) == len(children)):
            raise TypeError("a container is malformed")
        if not all(isinstance(each, str | int) for each in (*keys, *children)):
            raise TypeError("a container has a wrong key")
        below = [depths.pop(child, MAX_DEPTH + 1) for child in children if isinstance(child, int)]
        depths[number] = 1 + max(below, default=0)
        if depths[number] > MAX_DEPTH + 1:
            raise ValueError("the containers are no tree, or too deep a one")
    return containers


def places(
    containers: Sequence[SavedContainer], node: str | int, path: Path = ()
) -> Iterator[tuple[Path, Any]]:
    """Yield a node and all below it with their paths, outermost first."""
    yield path, node
    if isinstance(node, int):
        for key, child in zip(containers[node].keys, containers[node].children, strict=True):
            yield from places(containers, child, (*path, str(key)))


def guessed(flat: Mapping[str, Any], key_of: Callable[[str], Any]) -> dict[Any, Any]:
    """Return nested dicts for dotted names. `key_of` gives the outermost keys."""
    root: dict[str, Any] = {}
    for name, value in flat.items():
        node, (*above, last) = root, name.split(".")
        while above and isinstance(node.setdefault(above[0], {}), dict):
            node = node[above.pop(0)]
        node[values.join(*above, last)] = value
    return {key_of(key): value for key, value in root.items()}
