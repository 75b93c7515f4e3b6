"""Planning a reshard as a list of moves, each a local slice or a collective. It needs no device."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs

from distcore.sharding.extents import extent, shard_size
from distcore.sharding.spec import ShardingSpec

Splits: TypeAlias = list[tuple[str, ...]]


@attrs.frozen
class Keep:
    """Each device keeps its part of a dimension and drops the rest. Nothing is sent."""

    axes: tuple[str, ...]
    dim: int


@attrs.frozen
class AllGather:
    """An all-gather along `axes`, after which they no longer split the dimension."""

    axes: tuple[str, ...]
    dim: int


@attrs.frozen
class AllToAll:
    """An all-to-all along `axes`, after which they split `target_dim` instead of `source_dim`."""

    axes: tuple[str, ...]
    source_dim: int
    target_dim: int


@attrs.frozen
class Transfer:
    """A block that one device sends to another. Offsets count within their shards."""

    source: int
    target: int
    source_offset: tuple[int, ...]
    target_offset: tuple[int, ...]
    size: tuple[int, ...]


@attrs.frozen
class Exchange:
    """Devices send each other just the blocks they lack. In a round each sends and receives at most one."""

    rounds: tuple[tuple[Transfer, ...], ...]


Move: TypeAlias = Keep | AllGather | AllToAll | Exchange


def plan_moves(
    shape: Sequence[int], source: ShardingSpec, target: ShardingSpec
) -> list[tuple[Move, ShardingSpec]]:
    """Return the moves from one spec to another over the same devices, each with the spec it leads to.

    Between moves no device holds more than the larger of its source and target shards.
    """
    mesh = source.mesh
    steps: list[tuple[Move, ShardingSpec]] = []
    if (
        list(mesh.axes.items()) == list(target.mesh.axes.items())
        and mesh.device_ids == target.mesh.device_ids
    ):
        now, wanted = _splits(source, len(shape)), _splits(target, len(shape))
        while move := _next_collective(shape, source, now, wanted):
            steps.append((move, ShardingSpec(mesh, now)))
        if now == wanted:
            return steps
    reached = steps[-1][1] if steps else source
    return [*steps, (Exchange(_rounds(_transfers(shape, reached, target))), target)]


def _splits(spec: ShardingSpec, ndim: int) -> Splits:
    return [tuple(axis for axis in spec.axes_of(dim) if spec.mesh.axes[axis] > 1) for dim in range(ndim)]


def _next_collective(shape: Sequence[int], spec: ShardingSpec, now: Splits, wanted: Splits) -> Move | None:
    """Choose a collective that brings `now` closer to `wanted`, and apply it to `now`."""

    def nests(dim: int, coarse: tuple[str, ...], fine: tuple[str, ...]) -> bool:
        """Whether each shard under `coarse` is a union of shards under `fine`. Padding may prevent it."""
        few, many = spec.mesh.axis_size(coarse), spec.mesh.axis_size(fine)
        return few == 1 or shard_size(shape[dim], few) * few == shard_size(shape[dim], many) * many

    dims = range(len(shape))
    used = {axis for axes in now for axis in axes}
    lacking = {dim: wanted[dim][len(now[dim]) :] for dim in dims if wanted[dim][: len(now[dim])] == now[dim]}
    for dim, missing in lacking.items():
        free = tuple(itertools.takewhile(lambda axis: axis not in used, missing))
        if free and nests(dim, now[dim], now[dim] + free):
            now[dim] += free
            return Keep(free, dim)
    for (dim, missing), other in itertools.product(lacking.items(), dims):
        for count in range(min(len(missing), len(now[other])), 0, -1):
            axes, rest = missing[:count], now[other][:-count]
            if (
                now[other] == rest + axes
                and nests(other, rest, now[other])
                and nests(dim, now[dim], now[dim] + axes)
            ):
                now[other], now[dim] = rest, now[dim] + axes
                return AllToAll(axes, other, dim)
    # An all-gather comes last, because it enlarges the shards that later moves would have to send.
    if all(now[dim][: len(wanted[dim])] == wanted[dim] and nests(dim, wanted[dim], now[dim]) for dim in dims):
        for dim in dims:
            if extra := now[dim][len(wanted[dim]) :]:
                now[dim] = wanted[dim]
                return AllGather(extra, dim)
    return None


def _transfers(shape: Sequence[int], source: ShardingSpec, target: ShardingSpec) -> Iterator[Transfer]:
    """Yield the blocks that each device needs: from itself if it has them, else from the idlest replica."""
    dims = range(len(shape))
    holders: dict[tuple[int, ...], list[int]] = collections.defaultdict(list)
    for device in source.mesh.device_ids:
        holders[tuple(source.mesh.index(device, source.axes_of(dim)) for dim in dims)].append(device)
    full = source.shard_shape(shape)
    sent: collections.Counter[int] = collections.Counter()
    for device in target.mesh.device_ids:
        needs = target.slices(shape, device)
        if any(need.start == need.stop for need in needs):
            continue
        spans = [
            range(need.start // step, (need.stop - 1) // step + 1)
            for need, step in zip(needs, full, strict=True)
        ]
        for block in itertools.product(*spans):
            sender = device if device in holders[block] else min(holders[block], key=sent.__getitem__)
            sent[sender] += sender != device
            held = [extent(shape[dim], source.parts(dim), block[dim]) for dim in dims]
            starts = [max(held[dim][0], needs[dim].start) for dim in dims]
            yield Transfer(
                sender,
                device,
                tuple(starts[dim] - held[dim][0] for dim in dims),
                tuple(starts[dim] - needs[dim].start for dim in dims),
                tuple(min(held[dim][1], needs[dim].stop) - starts[dim] for dim in dims),
            )


def _rounds(transfers: Iterator[Transfer]) -> tuple[tuple[Transfer, ...], ...]:
    """Put each transfer in the first round where both devices are free. Round 0 has the local copies."""
    rounds: dict[int, list[Transfer]] = collections.defaultdict(list)
    sending: dict[int, set[int]] = collections.defaultdict(set)
    receiving: dict[int, set[int]] = collections.defaultdict(set)
    # Largest first, so that blocks of like size share a round: each is padded to its round's largest.
    for transfer in sorted(transfers, key=lambda transfer: transfer.size, reverse=True):
        sends, receives = sending[transfer.source], receiving[transfer.target]
        free = (number for number in itertools.count(1) if number not in sends and number not in receives)
        number = 0 if transfer.source == transfer.target else next(free)
        sends.add(number)
        receives.add(number)
        rounds[number].append(transfer)
    return tuple(tuple(rounds[number]) for number in sorted(rounds))
