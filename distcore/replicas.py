"""Finding copies of a tensor that should be equal and are not."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from distcore.backend.checkpoints import Cell, Checkpoints
from distcore.checkpoint.api import enter
from distcore.checkpoint.state import names
from distcore.checkpoint.state.saving import digest
from distcore.checkpoint.state.walk import Item, Walk, describe
from distcore.checkpoint.store import CheckpointGroup, values
from distcore.control.store import first_to_differ
from distcore.errors import ArgumentError, DriftError
from distcore.runtime import Runtime
from distcore.sharding import ShardingSpec

_MAX_SHOWN = 10
_COPIES_AT_ONCE = 1 << 16


class _Replica(NamedTuple):
    part: str
    """Equal for the copies that should be. Tensors that are split over the same axes have the same parts."""
    device: int | None
    """Given if the process has several."""
    checksum: str


_Drift = tuple[Sequence[int], str]
"""The ranks whose copies differ from the majority's, and a sentence about them."""


def check_replicas(rt: Runtime, state: Any, *, ignore: names.Patterns = False) -> None:
    """Raise `DriftError` on every rank unless all copies of each tensor and value have the same bits.

    Every rank calls this, and only checksums travel. An ordinary tensor has a copy on each rank. Each part of
    a sharded one has a copy on every device along the mesh axes that its spec leaves unused.

    Args:
        state: A model, an optimizer, a tensor, or any nest that a checkpoint can hold. Random generators
            are left out.
        ignore: Globs for the names of what may differ.
    """
    group, framework = enter(rt, "check_replicas")
    reader = _Checksummer(framework)
    listed = group.together(lambda: reader.open(state, names.matcher(ignore, "ignore")))
    if group.reduce(digest(listed), first_to_differ):
        # Reading a sharded tensor may take all ranks, so nothing is read while some of them lack one.
        _raise("Only some ranks have", group.reduce(listed, _compare_names))
    copies = group.together(lambda: {name: reader.copies(name) for name in listed})
    if group.reduce(_combined(copies), lambda by_rank: _compare(by_rank.values())):
        _raise("The copies differ for", dict(_each_compared(group, len(rt.devices), copies)))


class _Checksummer:
    """Takes the checksums of what this rank holds of a state."""

    _walk: Walk

    def __init__(self, framework: Checkpoints) -> None:
        self._framework = framework
        self._items: dict[str, Item] = {}
        self._part = functools.cache(_part)

    def open(self, state: Any, ignored: Callable[[str], bool]) -> list[str]:
        """Return the names to check, in an order that all ranks share."""
        self._walk = walk = Walk(self._framework, state)
        items = list(walk.items.values())
        for prefix, optimizer in walk.optimizers.items():
            slots = () if optimizer.partitioned else optimizer.slots()
            parameters = walk.parameters(optimizer, slots)
            items += [walk.slot_item(prefix, slot, parameters) for slot in slots]
            items += [Item(values.join(prefix, key), node) for key, node in optimizer.others().items()]
        self._items = {item.name: item for item in items if not item.node.random and not ignored(item.name)}
        return sorted(self._items)

    def copies(self, name: str) -> list[_Replica]:
        node = self._items[name].node
        if isinstance(node, Cell):
            return self._of_tensor(node.get())
        inner: list[_Replica] = []

        def add(path: str, value: Any) -> str:
            if (cell := self._walk.cell(value)) is not None:
                inner.extend(self._of_tensor(cell.get()))
            return type(value).__name__

        return [_Replica("", None, digest(values.encode(node.get(), add))), *inner]

    def _of_tensor(self, value: Any) -> list[_Replica]:
        if isinstance(value, np.ndarray):
            return [_Replica("", None, _checksum(value))]
        framework = self._framework
        native, tiling = framework.unpack(value)
        if native is not None and framework.ops.is_traced(native):
            raise ArgumentError("Traced tensors have no values to check. Call check_replicas outside.")
        if tiling is None:
            return [_Replica("", None, _checksum(framework.host(native)))]
        devices = framework.sharding.local_ids(tiling.spec.mesh)
        several = len(framework.sharding.network.local_devices) > 1
        return [
            _Replica(
                self._part(tiling.spec, device), device if several else None, _checksum(framework.host(shard))
            )
            for device, shard in zip(
                devices, framework.shards(native, tiling) if devices else (), strict=True
            )
        ]


