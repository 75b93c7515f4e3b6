"""Deciding who writes what. Every rank works out the same plan by itself."""

import functools
import heapq
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distcore.checkpoint.store import names
from distcore.checkpoint.store.header import DTYPES
from distcore.checkpoint.store.slices import Grid, Runs, Slices, counts_of, even_runs, lengths_of, runs_of
from distcore.errors import ArgumentError, offer
from distcore.sharding import ShardingSpec

_MIN_SHARED_BYTES = 1 << 20
"""A slice that several ranks hold is not shared out among them in smaller pieces."""
_PIECES_PER_WRITER = 16
"""Larger slices are cut until a writer's share is this many pieces, which bounds the imbalance."""
_MAX_BANDS = 8
_MIN_BAND_BYTES = 256 << 10
_MIN_BAND_ROW_BYTES = 1 << 10


class FilePlacement(NamedTuple):
    """How one tensor is stored."""

    grid: Grid
    """That of its slices in memory, or a finer one."""
    writers: int
    """An index into `Assignment.writers`."""


class Assignment(NamedTuple):
    """How all tensors are stored."""

    placements: list[FilePlacement]
    writers: list[np.ndarray]
    """Distinct lists of the rank that writes each slice of a grid. Many tensors share each list."""


def assign(tensors: Sequence[tuple[Slices, int]], world_size: int) -> Assignment:
    """Give each slice to one rank that holds it, so that all write about as much. Takes item sizes too.

    Tensors that leave the least choice are placed first; among those with the same holders, the largest go
    first, each to the copy whose holders have the least to write so far.
    """
    sizes = [item * math.prod([runs[0][0] if runs else 0 for runs in s.grid]) for s, item in tensors]
    total = sum(size * len(slices.holders) for size, (slices, _) in zip(sizes, tensors, strict=True))
    grain = max(_MIN_SHARED_BYTES, total // (world_size * _PIECES_PER_WRITER))
    loads = np.zeros(world_size, np.int64)
    placements: dict[int, FilePlacement] = {}
    tables: dict[bytes, int] = {}
    for holders, members in sorted(_by_holders(tensors, world_size), key=lambda group: group[0].shape[1]):
        heap = [(load, copy) for copy, load in enumerate(loads[holders].max(axis=0, initial=0).tolist())]
        heapq.heapify(heap)
        added = [0] * len(heap)
        known: dict[tuple[Any, ...], FilePlacement] = {}
        for index in sorted(members, key=lambda index: -sizes[index]):
            slices, item = tensors[index]
            shares = max(1, min(len(heap), sizes[index] // grain))
            factors, shared_dim = _factors(slices.grid, item, sizes[index], shares)
            copies = []
            for _ in range(factors[shared_dim] if shares > 1 else 1):
                load, copy = heap[0]
                piece = sizes[index] // (factors[shared_dim] if shares > 1 else 1)
                heapq.heapreplace(heap, (load + piece, copy))
                added[copy] += piece
                copies.append(copy)
            choice = (slices.grid, factors, shared_dim, *copies)
            if choice not in known:
                grid, writers = _refine(slices.grid, holders[:, copies], factors, shared_dim)
                known[choice] = FilePlacement(grid, tables.setdefault(writers.tobytes(), len(tables)))
            placements[index] = known[choice]
        np.add.at(loads, holders, np.broadcast_to(added, holders.shape))
    lists = [np.frombuffer(table, np.int64) for table in tables]
    return Assignment([placements[index] for index in range(len(tensors))], lists)


def _by_holders(tensors: Sequence[tuple[Slices, int]], world_size: int) -> list[tuple[np.ndarray, list[int]]]:
    """Group tensors by who holds them, and drop copies that are on the same ranks as an earlier copy."""
    by_identity: dict[int, list[int]] = {}
    groups: dict[tuple[int, bytes], tuple[np.ndarray, list[int]]] = {}
    for index, (slices, _) in enumerate(tensors):
        holders = slices.holders
        if id(holders) not in by_identity:
            content = (len(holders), holders.astype(np.int64).tobytes())
            if content not in groups:
                groups[content] = (_distinct_copies(holders, world_size), [])
            by_identity[id(holders)] = groups[content][1]
        by_identity[id(holders)].append(index)
    return list(groups.values())


def _distinct_copies(holders: np.ndarray, world_size: int) -> np.ndarray:
    if holders.size and not 0 <= holders.min() <= holders.max() < world_size:
        raise ArgumentError(
            f"A tensor is held by ranks {holders.min()} to {holders.max()}, in a job of {world_size}."
        )
    distinct = {column.tobytes(): column for column in holders.T.astype(np.int64)}
    return np.stack(list(distinct.values()), axis=1)


def _factors(grid: Grid, item: int, size: int, shares: int) -> tuple[tuple[int, ...], int]:
    """Return into how many pieces a slice is cut along each dimension, and which is shared among copies.

    Large slices are also stored as bands of columns. Otherwise a rank that wants a few columns would have to
    read every row whole, or in thousands of small requests.
    """
    factors, shared_dim = [1] * len(grid), 0
    if size < 2 * _MIN_BAND_BYTES:
        return tuple(factors), shared_dim
    lengths = [runs[0][0] for runs in grid]
    if lengths[0] < shares * _PIECES_PER_WRITER:
        shared_dim = lengths.index(max(lengths))
    factors[shared_dim] = min(shares, lengths[shared_dim])
    if factors[-1] == 1 and math.prod(lengths[:-1]) > 1:
        bands = min(_MAX_BANDS, size // shares // _MIN_BAND_BYTES, lengths[-1] * item // _MIN_BAND_ROW_BYTES)
        factors[-1] = 1 << max(bands, 1).bit_length() - 1
    return tuple(factors), shared_dim


def _refine(
    grid: Grid, holders: np.ndarray, factors: tuple[int, ...], shared_dim: int
) -> tuple[Grid, np.ndarray]:
    """Cut each slice further. Its n-th piece along `shared_dim` goes to the n-th of its holders."""
    if max(factors, default=1) == 1:
        return grid, holders[:, 0]
    cuts = [_cut(runs, factor) for runs, factor in zip(grid, factors, strict=True)]
    parents = np.ix_(*(parents for _, parents, _ in cuts))
    copy = np.ix_(*(places for _, _, places in cuts))[shared_dim] % holders.shape[1]
    writers = holders.reshape(*counts_of(grid), -1)[(*parents, copy)]
    return tuple(runs for runs, _, _ in cuts), writers.ravel()


@functools.lru_cache(maxsize=256)
def _cut(runs: Runs, factor: int) -> tuple[Runs, np.ndarray, np.ndarray]:
    """Return finer runs, and for each new piece the slice that it comes from and its place in that."""
    pieces = [
        (piece, parent, place)
        for parent, length in enumerate(lengths_of(runs))
        for place, piece in enumerate(lengths_of(even_runs(length, factor)))
    ]
    lengths, parents, places = zip(*pieces, strict=True)
    return runs_of(lengths), np.array(parents), np.array(places)


def sharded_prefixes(
    prefix: str,
    tensors: Mapping[str, tuple[Sequence[int], str, ShardingSpec]],
    *,
    devices_per_process: int = 1,
) -> list[str]:
    """Return the file prefix of each process that would write part of these tensors. It needs no job.

    Args:
        prefix: A save to ``DIR`` uses ``DIR/ckpt``.
        tensors: The shape, dtype and spec of each. The job is taken to be just large enough for their meshes.
    """
    if type(devices_per_process) is not int or devices_per_process < 1:
        raise ArgumentError(f"devices_per_process is {devices_per_process!r:.40}. Give a positive number.")
    described = []
    for key in sorted(tensors):
        shape, dtype, spec = tensors[key]
        described.append((Slices.of(spec, shape, devices_per_process), item_size(key, dtype)))
    meshes = {id(spec.mesh): spec.mesh for _, _, spec in tensors.values()}.values()
    world_size = max((max(mesh.device_ids) for mesh in meshes), default=0) // devices_per_process + 1
    writers = {rank for ranks in assign(described, world_size).writers for rank in ranks.tolist()}
    return [names.writer_prefix(prefix, rank, world_size) for rank in sorted(writers)]


def item_size(key: str, dtype: str) -> int:
    """Return the size of an element, if a checkpoint can hold the dtype."""
    if dtype not in DTYPES:
        raise ArgumentError(f"A checkpoint cannot hold {key!r}, of dtype {dtype}. {offer(dtype, DTYPES)}")
    return DTYPES[dtype].itemsize
