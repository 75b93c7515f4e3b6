"""A DataLoader whose rows are loaded by several ranks, against the same loader on its own."""

import itertools
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import beta
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset, get_worker_info

import distcore as dc
from distcore.checkpoint import load, save
from distcore.testing.checks.checkpoints import shared_folder
from distcore_torch.input.feeding import sum_of_bits


class Example(NamedTuple):
    tokens: torch.Tensor
    name: object


class Name:
    """Something that cannot be handed to another rank."""

    def __init__(self, text):
        self.text = text

    def __str__(self):
        return self.text


class Texts:
    def __init__(self, name=str):
        self.name, self.loaded = name, []

    def __len__(self):
        return 23

    def __getitem__(self, index):
        self.loaded.append(index)
        return Example(torch.arange(1.0, 2 + index * 7 % 11), self.name(f"text {index}"))


def pad_and_mix(examples):
    tokens = pad_sequence([example.tokens for example in examples], batch_first=True)
    return {"tokens": tokens + tokens.roll(1, 0) / 4, "names": [str(example.name) for example in examples]}


class Noise:
    offset = 0

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()), random.random(), np.random.rand()]).double() + self.offset


def shift(worker):
    get_worker_info().dataset.offset = 1


def own(case, tensor):
    return case.rt.backend.ops.own_rows(tensor)


def plans(case):
    return [None, dc.Plan({"data": -1, "model": 2})][: 2 - case.rt.world_size % 2]


