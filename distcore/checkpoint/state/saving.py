"""From a program's state to the contents of a checkpoint."""

import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from distcore.backend.checkpoints import Cell, Checkpoints, OptimizerState
from distcore.backend.drift import Replica, Summaries, find_drift, summarize_replicas
from distcore.checkpoint.state.meaning import Meaning, OptimizerRecord, StateSummary
from distcore.checkpoint.state.undo import check_whole
from distcore.checkpoint.state.walk import Item, Walk, describe
from distcore.checkpoint.store import CheckpointGroup, Contents, Slices, TensorToSave, values
from distcore.control.store import first_to_differ
from distcore.errors import ArgumentError, CheckpointError, DriftError, UnsupportedError
from distcore.tensors.dtypes import FLOATS


def contents_of(group: CheckpointGroup, framework: Checkpoints, backend: str, state: Any) -> Contents:
    """Describe a state for the store. Every rank calls this, and an error on one is raised on all."""
    collector = _Collector(group, framework)
    for name, found in group.combine(lambda: collector.open(state), _pending_anywhere).items():
        collector.walk.optimizers[name].include(set(map(tuple, found)))
    parts = group.together(collector.collect)
    if difference := group.reduce(digest(sorted(parts.items())), first_to_differ):
        group.refuse_difference(difference[0], parts)
    if group.world_size > 1:
        summaries = group.together(collector.replicas)
        if drift := group.reduce(summaries, functools.partial(find_drift, occasion="in this save")):
            raise DriftError(drift)
    prints = group.together(collector.fingerprints)
    return collector.contents(backend, _differing(group, prints))


def _pending_anywhere(ranks: dict[int, dict[str, Any]]) -> dict[str, list[Any]]:
    """Join the ranks' notes on the pending gradients of each optimizer that all of them have."""
    common = [name for name in ranks[0] if all(name in each for each in ranks.values())]
    return {name: sorted({tuple(x) for each in ranks.values() for x in each[name]}) for name in common}


def _differing(group: CheckpointGroup, table: dict[str, str]) -> list[str]:
    """Return the names for which some rank has another entry than rank 0, or none."""
    if group.world_size == 1 or not group.reduce(digest(sorted(table.items())), first_to_differ):
        return []
    first = group.ask_first(lambda: table)
    mine = [name for name in first | table if first.get(name) != table.get(name)]
    return group.reduce(mine, lambda names: sorted(set().union(*names.values())))


def _merged(tables: dict[int, dict[str, Any]]) -> dict[str, Any]:
    """Combine the ranks' tables. Where several have a name, the first one's entry counts."""
    merged: dict[str, Any] = {}
    for table in tables.values():
        for name, entry in table.items():
            merged.setdefault(name, entry)
    return merged


def digest(value: Any) -> str:
    """Return a hash of a plain value."""
    return hashlib.blake2b(ascii(value).encode(), digest_size=16).hexdigest()


