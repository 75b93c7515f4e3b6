"""Deciding what each tensor and value of a target is loaded from. Nothing in the target changes here."""

import contextlib
import functools
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from distcore.backend.checkpoints import Cell, Opaque
from distcore.checkpoint.state import conversion, names, sources, structure
from distcore.checkpoint.state.conversion import Misfit, Side
from distcore.checkpoint.state.flattening import Flattened, Flattening, check_option
from distcore.checkpoint.state.placeholders import Maker, Placeholders
from distcore.checkpoint.state.report import LoadReport
from distcore.checkpoint.state.saved import Entry, Part, Saved
from distcore.checkpoint.state.sources import Source
from distcore.checkpoint.state.walk import Item, Walk
from distcore.checkpoint.store import DTYPES, CheckpointGroup, values
from distcore.checkpoint.store.problems import DamagedError, brief
from distcore.errors import ArgumentError

Transform = Callable[[np.ndarray], Any]


@attrs.frozen
class LoadOptions:
    """The arguments of a load that concern single tensors."""

    transform: Mapping[str, Transform] | None
    cast: bool
    from_rank: int | None
    flattened: Flattened | None
    transpose_kernel: conversion.TransposeKernel | None

    def __attrs_post_init__(self) -> None:
        functions = {} if self.transform is None else self.transform
        if not isinstance(functions, Mapping) or not all(map(callable, functions.values())):
            raise ArgumentError(f"transform is {functions!r:.100}. Give a dict from globs to functions.")
        if self.from_rank is not None and (type(self.from_rank) is not int or self.from_rank < 0):
            raise ArgumentError(f"from_rank is {self.from_rank!r:.40}. Give a rank of the job that saved.")
        check_option(self.flattened)
        conversion.check_transpose_kernel(self.transpose_kernel)


class Kept(Exception):
    """The checkpoint has no random state for this rank, which keeps its own."""