def check_a_collate_fn_sees_the_whole_batch(case):
    rt = case.rt
    for plan in plans(case):
        rt.distribute(nn.Linear(1, 1), plan)
        for name, workers in ((str, 0), (str, 1), (Name, 0)):
            dataset = Texts(name)
            torch.manual_seed(0)
            wanted = list(DataLoader(Texts(), 12, shuffle=True, collate_fn=pad_and_mix))
            torch.manual_seed(rt.rank)
            loader = DataLoader(dataset, 12, shuffle=True, collate_fn=pad_and_mix, num_workers=workers)
            for (batch, mask), whole in zip(rt.shard_batches(loader, remainder="pad"), wanted, strict=True):
                expected, real = rt.shard_batch(whole, remainder="pad")
                case.equal((batch["tokens"], mask), (expected["tokens"], real))
                case.expect(list(batch["names"])[: len(whole["names"])] == whole["names"])
            if (name, workers) == (str, 0):
                case.expect(len(dataset.loaded) <= 24 // rt.infeed.num_infeed_hosts, str(dataset.loaded))


def check_a_loader_gives_text_and_fields_of_another_length(case):
    rt, rows = case.rt, 2 * case.rt.world_size
    rt.distribute(nn.Linear(1, 1))
    dataset = [{"x": row, "name": f"row {row}", "words": ["a", str(row)]} for row in range(rows)]
    (batch,) = rt.shard_batches(DataLoader(dataset, rows))
    names = [each["name"] for each in dataset]
    case.expect(list(batch["name"]) == names and batch["name"].own == names[2 * rt.rank :][:2])
    case.expect(list(batch["words"][1]) == [str(row) for row in range(rows)])

    def patches(counts):
        return {"counts": torch.tensor(counts), "pixels": torch.arange(sum(counts))}

    (batch,) = rt.shard_batches(DataLoader(range(2, rows + 2), rows, collate_fn=patches))
    case.equal(batch["pixels"], np.arange(sum(range(2, rows + 2))))
    (batch,) = rt.shard_batches(DataLoader([torch.ones(3, 2, 2)] * rows, rows, collate_fn=lambda b: {"a": b}))
    case.expect([tuple(image.shape) for image in batch["a"].own] == [(3, 2, 2)] * 2)
    with case.raises(dc.ArgumentError, r"rows of shape \(1,\) on rank 0"):
        list(rt.shard_batches(DataLoader([torch.ones(1 + row // 2) for row in range(rows)], rows)))


def check_draws_for_rows_differ_and_resume(case):
    rt = case.rt

    def feed(seed, workers):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        options = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": shift} if workers else {}
        return rt.shard_batches(DataLoader(Noise(), 12, shuffle=True, **options))

    for plan, workers in zip(plans(case) * 2, (False, True), strict=False):
        rt.distribute(nn.Linear(1, 1), plan)
        first = feed(0, workers)
        drawn = [*first, next(batches := iter(first))]
        with shared_folder(case) as path:
            save(rt, path, {"input": first, "random": dc.checkpoint.GlobalGenerators()})
            rest = [*batches, *first]
            state = load(rt, path, {"input": feed(1, workers), "random": dc.checkpoint.GlobalGenerators()})
        case.equal([*state["input"], *state["input"]], rest, "resumed")
        values = rt.all_gather(torch.cat([own(case, batch) for batch in drawn + rest]))
        case.expect(len(values.unique()) == 3 * 72 and (values.floor() == workers).all(), str(values))
        case.expect(len(rt.all_gather(torch.rand(())).unique()) == 1)


NOISE = np.random.default_rng(0)


class Augmented:
    def __init__(self):
        self.python, self.legacy = random.Random(0), np.random.RandomState(0)
        self.torch, self.unused = torch.Generator().manual_seed(0), np.random.default_rng(0)

    def __getitem__(self, index):
        drawn = torch.rand((), generator=self.torch).item()
        return np.array([NOISE.random(), self.python.random(), self.legacy.rand(), drawn])


def check_a_datasets_own_generators_draw_other_numbers_for_each_row(case):
    rt, dataset = case.rt, Augmented()
    rt.distribute(nn.Linear(1, 1))
    loader = DataLoader(Subset(dataset, range(24)), 12)
    drawn = np.concatenate([rt.gather(batch) for _ in range(2) for batch in rt.shard_batches(loader)])
    case.expect([len(np.unique(column)) for column in drawn.T] == [48] * 4, str(drawn))
    case.expect(len(rt.all_gather(torch.tensor(NOISE.random())).unique()) == 1, "the loop's draw")
    case.equal(dataset.unused.random(), np.random.default_rng(0).random())


def check_shares_of_a_shuffling_loader_do_not_overlap(case):
    rt, size = case.rt, case.rt.world_size
    rt.distribute(nn.Linear(1, 1))
    torch.manual_seed(rt.rank)

    class Share:
        def __init__(self, context):
            self.index = context.infeed_host_index

        def __iter__(self):
            return itertools.islice(DataLoader(range(8 * size), 2, shuffle=True), self.index, None, size)

    feed = rt.shard_batches(Share)
    passes = [[row for batch in feed for row in batch.tolist()] for _ in range(2)]
    case.expect(all(sorted(each) == list(range(8 * size)) for each in passes), str(passes))
    case.expect(passes[0] != passes[1], "both passes have one order")


def check_the_loops_draws_agree_while_a_thread_reads_ahead(case):
    rt, batches = case.rt, queue.Queue(1)

    def read_ahead():
        for _ in range(3):
            batches.put(torch.ones(rt.world_size))

    random.seed(0), np.random.seed(rt.rank)
    (reader := threading.Thread(target=read_ahead, daemon=True)).start()
    rt.shard_batch(batches.get())
    case.equal(random.random(), random.Random(0).random())
    drawn = rt.all_gather(torch.tensor([[np.random.beta(1, 1), beta(1, 1)]]))
    case.expect((drawn == drawn[0]).all() and drawn[0, 0] != drawn[0, 1], str(drawn))
    with shared_folder(case) as path:
        save(rt, path, dc.checkpoint.GlobalGenerators())
        rt.shard_batch(torch.ones(rt.world_size))
        expected = beta(1, 1)
        load(rt, path, dc.checkpoint.GlobalGenerators())
    rt.shard_batch(torch.ones(rt.world_size))
    case.equal(beta(1, 1), expected, "resumed")
    last = [batches.get(), batches.get()]
    reader.join()
    rt.shard_batch(last[-1])
    case.equal(np.random.beta(1, 1), np.random.RandomState(0).beta(1, 1))


def check_a_share_that_is_read_ahead_cannot_use_the_default_generator(case):
    def read(generator):
        return case.rt.shard_batches(lambda _: DataLoader(range(4), 2, shuffle=True, generator=generator))

    with ThreadPoolExecutor(1, "reader") as pool:
        case.expect(len(pool.submit(list, read(torch.Generator())).result()) == 2)
        with case.raises(dc.UnsupportedError, "PyTorch's random_"):
            pool.submit(list, read(None)).result()


def check_a_thread_that_a_source_starts_cannot_use_the_default_generator(case):
    def read(generator, starts_early, is_nested):
        has_trained, noise = threading.Event(), queue.Queue()

        def draw():
            noise.put(torch.rand(2, generator=generator))

        def read_ahead():
            has_trained.wait(60)
            (threading.Thread(target=draw).start if is_nested else draw)()

        def make(context):
            if starts_early:
                thread.start()
            return source()

        def source():
            if not starts_early:
                thread.start()
            yield torch.zeros(2)
            yield drawn

        thread = threading.Thread(target=read_ahead)
        next(batches := iter(case.rt.shard_batches(make)))
        has_trained.set()
        drawn = noise.get(timeout=60)
        return next(batches)

    for way in itertools.product((False, True), repeat=2):
        rows = case.rt.gather(read(torch.Generator().manual_seed(case.rt.seed(0)), *way))
        case.expect(len(np.unique(rows)) == 2 * case.rt.world_size, str(rows))
        with case.raises(dc.UnsupportedError, "PyTorch's rand.*rt.seed"):
            read(None, *way)


def check_the_sum_of_bits_notices_any_element(case):
    for dtype in (torch.bool, torch.bfloat16, torch.int64, torch.complex64):
        tensor = torch.zeros(12, dtype=dtype)[1:]
        sums = {sum_of_bits(tensor), sum_of_bits(tensor.clone())}
        for place in (3, 10):
            tensor[place] = 1
            sums.add(sum_of_bits(tensor))
        case.expect(len(sums) == 3, str(dtype))
