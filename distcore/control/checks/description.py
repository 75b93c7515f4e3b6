"""What ranks must have in common in one call, and its digest."""

import functools
import json
import numbers
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import xxhash

from distcore.control.checks.table import REFUSED
from distcore.sharding import Mesh, ShardingSpec
from distcore.tensors import TensorOps, nest
from distcore.tensors.dtypes import ITEM_SIZES

Options: TypeAlias = tuple[tuple[str, Any], ...]
"""Arguments by name. Two are equal if `text_of` says so."""

Outline: TypeAlias = Any
"""A nest without its values: `LEAF`, None, or a tuple of (key, outline) pairs."""

Kind: TypeAlias = tuple[tuple[Any, ...], str]
"""A value's shape, and its dtype followed by anything else that matters about it."""

LEAF = "leaf"
FREE = "*"
"""Stands for a size in which ranks may differ."""

THREAD = "thread"
"""The option that names the calling thread, unless that is the one that joined the job."""

_KEPT = 1024
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Description:
    """One call. Make it with `describe`, which remembers the digest."""

    def __init__(self, name: str, options: Options, outline: Outline, kinds: tuple[Kind, ...]) -> None:
        self.name = name
        self._parts = options, outline, kinds
        self.algorithm = next((text_of(value) for key, value in options if key == "algorithm"), "")
        self.is_refusal = any(key == REFUSED for key, _ in options)
        self.nbytes = bytes_in(kinds)
        self.digest = xxhash.xxh3_64_intdigest(json.dumps(self.spelled_out()).encode())

    def spelled_out(self) -> dict[str, Any]:
        """Return it as JSON, with a [path, dtype, shape] for each place in the nest."""
        options, outline, kinds = self._parts
        return {
            "name": self.name,
            "options": {key: text_of(value) for key, value in options},
            "values": list(_places(outline, "", iter(kinds))) if outline is not None else [],
        }

    def summary(self) -> str:
        """Return it in one line."""
        spelled = self.spelled_out()
        values = [f"{path}{': ' if path else ''}{rest}{shape}" for path, rest, shape in spelled["values"]]
        return f"{self.name}({', '.join([*values, *map('='.join, spelled['options'].items())])})"

    def from_thread(self, name: str) -> "Description":
        """Return the same call, marked with the name of the thread that makes it."""
        options, outline, kinds = self._parts
        return describe(self.name, (*options, (THREAD, name)), outline, kinds)

    def with_sizes(self, sizes: Iterable[int]) -> "Description":
        """Return the same with numbers, in order, for the sizes that tracing left unknown."""
        options, outline, kinds = self._parts
        known = iter(sizes)  # It has none for the dense shape of a sparse tensor.
        filled = tuple(
            (tuple(next(known, n) if n is None else n for n in shape), rest) for shape, rest in kinds
        )
        return describe(self.name, options, outline, filled)


@functools.lru_cache(_KEPT)
def _remembered(types: Any, *parts: Any) -> Description:
    """The options' types are in the key, because 1.0 equals 1 and is spelled differently."""
    return Description(*parts)


def describe(
    name: str, options: Options = (), outline: Outline = None, kinds: tuple[Kind, ...] = ()
) -> Description:
    """Return the description of a call, with a kind for each leaf of the outline."""
    types: Any = tuple([type(value) for _, value in options])
    try:
        return _remembered(types, name, options, outline, kinds)
    except TypeError:  # An argument that cannot be hashed is still to be compared.
        return Description(name, options, outline, kinds)


def outline_of(ops: TensorOps, tree: Any, is_leaf: nest.IsLeaf = None) -> Outline:
    """Return the outline of a nest that `nest.flatten` has accepted."""
    if tree is None:
        return None
    if (opened := None if is_leaf and is_leaf(tree) else nest.open_node(ops, tree)) is None:
        return LEAF
    children = zip(nest.keys_of(tree, opened[0]), opened[0], strict=False)
    return tuple([(key, outline_of(ops, child, is_leaf)) for key, child in children])


@functools.lru_cache(_KEPT)
def row(length: int) -> Outline:
    """Return the outline of a list of values."""
    return tuple((position, LEAF) for position in range(length))


def named(names: Iterable[Any]) -> Outline:
    """Return the outline of values with these names."""
    return tuple((name, LEAF) for name in names)


def bytes_in(kinds: Sequence[Kind]) -> int:
    """Return the size of some values, of which those of unknown size count for nothing."""
    total = 0
    for shape, rest in kinds:
        size = ITEM_SIZES.get(rest.partition(" ")[0], 0)
        for length in shape:
            size *= length if isinstance(length, int) else 0
        total += size
    return total


def text_of(value: Any) -> str:
    """Return an argument as text that is the same in every process where it means the same."""
    if isinstance(value, str):
        return value
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, tuple | list):
        return f"({', '.join(map(text_of, value))})"
    if isinstance(value, Mesh):
        ordinary = value.device_ids == tuple(range(value.size))
        return f"{dict(value.axes)}{'' if ordinary else f' on devices {list(value.device_ids)}'}"
    if isinstance(value, ShardingSpec):
        splits = ["+".join(value.axes_of(dim)) or None for dim in range(len(value.dims))]
        while splits and splits[-1] is None:
            splits.pop()
        return text_of(splits)
    return _ADDRESS.sub("", repr(value))


def _places(outline: Outline, path: str, kinds: Iterator[Kind]) -> Iterator[list[str]]:
    if outline is None:
        yield [path, "None", ""]
    elif outline == LEAF:
        shape, rest = next(kinds)
        yield [path, rest, f"[{', '.join(map(text_of, shape))}]"]
    else:
        for key, child in outline:
            shown = repr(str(key)) if isinstance(key, str) else text_of(key)
            yield from _places(child, f"{path}[{shown}]", kinds)
