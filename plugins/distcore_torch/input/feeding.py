"""A `DataLoader` of global batches, of which each rank loads only its own rows.

PyTorch's own `collate_fn` treats each row alone, so a rank collates its rows. Any other may pad to the
longest row, mix rows or pack them. Then ranks hand each other the examples that they loaded, and all
collate the whole batch.
"""

import collections
import logging
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, default_collate

from distcore import ArgumentError
from distcore.backend import Feed, Training, exchange_examples
from distcore.backend.draws import derive_seed
from distcore_torch.input.loading import CPU, Loading, Order, as_it_is
from distcore_torch.tensors import TorchOps

_SETTINGS = ("num_workers", "timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers")


def picks_rows(source: Any) -> bool:
    """Whether this is a loader that builds its batches from indices, in PyTorch's own way."""
    if not isinstance(source, DataLoader) or type(source).__iter__ is not DataLoader.__iter__:
        return False
    return not isinstance(source.dataset, IterableDataset) and source.batch_sampler is not None


def sum_of_bits(tensor: torch.Tensor) -> int:
    """Return a sum over all of a tensor's memory, which is exact in any order and runs on its device."""
    raw = tensor.detach().to_dense().resolve_conj().contiguous().view(-1).view(torch.uint8)
    if raw.storage_offset() % 4:
        raw = raw.clone()
    words = len(raw) // 4 * 4
    return int(raw[:words].view(torch.int32).sum(dtype=torch.int32) + raw[words:].sum())