class _Collector:
    """One rank's tensors and values, with their meanings."""

    walk: Walk

    def __init__(self, group: CheckpointGroup, framework: Checkpoints) -> None:
        self._group = group
        self._framework = framework
        self._tensors: dict[str, Item] = {}
        self._aliases: dict[str, str] = {}
        self._values: dict[str, Any] = {}
        self._meanings: dict[str, Meaning] = {}
        self._optimizers: dict[str, OptimizerRecord] = {}
        self._held: dict[str, tuple[Item, Meaning]] = {}
        """The slots of partitioned optimizers that this rank has."""

    def open(self, state: Any) -> dict[str, Any]:
        """Take the state apart without communicating, and return each optimizer's pending gradients."""
        self.walk = Walk(self._framework, state)
        return {name: optimizer.pending() for name, optimizer in self.walk.optimizers.items()}

    def collect(self) -> dict[str, str]:
        """Name everything, and return what all ranks must have alike."""
        walk = self.walk
        for item in walk.items.values():
            self._add(item, Meaning(model=item.in_model, position=item.position))
        for name, optimizer in walk.optimizers.items():
            self._add_optimizer(name, optimizer)
        kinds = dict.fromkeys(self._tensors, "a tensor") | dict.fromkeys(self._values, "a plain value")
        kinds |= {alias: f"tied to {name!r}" for alias, name in self._aliases.items()}
        return {name: kind for name, kind in kinds.items() if self._meanings[name].within is None}

    def fingerprints(self) -> dict[str, str]:
        """Return a hash of each value and ordinary tensor, which nothing keeps equal between ranks."""
        places = {name: self.walk.place(item) for name, item in sorted(self._tensors.items())}
        if self._group.world_size == 1:
            return {}
        found = {name: place.fingerprint() for name, place in places.items() if place.tiling is None}
        return found | {name: digest(value) for name, value in self._values.items()}

    def replicas(self) -> Summaries:
        """Summarize the latest steps' replicas, and the parts of global tensors that only one rank writes."""
        network = self._framework.sharding.network

        def copies() -> Iterator[Replica]:
            for name, item in self._tensors.items():
                place = self.walk.place(item)
                spec = place.tiling and place.tiling.spec
                has_copies = spec and place.boxes and spec.mesh.axis_size(spec.unused_axes) > 1
                if has_copies and place.dtype in FLOATS:
                    yield Replica(f"{name} {place.boxes[0]}", f"The tensor {name!r}", place.fetch())

        return {**summarize_replicas(network.ops, copies()), **network.last_steps.summaries()}

    def contents(self, backend: str, differing: list[str]) -> Contents:
        """Return everything, with a copy from each rank of what differs between them."""
        per_rank = self._group.together(lambda: self._own(differing)) if differing else {}
        if differing:
            self._learn_meanings(differing)
        each = len(self._framework.sharding.network.local_devices)

        @functools.cache
        def slices_of(shape: tuple[int, ...], spec: Any) -> Slices:
            return Slices.of(spec, shape, each) if spec else Slices.replicated(shape, self._group.world_size)

        tensors = {}
        for name, item in self._tensors.items():
            if name not in per_rank:
                place, meaning = self.walk.place(item), self._meanings[name]
                if meaning.random and place.tiling is not None:
                    meaning = attrs.evolve(meaning, single=True)
                slices = slices_of(place.shape, place.tiling and place.tiling.spec)
                tensors[name] = TensorToSave(
                    place.shape, place.dtype, slices, place.fetch, meaning.document()
                )
        if any(optimizer.partitioned for optimizer in self.walk.optimizers.values()):
            tensors |= self._partitioned()
        others = {name: meaning for name, meaning in self._meanings.items() if name not in tensors}
        return Contents(
            tensors,
            {alias: name for alias, name in self._aliases.items() if alias not in per_rank},
            {name: value for name, value in self._values.items() if name not in per_rank},
            per_rank,
            StateSummary(backend, self._optimizers, others, self.walk.structure).document(),
        )

    def _partitioned(self) -> dict[str, TensorToSave]:
        """Each of these slots is written by the first rank that has it."""

        def describe_own() -> dict[str, Any]:
            found = {}
            for name, (item, meaning) in self._held.items():
                if (place := self.walk.place(item)).tiling is not None:
                    raise UnsupportedError(
                        f"{name!r} is sharded, and its optimizer also deals the parameters out to the ranks. "
                        "Use an ordinary optimizer, whose state is sharded like the parameters."
                    )
                found[name] = [self._group.rank, place.shape, place.dtype, meaning.document()]
            return found

        def fetch(name: str, box: Any) -> np.ndarray:
            return self.walk.place(self._held[name][0]).fetch()

        tensors: dict[str, TensorToSave] = {}
        for name, (rank, shape, dtype, meaning) in self._group.combine(describe_own, _merged).items():
            alone = Slices.replicated(shape, 1)
            slices = Slices(alone.grid, alone.holders + rank)
            tensors[name] = TensorToSave(tuple(shape), dtype, slices, functools.partial(fetch, name), meaning)
        return tensors

    def _learn_meanings(self, differing: list[str]) -> None:
        """An object's state may hold tensors on some ranks only, and rank 0 writes the manifest."""
        inner = {name: self._meanings[name] for name in differing if name in self._meanings}
        own = {name: each.document() for name, each in inner.items() if each.within is not None}
        for name, document in self._group.reduce(own, _merged).items():
            self._meanings[name] = Meaning(**document)

    def _own(self, differing: list[str]) -> dict[str, Any]:
        for name in differing:
            if name in self._tensors and self.walk.place(self._tensors[name]).tiling is not None:
                raise CheckpointError(f"{name!r} is a global tensor on some ranks only. Shard it on all.")
        own = {
            name: self.walk.place(self._tensors[name]).fetch()
            if name in self._tensors
            else self._values.get(name)
            for name in differing
        }
        return own | {alias: own[name] for alias, name in self._aliases.items() if name in own}

    def _add(self, item: Item, meaning: Meaning) -> None:
        name, node = item.name, item.node
        if name in self._meanings:
            raise ArgumentError(f"Two parts of the state are both named {name!r}. Rename one.")
        check_whole(item)
        if node.random or node.local:
            single = node.random and self._group.world_size == 1
            meaning = attrs.evolve(meaning, random=node.random, local=node.local, single=single)
        if not isinstance(node, Cell):
            self._meanings[name] = meaning = attrs.evolve(meaning, kind=node.kind)
            try:
                self._values[name] = values.encode(
                    node.get(), functools.partial(self._add_inner, name, meaning)
                )
            except ArgumentError as error:
                raise ArgumentError(f"A checkpoint cannot hold {describe(name)}: {error}.") from None
            return
        if node.dims:
            meaning = attrs.evolve(meaning, dims=node.dims, flipped=node.flipped, transposed=node.transposed)
        self._meanings[name] = meaning
        tied = self.walk.tied.get(node.identity, [])
        if item in tied[1:]:
            self._aliases[name] = tied[0].name
        else:
            self._tensors[name] = item

    def _add_inner(self, owner: str, meaning: Meaning, path: str, tensor: Any) -> dict[str, str]:
        if (cell := self.walk.cell(tensor)) is None:
            raise ArgumentError(
                f"{repr(path) if path else 'its state'} is a {type(tensor).__name__}, and nothing is "
                "pickled. Use tensors and plain values"
            )
        inner = Meaning(within=owner, random=meaning.random, local=meaning.local)
        self._add(Item(values.join(owner, path or "tensor"), cell), inner)
        return {"@array" if isinstance(tensor, np.ndarray) else "@tensor": path}

    def _add_optimizer(self, name: str, optimizer: OptimizerState) -> None:
        slots = optimizer.slots()
        parameters = self.walk.parameters(optimizer, slots)
        numbers = {parameter: number for number, parameter in enumerate(parameters)}
        keys = tuple(tuple(item.name for item in items) for items in parameters.values())
        groups = {key: [span.start, span.stop] for key, span in optimizer.groups().items()}
        self._optimizers[name] = OptimizerRecord(optimizer.kind, keys, optimizer.lazy, optimizer.rule, groups)
        scale = functools.cache(lambda function: 1.0 if function is None else function(None))
        for slot in slots:
            item = self.walk.slot_item(name, slot, parameters)
            owner = next(iter(parameters.get(slot.parameter, ())), None)  # type: ignore[arg-type]
            is_alike = owner is not None and slot.moment not in (None, "steps")
            meaning = Meaning(
                dims=owner.node.dims if owner and is_alike else None,
                flipped=bool(owner and is_alike and owner.node.flipped),
                optimizer=name,
                slot=slot.name,
                parameter=None if slot.parameter is None else numbers[slot.parameter],
                moment=slot.moment,
                scale=scale(slot.scale),
            )
            if optimizer.partitioned:
                check_whole(item)
                self._held[item.name] = item, meaning
            else:
                self._add(item, meaning)
        for key, node in optimizer.others().items():
            self._add(Item(values.join(name, key), node), Meaning(optimizer=name))
