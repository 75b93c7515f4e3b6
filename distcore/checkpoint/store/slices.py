"""How a tensor is cut into slices, and who holds them.

Slices form a grid, so they can neither overlap nor leave gaps. Each dimension's cuts are kept as runs of
equal lengths, which makes a tensor over thousands of devices as cheap to describe as one over two.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from distcore.sharding import ShardingSpec
from distcore.sharding.extents import shard_size

Box = tuple[slice, ...]
"""A part of a tensor: one range per dimension."""
Runs = tuple[tuple[int, int], ...]
"""The lengths into which one dimension is cut, as (length, how many) pairs. Lengths are positive."""
Grid = tuple[Runs, ...]


def even_runs(size: int, parts: int) -> Runs:
    """Cut a dimension by the split rule, leaving out empty parts."""
    if not size:
        return ()
    length = shard_size(size, parts)
    return ((length, size // length), (size % length, 1)) if size % length else ((length, size // length),)


def runs_of(lengths: Iterable[int]) -> Runs:
    """Return lengths as runs."""
    return tuple((length, len(list(equal))) for length, equal in itertools.groupby(lengths))


def lengths_of(runs: Runs) -> list[int]:
    """Undo `runs_of`."""
    return [length for length, times in runs for _ in range(times)]


def counts_of(grid: Grid) -> tuple[int, ...]:
    """Return the number of slices along each dimension."""
    return tuple(sum(times for _, times in runs) for runs in grid)


def box_at(grid: Grid, cell: int) -> Box:
    """Return the slice at a row-major position in a grid."""
    box = []
    for runs, along in zip(reversed(grid), reversed(counts_of(grid)), strict=True):
        cell, index = divmod(cell, along)
        start = 0
        for length, times in runs:
            if index < times:
                box.append(slice(start + index * length, start + (index + 1) * length))
                break
            index, start = index - times, start + length * times
    return tuple(reversed(box))


def cells_within(grid: Grid, box: Box) -> Iterator[tuple[int, Box]]:
    """Yield the position and extent of each slice that shares elements with a box, which is not empty."""
    choices, stride = [], 1
    for runs, wanted in zip(reversed(grid), reversed(box), strict=True):
        found, index, start = [], 0, 0
        for length, times in runs:
            first, stop = max((wanted.start - start) // length, 0), -((start - wanted.stop) // length)
            for n in range(first, min(stop, times)):
                found.append(((index + n) * stride, slice(start + n * length, start + (n + 1) * length)))
            index, start = index + times, start + length * times
        choices.append(found)
        stride *= index
    for choice in itertools.product(*reversed(choices)):
        yield sum([offset for offset, _ in choice]), tuple([extent for _, extent in choice])


def shape_of(box: Box) -> tuple[int, ...]:
    """Return the size of a box in each dimension."""
    return tuple([extent.stop - extent.start for extent in box])


def relative(box: Box, outer: Box) -> Box:
    """Return a box as an index into an array that holds only `outer`."""
    return tuple([slice(b.start - o.start, b.stop - o.start) for b, o in zip(box, outer, strict=True)])


def view(array: np.ndarray, box: Sequence[slice | int]) -> np.ndarray:
    """Return a part of an array as a view, even if it has no dimensions."""
    index: tuple[Any, ...] = (*box, ...)
    return array[index]


def chunk_indices(shape: Sequence[int], limit: int) -> Iterator[Box]:
    """Cut an array into boxes of at most `limit` elements that follow each other in row-major order."""
    if math.prod(shape) <= limit:
        yield ()
        return
    dim = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= limit)
    rows = limit // math.prod(shape[dim + 1 :])
    for index in itertools.product(*map(range, shape[:dim])):
        for row in range(0, shape[dim], rows):
            yield (*(slice(i, i + 1) for i in index), slice(row, min(row + rows, shape[dim])))


def full_box(shape: Sequence[int], box: Sequence[slice] = ()) -> Box:
    """Return a box with both ends of every range. Dimensions that it leaves out are taken whole."""
    cuts = (*box, *[slice(None)] * (len(shape) - len(box)))
    return tuple([slice(*cut.indices(size)[:2]) for cut, size in zip(cuts, shape, strict=True)])


def overlap(first: Box, second: Box) -> Box:
    """Return what two boxes that meet have in common."""
    pairs = zip(first, second, strict=True)
    return tuple([slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs])


@attrs.frozen(eq=False)
class Slices:
    """The distinct slices of a tensor that are not empty, and the ranks that hold each."""

    grid: Grid
    holders: np.ndarray
    """Ranks: a row for each slice in row-major order, a column for each copy. A rank may repeat."""

    @classmethod
    def replicated(cls, shape: Sequence[int], world_size: int) -> "Slices":
        """Describe a tensor that every rank holds whole."""
        grid = tuple([((size, 1),) if size else () for size in shape])
        return cls(grid, _everyone(world_size) if all(shape) else _everyone(world_size)[:0])

    @classmethod
    def of(cls, spec: ShardingSpec, shape: Sequence[int], devices_per_process: int = 1) -> "Slices":
        """Describe a tensor laid out by a spec, in a job where each process has that many devices."""
        spec.shard_shape(shape)  # Refuses a spec with too many dimensions.
        grid = tuple(even_runs(size, spec.parts(dim)) for dim, size in enumerate(shape))
        return cls(grid, _holders(spec, counts_of(grid), devices_per_process))


@functools.lru_cache(maxsize=8)
def _everyone(world_size: int) -> np.ndarray:
    return np.arange(world_size)[np.newaxis]


@functools.lru_cache(maxsize=256)
def _holders(spec: ShardingSpec, counts: tuple[int, ...], devices_per_process: int) -> np.ndarray:
    mesh, dims = spec.mesh, range(len(counts))
    splitting = [axis for dim in dims for axis in spec.axes_of(dim)]
    order = [*splitting, *(axis for axis in mesh.axis_names if axis not in splitting)]
    devices = mesh.array.transpose([mesh.axis_names.index(axis) for axis in order])
    devices = devices.reshape(*(spec.parts(dim) for dim in dims), -1)
    return devices[tuple(map(slice, counts))].reshape(-1, devices.shape[-1]) // devices_per_process