class _Orders:
    """This rank's part of each batch that rank 0's sampler picks."""

    def __init__(self, source: DataLoader[Any], feed: Feed, training: Training) -> None:
        self._source = source
        self._feed = feed
        self._training = training
        self.seeds: dict[str, int] = {}
        self.is_stacked = source.collate_fn is default_collate
        self.loads_all = False
        """Whether the examples have turned out to be of a kind that cannot be handed over."""
        self.pending: collections.deque[tuple[Order, list[Any], int]] = collections.deque()
        """The orders being loaded, each with its global batch's indices and the examples up to its end."""

    def __iter__(self) -> Iterator[Order | None]:
        """Workers take turns. After a load each gets the turns that it had, and its random state."""
        position, count = self._feed.position, self._source.num_workers
        states, turn = dict(position.workers), position.batches % (count or 1)
        yield from [None] * turn
        for number, order in enumerate(self._orders(), turn):
            yield order._replace(state=states.pop(str(number % count), None)) if count else order

    def _orders(self) -> Iterator[Order]:
        self.pending.clear()
        training = self._training
        world, leaders = training.network.world(), training.first_ranks()
        shares = sorted(set(leaders))
        share = shares.index(leaders[world.index])
        source = self._source
        batches = self._feed.indices(self._picked, source.batch_size, self._load)
        epoch = self._feed.position.number
        for number, (indices, taken) in enumerate(batches, self._feed.position.batches):
            if source.drop_last and len(indices) < (source.batch_size or 0):
                return
            try:
                positions = self._feed.positions(len(indices))
            except ArgumentError:
                # Workers load ahead. The error is raised when the loop gets to this batch.
                positions = [0]
            if not positions:
                continue
            if self.is_stacked:
                own = [indices[position] for position in positions]
                order = Order(own, self.seeds, epoch, number, share, True)
            elif self.loads_all or len(shares) == 1:
                order = Order(indices, self.seeds, epoch, number, None, True)
            else:
                start, stop = (len(indices) * each // len(shares) for each in (share, share + 1))
                order = Order(indices[start:stop], self.seeds, epoch, number, share, False)
            self.pending.append((order, indices, taken))
            yield order

    def _picked(self) -> Iterator[list[Any]]:
        """Yield the batches of rank 0's sampler. All ranks run theirs, so that generators stay alike."""
        source, world = self._source, self._training.network.world()
        picker: Any = source.batch_sampler
        if source.drop_last and type(picker) is BatchSampler:  # After a load, batches may be cut elsewhere.
            picker = BatchSampler(picker.sampler, picker.batch_size, drop_last=False)
        batches = iter(picker)
        while True:
            own = _as_json(next(batches, None))
            if (indices := (world.poll("shard_batches", own) or [own])[0]) is None:
                return
            yield indices

    def _load(self, indices: list[Any]) -> Any:
        loading = Loading(self._source.dataset, self._source.collate_fn, None, CPU)
        return loading.load(Order(indices, self.seeds, 0, 0, None, True))


class OwnRows:
    """Iterates as `Runtime.shard_batches` promises."""

    def __init__(self, source: DataLoader[Any], feed: Feed, training: Training, device: torch.device) -> None:
        sampler = getattr(source.batch_sampler, "sampler", None)
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise ArgumentError(
                "shard_batches: the DataLoader's DistributedSampler would split the data a second time. "
                "Use shuffle=True and the global batch size."
            )
        self._source = source
        self._feed = feed
        self._training = training
        self._device = device
        self._loader: Any = None

    def __len__(self) -> int:
        source, size = self._source, self._source.batch_size
        last = size and not source.drop_last and len(source.sampler) % size
        skipped = self._feed.remainder == "drop" and last and not self._feed.positions(last)
        return len(source) - bool(skipped)

    def __iter__(self) -> Iterator[Any]:
        feed = self._feed
        self._begin_pass()
        orders: _Orders = self._loader.sampler
        for loaded, state in filter(None, self._loader):
            order, indices, feed.taken = orders.pending.popleft()
            if state is not None:
                feed.position.workers = feed.position.workers | {str(state["id"]): state}
            if orders.is_stacked:
                yield feed.finish(loaded, len(indices))
            else:
                whole = loaded if order.collate else self._collate(loaded, order, indices)
                yield from feed.split(whole, len(indices))

    def _begin_pass(self) -> None:
        source, training, position = self._source, self._training, self._feed.position
        is_alone = training.network.world_size == 1
        seeds = {} if is_alone else position.seeds(training)
        if seeds and source.num_workers:  # There one seed decides the draws of all generators.
            seeds = dict.fromkeys(seeds, seeds.get("loader", seeds["torch"]))
        # A loader draws its workers' seed before its sampler draws; with persistent ones, in its first pass.
        is_late = source.persistent_workers and position.number > 0
        generator = source.generator
        shares = list(training.first_ranks())
        if not (is_late or position.batches) or position.workers.get("shares") != shares:
            position.workers = {"shares": shares} if source.num_workers else {}
        # Workers that lack their random state must not repeat the draws from before a checkpoint.
        repeated = 0 if len(position.workers) > 1 else position.batches
        if not is_alone or is_late or repeated:
            # That seed would give workers those, or the draws of another rank.
            if not is_late:
                torch.empty((), dtype=torch.int64).random_(generator=generator)
            place = shares[training.network.rank], position.number, repeated
            seed = derive_seed(seeds.get("torch", torch.initial_seed()), *place)
            generator = torch.Generator().manual_seed(seed)
        if self._loader is None or not source.persistent_workers or (position.was_loaded and not is_late):
            loading = Loading(source.dataset, source.collate_fn, source.worker_init_fn, self._device)
            orders = _Orders(source, self._feed, training)
            orders.loads_all = self._loader is not None and self._loader.sampler.loads_all
            self._loader = DataLoader(
                loading,
                batch_size=None,
                sampler=orders,
                collate_fn=as_it_is,
                worker_init_fn=loading.start_worker,
                pin_memory=source.pin_memory and (orders.is_stacked or is_alone),
                generator=generator,
                **{name: getattr(source, name) for name in _SETTINGS},
            )
        self._loader.sampler.seeds = seeds

    def _collate(self, loaded: torch.Tensor | str, order: Order, indices: list[Any]) -> Any:
        """Return the whole batch, given this rank's parcel of examples or why there is none."""
        training, loading = self._training, self._loader.dataset
        mine = loaded if isinstance(loaded, str) else len(loaded)
        said = training.alignment.poll("shard_batches", mine) or [mine] * training.network.world_size
        if isinstance(loaded, str) or any(isinstance(each, str) for each in said):
            if not self._loader.sampler.loads_all and training.network.rank == 0:
                logging.getLogger("distcore").warning(
                    "Every rank loads whole batches, since the collate_fn needs all examples and %s. "
                    "Have the dataset give tensors, arrays, numbers or strings.",
                    next(each for each in said if isinstance(each, str)),
                )
            self._loader.sampler.loads_all = True
            return loading.load(order._replace(indices=indices, share=None, collate=True))
        return loading.collate(exchange_examples(training, TorchOps(CPU), loaded.numpy(), said), order)


def _as_json(indices: Any) -> list[Any] | None:
    if indices is None:
        return None
    plain = [int(i) if isinstance(i, numbers.Integral | torch.Tensor) else i for i in indices]
    if odd := [index for index in plain if not isinstance(index, int | str)]:
        raise ArgumentError(
            f"shard_batches: the sampler gives a {type(odd[0]).__name__}, not an integer or a string. "
            "Pass iter(loader), so that every rank loads whole batches."
        )
    return plain
