"""The part of a `DataLoader` of global batches that runs in its workers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from distcore.backend import pack_examples
from distcore.backend.draws import Generator, seeded
from distcore_torch.input.generators import (
    default_generators,
    drawing_at,
    drawing_for_share,
    generators_of,
    named_generators,
)
from distcore_torch.tensors import TorchOps

CPU = torch.device("cpu")


class Order(NamedTuple):
    """What to load for one batch."""

    indices: list[Any]
    seeds: Mapping[str, int]
    epoch: int
    """The number of the pass."""
    number: int
    """Of the batch in its pass."""
    share: int | None
    """Whose rows these are, or None for the whole batch."""
    collate: bool
    """If not, the examples are wanted as a parcel."""
    state: Mapping[str, Any] | None = None
    """What `Loading` gave beside an earlier batch, for the worker to go on from."""


class Loading:
    """A dataset whose items are batches. Its draws depend on the order, and not on who carries it out."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[Any], Any],
        start: Callable[[int], Any] | None,
        device: torch.device,
    ) -> None:
        self._dataset = dataset
        self._collate = collate
        self._start = start
        self._device = device
        self._in_worker = False
        self._kept: dict[str, Generator] | None = None
        """The generators that a worker's state is about. Some datasets make theirs with the first example."""

    def start_worker(self, number: int) -> None:
        """Show the program's code in a worker its own dataset."""
        self._device, self._in_worker = CPU, True
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._start is not None:
            self._start(number)

    def __getitem__(self, order: Order | None) -> Any:
        """Return what was ordered, and a worker's random state after that. None only passes its turn."""
        if order is None:
            return None
        if order.state is not None:
            self._resume(order, order.state)
        return self.load(order), self._state(order) if self._in_worker else None

    def load(self, order: Order) -> Any:
        """Return a batch or a parcel."""
        dataset = self._dataset
        with self._drawing(order, order.share), self._drawing_own(order):
            if getattr(dataset, "__getitems__", None):
                examples = dataset.__getitems__(order.indices) if order.indices else []
            else:
                examples = [dataset[index] for index in order.indices]
        if order.collate:
            return self.collate(examples, order)
        packed = pack_examples(TorchOps(CPU), examples)
        return packed if isinstance(packed, str) else torch.from_numpy(packed)

    def collate(self, examples: Any, order: Order) -> Any:
        """Make a batch, with the same draws on all ranks."""
        own = self._collate_generators if self._in_worker and order.seeds else []
        with self._drawing(order, "collate"), drawing_at(own, order.epoch, order.number, "collate"):
            return self._collate(examples)

    def _state(self, order: Order) -> dict[str, Any]:
        if self._kept is None:
            own = named_generators(self._dataset, self._collate)
            self._kept = own if order.seeds else own | default_generators(CPU)
        info: Any = get_worker_info()
        return {"id": info.id, "seed": info.seed, **{name: each.get() for name, each in self._kept.items()}}

    def _resume(self, order: Order, state: Mapping[str, Any]) -> None:
        object.__setattr__(get_worker_info(), "seed", state["seed"])
        if self._kept is None and not state.keys() <= self._state(order).keys():
            self.load(order)
            self._kept = None
            self._state(order)
        for name, generator in (self._kept or {}).items():
            if name in state:
                generator.put(state[name])

    @functools.cached_property
    def _own_generators(self) -> list[Generator]:
        return generators_of(self._dataset)

    @functools.cached_property
    def _collate_generators(self) -> list[Generator]:
        return generators_of(self._collate)

    def _drawing_own(self, order: Order) -> Any:
        """Every worker has a copy of the generators, so there the order decides the draws."""
        if order.seeds and self._in_worker:
            return drawing_at(self._own_generators, order.epoch, order.number, order.share)
        is_share = order.seeds and order.share is not None
        return drawing_for_share(self._own_generators if is_share else [], order.share or 0)

    def _drawing(self, order: Order, place: Any) -> Any:
        return seeded(default_generators(self._device), order.seeds, order.number, place)


def as_it_is(batch: Any) -> Any:
    """The loader's own `collate_fn`, since `Loading` has collated."""
    return batch
