"""Loaders resume with persistent workers, and after epochs that are cut short."""

import functools
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate, get_worker_info

import distcore as dc
from distcore.testing.checks.checkpoints import shared_folder


def check_persistent_workers_resume_in_any_pass(case):
    rt = case.rt

    def start(kind):
        torch.manual_seed(0)
        loader = kind(range(8), 2, shuffle=True, num_workers=1, persistent_workers=True)
        return {"input": rt.shard_batches(loader), "random": dc.checkpoint.GlobalGenerators()}

    def examples(*passes):
        return [rt.gather(batch).tolist() for batches in passes for batch in batches]

    class Subclass(DataLoader):
        """Its own `__iter__` makes every rank read whole batches."""

        def __iter__(self):
            return super().__iter__()

    for kind in DataLoader, Subclass:
        first, expected = start(kind), {}
        with shared_folder(case) as path:
            for name in "first", "second":
                next(batches := iter(first["input"]))
                dc.checkpoint.save(rt, path / name, first)
                expected[name] = examples(batches)
            dc.checkpoint.save(rt, path / "between", first)
            expected["between"] = examples(first["input"])
            for name, wanted in expected.items():
                for state in start(kind), first:
                    resumed = dc.checkpoint.load(rt, path / name, state)["input"]
                    case.expect(examples(resumed) == wanted, f"{kind.__name__}, {name}")


def check_epochs_of_a_fixed_length_resume_with_a_new_pass(case):
    rt = case.rt

    def start(has_generator):
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1) if has_generator else None
        loader = DataLoader(range(6), 2, shuffle=True, generator=generator)
        return {"input": rt.shard_batches(loader), "random": dc.checkpoint.GlobalGenerators()}

    def epochs(state, length):
        feed = state["input"]
        return (rt.gather(batch).tolist() for _ in feed.epochs(3) for batch in feed.take(length))

    for has_generator, length in (False, 2), (True, 2), (True, 3):
        with shared_folder(case) as path:
            expected = []
            for batch in epochs(state := start(has_generator), length):
                expected.append(batch)
                dc.checkpoint.save(rt, path / str(len(expected)), state)
            for step in 1, length, length + 1:
                state = dc.checkpoint.load(rt, path / str(step), start(has_generator))
                case.expect(list(epochs(state, length)) == expected[step:], f"{length=}, {step=}")


class Noisy:
    seeded = lazy = None

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.lazy = self.lazy or random.Random(get_worker_info().seed + 100)
        own = self.seeded.random(), self.lazy.random()
        return torch.tensor([index, torch.rand(()).item(), random.random(), np.random.rand(), *own]).double()


class NoisyStream(Noisy, IterableDataset):
    def __iter__(self):
        return ((self[index], index) for index in range(20))


def seed_worker(_):
    get_worker_info().dataset.seeded = np.random.default_rng(get_worker_info().seed)


def noisy_state(rt, kind, size, workers, is_persistent):
    torch.manual_seed(0)
    options = {"num_workers": workers, "persistent_workers": is_persistent, "worker_init_fn": seed_worker}
    loader = DataLoader(kind(), size, kind is Noisy, **options)
    return {"input": rt.shard_batches(loader), "random": dc.checkpoint.GlobalGenerators()}


def two_epochs(rt, state):
    batches = (batch for _ in state["input"].epochs(2) for batch in state["input"])
    return (rt.gather(batch[0] if isinstance(batch, list) else batch).tolist() for batch in batches)


def saved_at(rt, path, state, steps):
    """Return the batches of two epochs, and save after some of them."""
    batches = []
    for batch in two_epochs(rt, state):
        batches.append(batch)
        if len(batches) in steps:
            dc.checkpoint.save(rt, path / str(len(batches)), state)
    return batches


def check_workers_go_on_with_their_draws(case):
    rt = case.rt
    for is_persistent, steps in (False, (1, 8)), (True, (5, 8)):
        start = functools.partial(noisy_state, rt, Noisy, 2, 2, is_persistent)
        with shared_folder(case) as path:
            expected = saved_at(rt, path, start(), steps)
            for step in steps:
                state = dc.checkpoint.load(rt, path / str(step), start())
                case.equal(np.array([*two_epochs(rt, state)]), np.array(expected[step:]), f"{step=}")
            # Without the workers' state, as in a checkpoint of the first release, no draw is repeated.
            state = dc.checkpoint.load(rt, path / "8", start(), rename={"input.workers": None})
            draws = np.array([*expected[:8], *two_epochs(rt, state)])[..., 1:]
            case.expect(len(np.unique(draws)) == draws.size, str(draws))
    if rt.world_size == 1:
        loader = start()["input"]._source
        torch.manual_seed(0)
        case.expect([batch.tolist() for _ in range(2) for batch in loader] == expected, "a plain loader")


