"""Finding the rows in a batch.

A list may hold fields, each with all rows, as in ``[inputs, labels]``. Or it may hold one entry per example.
The sizes usually allow only one reading. Where they allow both and both are plausible, nothing is guessed.
"""

import copy
import dataclasses
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from distcore.errors import ArgumentError
from distcore.tensors import TensorOps, nest
from distcore.tensors.examples import PerExample
from distcore.tensors.ops import Rebuild

TEXT = (str, bytes, os.PathLike)


def open_node(ops: TensorOps, node: Any) -> tuple[list[Any], list[Any], Rebuild] | None:
    """Return a container's keys, its children and a function that builds its like. Dataclasses count."""
    if isinstance(node, PerExample):
        return None
    if (opened := nest.open_node(ops, node)) is not None:
        return nest.keys_of(node, opened[0]), *opened
    if dataclasses.is_dataclass(type(node)):
        names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
    elif attrs.has(type(node)) and not ops.is_tensor(node):
        names = [field.name for field in attrs.fields(type(node))]
    else:
        return None

    def rebuild(values: list[Any]) -> Any:
        made = copy.copy(node)
        for name, value in zip(names, values, strict=True):
            object.__setattr__(made, name, value)
        return made

    return names, [getattr(node, name) for name in names], rebuild