def _part(spec: ShardingSpec, device: int) -> str:
    mesh = spec.mesh
    place = zip(mesh.axis_names, np.argwhere(mesh.array == device)[0].tolist(), strict=True)
    return digest([mesh.array.tolist(), [(axis, index) for axis, index in place if axis in spec.used_axes]])


def _checksum(array: np.ndarray) -> str:
    checksum = xxhash.xxh3_64(f"{array.dtype} {array.shape}".encode())
    checksum.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return checksum.hexdigest()


def _merged(copies: Sequence[_Replica]) -> list[_Replica]:
    """Return one copy for each part on each device."""
    checksums = defaultdict(list)
    for part, device, checksum in copies:
        checksums[part, device].append(checksum)
    return [_Replica(*place, digest(found)) for place, found in checksums.items()]


def _combined(copies: Mapping[str, Sequence[_Replica]]) -> list[_Replica]:
    """Merge the checksums of all tensors, so that a job with no drift exchanges only a few."""
    return _merged([copy for each in copies.values() for copy in each])


def _each_compared(
    group: CheckpointGroup, devices: int, copies: Mapping[str, Sequence[_Replica]]
) -> Iterator[tuple[str, _Drift | None]]:
    listed, step = list(copies), max(_COPIES_AT_ONCE // devices, 1)
    for first in range(0, len(listed), step):
        some = listed[first : first + step]
        own = [_merged(copies[name]) for name in some]
        drifts = group.reduce(own, lambda by_rank: list(map(_compare, zip(*by_rank.values(), strict=True))))
        yield from zip(some, drifts, strict=True)


def _compare_names(by_rank: dict[int, list[str]]) -> dict[str, _Drift | None]:
    """Return, for each name, how the ranks differ in having it."""
    held = list(map(set, by_rank.values()))
    return {
        name: _compare([_Replica("", None, str(name in own))] for own in held)
        for name in sorted(set.union(*held))
    }


def _compare(by_rank: Iterable[Sequence[Sequence[Any]]]) -> _Drift | None:
    """Return how the ranks' copies differ, if they do."""
    parts: dict[str, dict[str, list[tuple[int, int | None]]]] = defaultdict(lambda: defaultdict(list))
    for rank, copies in enumerate(by_rank):
        for part, device, checksum in copies:
            parts[part][checksum].append((rank, device))
    ranks: set[int] = set()
    texts = []
    for camps in (sorted(each.values(), key=len, reverse=True) for each in parts.values() if len(each) > 1):
        odd = [holder for camp in camps[1:] for holder in camp]
        ranks.update(rank for rank, _ in odd)
        tie = ", and there is no majority" * (len(camps[0]) == len(camps[1]))
        texts.append(f"{_holders(sorted(odd))} differ{'s' * (len(odd) == 1)} from {_holders(camps[0])}{tie}")
    return (sorted(ranks), _listing(texts, "; ")) if ranks else None


def _holders(holders: Sequence[tuple[int, int | None]]) -> str:
    if all(device is None for _, device in holders):
        return f"rank{'s' * (len(holders) > 1)} {_listing([str(rank) for rank, _ in holders], ', ')}"
    return _listing([f"device {device} of rank {rank}" for rank, device in holders], ", ")


def _listing(texts: Sequence[str], separator: str) -> str:
    more = [f"and {len(texts) - _MAX_SHOWN} more"] * (len(texts) > _MAX_SHOWN)
    return separator.join([*texts[:_MAX_SHOWN], *more])


def _raise(finding: str, compared: Mapping[str, _Drift | None]) -> None:
    drifts = {name: drift for name, drift in compared.items() if drift}
    table = _listing([f"{describe(name)}: {text}" for name, (_, text) in drifts.items()], "\n  ")
    raise DriftError(
        f"The replicas have drifted apart. {finding} {len(drifts)} of {len(compared)} tensors and values:\n"
        f"  {table or 'the ranks shard them differently'}\n"
        "Look for an update that only some ranks make. Name in ignore= what is meant to differ.",
        {name: tuple(ranks) for name, (ranks, _) in drifts.items()},
    )