def check_workers_of_a_stream_repeat_their_draws_or_raise(case):
    rt = case.rt
    for is_persistent, step in (False, 3), (True, 1), (True, 3):
        start = functools.partial(noisy_state, rt, NoisyStream, 10, 1, is_persistent)
        with shared_folder(case) as path:
            expected = saved_at(rt, path, start(), [step])[step:]
            state = dc.checkpoint.load(rt, path / str(step), start())
            if is_persistent and step > 2:
                with case.raises(dc.CheckpointError, "persistent workers"):
                    next(iter(state["input"]))
                (state := dc.checkpoint.load(rt, path / str(step), start()))["input"].continue_pass()
                case.equal(np.array([*two_epochs(rt, state)])[..., 0], np.array(expected)[..., 0])
            else:
                case.expect(list(two_epochs(rt, state)) == expected, f"{is_persistent=}")
    list((state := start())["input"])
    with shared_folder(case) as path:
        dc.checkpoint.save(rt, path, state)
        with case.raises(dc.CheckpointError, "persistent workers"):
            next(iter(dc.checkpoint.load(rt, path, start())["input"]))


class OwnNoise:
    def __init__(self):
        self.numpy, self.other = np.random.default_rng(0), np.random.default_rng(1)
        self.torch = torch.Generator().manual_seed(2)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        draws = self.numpy.random(), self.other.random(2)[1], torch.rand((), generator=self.torch).item()
        return torch.tensor([index, *draws])


class OwnStream(OwnNoise, IterableDataset):
    def __iter__(self):
        return (self[index] for index in self.numpy.permutation(6).tolist())


def check_generators_of_a_dataset_and_a_collate_fn_repeat_their_draws(case):
    rt = case.rt

    def start(kind, mixes, workers):
        torch.manual_seed(0)
        own = random.Random(0)
        collate = (lambda examples: default_collate(examples) + own.random()) if mixes else None
        loader = DataLoader(kind(), 2, kind is OwnNoise, collate_fn=collate, num_workers=workers)
        return {"input": rt.shard_batches(loader), "random": dc.checkpoint.GlobalGenerators()}

    def batches(state):
        return (rt.gather(batch).tolist() for _ in state["input"].epochs(2) for batch in state["input"])

    loaders = [(OwnNoise, False, 0), (OwnNoise, True, 0), (OwnStream, True, 0)]
    for loader in [*loaders, (OwnNoise, True, 1)]:
        with shared_folder(case) as path:
            expected = []
            for batch in batches(state := start(*loader)):
                expected.append(batch)
                dc.checkpoint.save(rt, path / str(len(expected)), state)
            if rt.world_size > 1 or not loader[2]:  # As in PyTorch, new workers of one process repeat them.
                case.expect(len(np.unique(np.array(expected)[..., 1])) == 12, f"{loader}: draws repeat")
            for step in 1, 3, 4:
                state = dc.checkpoint.load(rt, path / str(step), start(*loader))
                case.expect(list(batches(state)) == expected[step:], f"{loader}, {step=}")
            # As in a checkpoint of the first release.
            rename = {"input.draws": None, "input.order.draws": None}
            state = dc.checkpoint.load(rt, path / "1", start(*loader), rename=rename)
            case.expect(len(list(batches(state))) == 5)


def check_a_feed_has_its_loaders_attributes(case):
    loader = DataLoader(range(8), 4, sampler=DistributedSampler(range(8), num_replicas=1, rank=0))
    feed = case.rt.shard_batches(loader)
    case.expect((len(feed.dataset), feed.batch_size, feed.drop_last) == (8, 4, False))
    for epoch in range(2):
        feed.sampler.set_epoch(epoch)
        order = torch.randperm(8, generator=torch.Generator().manual_seed(epoch))
        case.expect([case.rt.gather(batch).tolist() for batch in feed] == order.view(2, 4).tolist())
    with case.raises(AttributeError, "Use the source"):
        feed.check_worker_number_rationality()