def map_fields(ops: TensorOps, function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to each tensor, `PerExample` and other leaf of a batch."""
    if (opened := open_node(ops, tree)) is None:
        return None if tree is None else function(tree)
    return opened[2]([map_fields(ops, function, child) for child in opened[1]])


class Field:
    """One place in a batch, with what is below it."""

    def __init__(self, ops: TensorOps, value: Any, path: str = "batch", depth: int = 0) -> None:
        if depth == nest.MAX_DEPTH:
            raise ArgumentError(
                "shard_batch: the batch is nested too deeply, or contains itself. Flatten it."
            )
        self.value, self.path, self.is_root = value, path, depth == 0
        is_array = isinstance(value, np.ndarray | np.generic)
        self.is_listed = isinstance(value, PerExample) or (
            isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind in "OSTU"
        )
        """Whether it can only be one entry per example."""
        is_tensor = ops.is_tensor(value) or ops.is_ragged(value) or (is_array and not self.is_listed)
        self.shape = tuple(value.shape) if is_tensor and not isinstance(value, TEXT) else None
        is_sequence = type(value) in (list, tuple)
        self.is_flat = (
            is_sequence and len(value) > 0 and all(type(each) in (int, float, bool) for each in value)
        )
        """Whether it lists only Python numbers, which are too many to look at one by one."""
        opened = None if self.is_flat or is_tensor else open_node(ops, value)
        self.rebuild: Rebuild | None = opened[2] if opened else None
        keys, values = opened[:2] if opened else ([], [])
        self.children = [
            Field(ops, child, f"{path}[{key!r}]", depth + 1) for key, child in zip(keys, values, strict=False)
        ]
        kinds = {child.kind for child in self.children if child.value is not None}
        self.is_uniform = self.is_flat or (is_sequence and len(value) > 0 and len(kinds) <= 1)
        """Whether it is a list of like things, as one entry per example would be."""
        self.has_arrays: bool = bool(self.shape) or any(child.has_arrays for child in self.children)
        self.kind: Any = type(value).__name__
        if self.shape or isinstance(value, Mapping):
            self.kind = (len(self.shape), str(value.dtype)) if self.shape else "mapping"
        elif self.shape == () or isinstance(value, numbers.Number):
            self.kind = "number"

    def walk(self) -> Iterator["Field"]:
        """Yield this and all that is below it."""
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def number_shape(self) -> tuple[int, ...] | None:
        """The shape of the array that it would make, if it holds only numbers."""
        if self.is_flat or self.kind == "number":
            return (len(self.value),) if self.is_flat else ()
        shapes = {child.number_shape for child in self.children} if self.is_uniform else {None}
        inner = shapes.pop()
        return None if shapes or inner is None else (len(self.value), *inner)

    @property
    def may_be_examples(self) -> bool:
        """Whether a list whose entries could be fields is just as plausibly one of examples."""
        count = len(self.value)
        is_rich = any(child.children or len(child.shape or ()) >= 3 for child in self.children)
        if type(self.value) is tuple:
            return not self.is_root and count >= 3 and is_rich
        return count >= 5 - is_rich if self.is_root else count >= 2


@attrs.define
class Reading:
    """The batch, if it has so many rows."""

    rows: int
    arrays: list[Field] = attrs.Factory(list)
    """The tensors that have those rows."""
    lists: list[Field] = attrs.Factory(list)
    """The lists with one entry per example."""
    misfits: list[Field] = attrs.Factory(list)
    spread: list[Field] = attrs.Factory(list)
    """The uniform lists of arrays that count as fields."""


def _read(field: Field, rows: int, known: Mapping[Any, bool], collated: bool) -> Reading:
    if field.is_listed or field.shape:
        if (len(field.value) if field.is_listed else field.shape and field.shape[0]) != rows:
            return Reading(rows, misfits=[field])
        return Reading(rows, lists=[field]) if field.is_listed else Reading(rows, arrays=[field])
    inner = Reading(rows)
    for part in (_read(child, rows, known, collated) for child in field.children):
        for name in ("arrays", "lists", "misfits", "spread"):
            getattr(inner, name).extend(getattr(part, name))
    if not field.is_uniform:
        return inner
    if len(field.value) == rows:
        if collated:
            is_examples = not (inner.arrays or inner.lists)
        else:
            is_fields = field.has_arrays or (
                field.is_root and bool(inner.lists) and type(field.value) is tuple
            )
            is_examples = bool(inner.misfits) or not is_fields or known.get(_key(field), False)
        if is_examples:
            return Reading(rows, lists=[field])
    if field.has_arrays:
        inner.spread.append(field)
    return inner


def read_rows(root: Field, known: dict[Any, bool], examples: int | None, collated: bool) -> Reading:
    """Return the one plausible reading of a batch. It has misfits only if `examples` is its number of rows.

    Args:
        known: Which lists held examples in earlier batches. It settles a batch whose sizes coincide.
        examples: From how many a loader made the batch.
        collated: Whether it did so by stacking each field, so that no list holds a tensor per example.
    """
    sizes: dict[Any, None] = {}
    for field in root.walk():
        if field.shape:
            sizes[field.shape[0]] = None
        elif field.is_listed or (field.is_uniform and (examples or field.number_shape is None)):
            sizes[len(field.value)] = None
    if not sizes:
        raise ArgumentError(
            "shard_batch: the batch has no tensor with rows. Pass arrays, not lists of numbers."
        )
    readings = [_read(root, rows, known, collated) for rows in sizes if rows is not None]
    fitting = [each for each in readings if not each.misfits and (each.arrays or each.lists)]
    # A batch that is a short list of fields is never a list of examples.
    if not (root.is_uniform and root.may_be_examples):
        fitting = [each for each in fitting if root not in each.lists] or fitting
    if not fitting:
        for each in readings:
            if each.rows == examples and each.arrays and not any(field.is_listed for field in each.misfits):
                return each
        raise unequal(root)
    chosen = _choose(fitting, known, examples)
    for field in chosen.spread:
        if len(field.value) != chosen.rows:
            known[_key(field)] = False
        elif field.may_be_examples and not collated and _key(field) not in known:
            raise _ambiguous(field)
    for field in chosen.lists:
        if field.number_shape is not None and not (examples and type(field.value) is list):
            if _key(field) not in known:
                raise ArgumentError(
                    f"shard_batch: {field.path} lists numbers for the {chosen.rows} rows, and may as well be "
                    "a setting. Convert it with numpy.asarray, or wrap it in dc.PerExample."
                )
        elif not field.is_listed:
            known[_key(field)] = True
    return chosen


def _choose(fitting: list[Reading], known: Mapping[Any, bool], examples: int | None) -> Reading:
    if told := [each for each in fitting if each.rows == examples]:
        return told[0]
    plain = [each for each in fitting if each.arrays and not any(field.has_arrays for field in each.lists)]
    # Without arrays, the outermost list is the one of examples.
    chosen, *_ = plain or fitting
    for other in (each for each in fitting if each is not chosen):
        for field in other.lists:
            if field.has_arrays and field not in chosen.lists and known.get(_key(field)):
                return other
            if field in chosen.spread and field.may_be_examples and _key(field) not in known:
                raise _ambiguous(field)
    return chosen


def _key(field: Field) -> Any:
    return field.path, field.children[0].kind if field.children else None


def _ambiguous(field: Field) -> ArgumentError:
    return ArgumentError(
        f"shard_batch: {field.path} may be {len(field.value)} examples, or as many fields that each have all "
        "rows. Wrap a list of examples in dc.PerExample, and put fields in a dict."
    )


def unequal(root: Field) -> ArgumentError:
    """Return the error for a batch whose fields have no number of rows in common."""
    found: dict[Any, str] = {}
    for field in root.walk():
        if field.shape or field.is_listed:
            found.setdefault(field.shape[0] if field.shape else len(field.value), field.path)
    listed = ", ".join(f"{path} has {rows}" for rows, path in list(found.items())[:6])
    return ArgumentError(
        f"shard_batch: every tensor needs the same, known number of rows, but {listed}. Pass a ragged field "
        "as a list with one tensor per example, and keep what is not about rows out of the batch."
    )