class Targets:
    """The reads and the assignments that make up a load."""

    def __init__(
        self, group: CheckpointGroup, walk: Walk, saved: Saved, report: LoadReport, options: LoadOptions
    ) -> None:
        self.walk, self.saved, self.report = walk, saved, report
        self.reads: list[tuple[Item, Source]] = []
        self.assignments: list[tuple[Item, Callable[[], Any]]] = []
        self.in_objects: set[Item] = set()
        """The tensors that are overwritten as part of an object's state."""
        self.drawn_apart: set[str] = set()
        """The generators whose state on this rank is not that on rank 0."""
        self._group = group
        self._options = options
        given = (options.transform or {}).items()
        self._transforms = [(names.matcher(glob, "A key of transform"), each) for glob, each in given]
        self._per_rank = set(saved.reader.per_rank)
        self._written: set[Any] = set()
        self._made: dict[tuple[str, str], Item] = {}
        """The new tensors for placeholders, by what they are tied to and their kind."""
        # A cycle would keep the target's old tensors alive until the next garbage collection.
        self._placeholders = Placeholders(saved, functools.partial(Targets._leaf, weakref.proxy(self)))
        self._flattening = Flattening((), None)
        self._layouts = conversion.DimLabels(saved, options.transpose_kernel)
        self._is_foreign = not saved.is_native and saved.summary.framework is not None

    @contextlib.contextmanager
    def reporting(self, item: Item) -> Iterator[None]:
        """Return a scope in which a misfit is noted, and planning goes on."""
        try:
            yield
        except Misfit as problem:
            self.report.misfit(item.name, problem)
        except Kept:
            pass

    def absent(self, item: Item) -> None:
        """Note that the checkpoint has nothing for an item."""
        is_optional = isinstance(item.node, Opaque) and item.node.optional
        if not is_optional and (self.saved.is_native or not item.node.local):
            self.report.missing(item.name)

    def source(self, entry: Entry, item: Item) -> Source:
        """Return a saved tensor, or number, as this rank is to have it."""
        self.saved.used.add(entry)
        found = self._content(entry, item)
        if isinstance(found, sources.Stored | sources.InMemory):
            return found
        found = self._decode(entry, found, lambda *_: None)
        if (
            not isinstance(found, bool | int | float | np.generic)
            or np.asarray(found).dtype.name not in DTYPES
        ):
            raise Misfit(f"is a tensor, and was saved as {brief(found)}")
        is_float = isinstance(found, float) and isinstance(item.node, Cell) and "float" in self._dtype(item)
        return sources.InMemory(np.asarray(found, DTYPES[self._dtype(item)] if is_float else None))

    def fitted(
        self,
        item: Item,
        parts: Sequence[Part],
        read: Callable[[Entry], Source],
        like: Item,
        cast: bool = False,
    ) -> Source:
        """Return what a cell is filled from. It is laid out as `like`, which is itself or its parameter."""
        place = self.walk.place(item)
        if (transform := self._transform(item)) is None:
            source = conversion.arranged(parts, read, like, place.shape, self._layouts)
            if doubt := self._flattening.doubts.get(item.name):
                raise Misfit(doubt)
            source = self._flattening.applied(source, like.name)
        else:
            arrays = [sources.whole(read(part.entry)) for part in parts]
            array = np.asarray(transform(np.concatenate(arrays) if arrays[1:] else arrays[0]))
            if array.shape != place.shape or array.dtype.name not in DTYPES:
                raise Misfit(
                    f"has shape {place.shape}, and transform gave {array.dtype} of shape {array.shape}"
                )
            source = sources.InMemory(array, place.boxes)
        conversion.check_dtype(source, place.dtype, cast or self._options.cast)
        return source

    def compare_layouts(self, matches: Mapping[Item, Sequence[Part]]) -> None:
        """Look at all tensors together, before any is added, for what no single one shows."""
        pairs = []
        for item, parts in matches.items():
            if len(parts) == 1 and (info := self.saved.reader.tensors.get(parts[0].entry.key)):
                meaning, cell = parts[0].entry.meaning, item.node
                have = Side(parts[0].name, info.shape, meaning.dims, meaning.flipped, meaning.transposed)
                want = Side(item.name, self.walk.place(item).shape, cell.dims, cell.flipped, cell.transposed)
                pairs.append(self._layouts.labelled(have, want)[:2])
        self._flattening = Flattening(pairs, self._options.flattened)

    def add_tensor(self, matches: Mapping[Item, Sequence[Part]]) -> None:
        """Plan to fill a tensor, given what each of its names has matched."""
        found = {}
        for item, parts in matches.items():
            self.saved.used.update(part.entry for part in parts)
            roots = tuple((part.entry.root, part.third) for part in parts)
            if parts and roots not in found:
                with self.reporting(item):
                    if self._resize(item, parts):
                        continue
                    read = functools.partial(self.source, item=item)
                    found[roots] = item, self.fitted(item, parts, read, item)
            elif not parts and not (item.in_model and any(matches.values())):
                self.absent(item)
        if not found:
            return
        (item, source), *others = found.values()
        self.reads.append((item, source))
        for other, second in others:
            if not all(sources.are_equal(source, second, box) for box in self.walk.place(item).boxes):
                self.report.misfit(other.name, f"is tied to {item.name!r}, but was saved with other values")

    def add_value(self, item: Item, entry: Entry | None = None) -> None:
        """Plan to replace a plain value or the state of an object, by default with its namesake."""
        with self.reporting(item):
            if item.is_bare and (make := self._for_placeholder(item)):
                return self.assignments.append((item, make))
            if (entry := entry or self.saved.by_name.get(item.name)) is None:
                return None if item.is_bare and item.owner in (None, {}) else self.absent(item)
            self.saved.used.add(entry)
            if self._is_foreign and (entry.meaning.local or item.node.local):
                return None
            if entry.meaning.kind != item.node.kind:
                kinds = [kind or "no generator" for kind in (item.node.kind, entry.meaning.kind)]
                raise Misfit(f"is {kinds[0]}, and was saved as {kinds[1]:.100}")
            self.assignments.append((item, self._maker(entry, item)))

    def _transform(self, item: Item) -> Transform | None:
        return next((function for fits, function in self._transforms if fits(item.name)), None)

    def _resize(self, item: Item, parts: Sequence[Part]) -> bool:
        """Plan to hand over a tensor of another shape, if there is one and the cell takes it."""
        if item.node.any_shape is None or self._is_foreign or parts[1:] or self._transform(item):
            return False
        place, source = self.walk.place(item), self.source(parts[0].entry, item)
        if source.shape == place.shape or place.tiling is not None:
            return False
        conversion.check_dtype(source, place.dtype, self._options.cast)
        new = self._fresh(item.name, source, structure.TENSOR, place.dtype)
        self.assignments.append((Item(item.name, item.node.any_shape), functools.partial(_result, new)))
        return True

    def _for_placeholder(self, item: Item) -> Maker | None:
        """None, or a container of plain values, may have come to hold tensors by the time of the save."""
        if not _is_placeholder(item):
            return None
        path, node = self._placeholders.recorded(item) or ((), None)
        if isinstance(node, int) and (make := self._placeholders.rebuilt(item, path, node)):
            return make
        entry = self.saved.by_name.get(item.name)
        if entry is None and item.owner in (None, {}):
            return self._placeholders.guessed(item, ChainMap(self.walk.items, self.walk.containers))
        if entry is None or entry.meaning.kind or item.owner:
            return None
        if entry.meaning.local and self._is_foreign:
            return None
        return self._leaf(entry, item, node if node in structure.LEAVES else structure.TENSOR)

    def _leaf(self, entry: Entry, item: Item, kind: str) -> Maker:
        self.saved.used.add(entry)
        found = self._content(entry, item)
        if not isinstance(found, sources.Stored | sources.InMemory):
            return self._maker(entry, item)
        if (entry.root, kind) not in self._made:
            self._made[entry.root, kind] = self._fresh(entry.name, found, kind)
        return functools.partial(_result, self._made[entry.root, kind])

    def _maker(self, entry: Entry, item: Item) -> Maker:
        found = self._content(entry, item)
        if isinstance(found, sources.Stored | sources.InMemory):
            if not item.is_bare or found.shape:
                raise Misfit(f"is no tensor, and was saved as one of shape {found.shape}")
            return sources.whole(found).item
        present: dict[str, Any] = {}
        inner: dict[str, Item] = {}

        def plan(tag: str, path: Any) -> None:
            stored = self.saved.by_key.get(values.join(entry.key, path or "tensor"))
            if tag not in ("@tensor", "@array") or not isinstance(path, str) or stored is None:
                raise ValueError(f"it refers to {brief(path)}, which the checkpoint lacks")
            if not inner:
                values.encode(item.node.get(), present.setdefault)
            inner[path] = self._inner(
                values.join(item.name, path), stored, present.get(path), tag == "@tensor"
            )

        value = self._decode(entry, found, plan)
        return lambda: values.decode(found, lambda _, path: _result(inner[path])) if inner else value

    def _inner(self, name: str, entry: Entry, present: Any, is_tensor: bool) -> Item:
        """A tensor in an object's state keeps its layout if the object has one like it, and else is new."""
        cell = None if present is None else self.walk.cell(present)
        item = Item(name, cell)
        source = self.source(entry, item)
        if cell is not None and (cell.identity is None or cell.identity not in self._written):
            place = self.walk.place(item)
            if place.tiling is not None or (place.shape, place.dtype) == (source.shape, source.dtype):
                self._written.add(cell.identity)
                self.in_objects.add(item)
                self.reads.append((item, self.fitted(item, [Part(entry, name)], lambda _: source, item)))
                return item
        return self._fresh(name, source, structure.TENSOR if is_tensor else structure.ARRAY)

    def _fresh(self, name: str, source: Source, kind: str, dtype: str | None = None) -> Item:
        outline = np.broadcast_to(np.zeros((), DTYPES[dtype or source.dtype]), source.shape)
        makers: dict[str, Any] = {structure.ARRAY: np.asarray, structure.SCALAR: lambda array: array[()]}
        item = Item(name, Cell(lambda: outline, makers.get(kind, self.walk.framework.ops.from_numpy)))
        self.reads.append((item, source))
        return item

    def _content(self, entry: Entry, item: Item) -> Any:
        """Return a source, or else an encoded value."""
        reader = self.saved.reader
        is_global = isinstance(item.node, Cell) and self.walk.place(item).tiling is not None
        if entry.key not in self._per_rank:
            if entry.meaning.single and item.name in self.drawn_apart:
                raise Kept
            return (
                sources.Stored(reader, entry.key) if entry.key in reader.tensors else reader.values[entry.key]
            )
        rank = self._group.rank
        if entry.meaning.random:
            rank = 0 if is_global else rank
            if rank >= reader.world_size:
                raise Kept
        elif self._options.from_rank is not None:
            rank = self._options.from_rank
        elif is_global or reader.world_size != self._group.world_size:
            now = "it is now one global tensor" if is_global else f"there are now {self._group.world_size}"
            raise Misfit(
                f"differed between the {reader.world_size} ranks that saved it, and {now}; "
                "from_rank=0 gives every rank the first one's"
            )
        found = reader.read_rank(entry.key, rank)
        return sources.InMemory(found) if isinstance(found, np.ndarray) else found

    def _decode(self, entry: Entry, data: Any, other: Callable[[str, Any], Any]) -> Any:
        try:
            return values.decode(data, other)
        except ArgumentError:
            raise
        except ValueError as error:
            raise DamagedError(
                f"{brief(entry.key)} in {self.saved.reader.path} is damaged: {error}."
            ) from None

    def _dtype(self, item: Item) -> str:
        return self.walk.place(item).dtype


def _result(item: Item) -> Any:
    return item.result


def _is_placeholder(item: Item) -> bool:
    return item.is_bare and (item.owner is None or isinstance(item.owner, dict | list | tuple))
