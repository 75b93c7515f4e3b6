"""What a batch may hold, that it is the same on all ranks, and the random draws around it."""

import collections
import dataclasses
import random
import threading
import types
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from distcore.cluster import InfeedContext
from distcore.errors import ArgumentError, UnsupportedError
from distcore.tensors.examples import PerExample
from distcore.testing import Case
from distcore.testing.fixtures import distributed, seed


@dataclasses.dataclass(frozen=True)
class _Record:
    x: Any
    names: Any
    task: str = "caption"


def _rows(case: Case) -> int:
    """Start data parallelism, and return the size of a batch that has two rows for each device."""
    distributed(case)
    return 2 * len(case.rt.devices)


def _own(case: Case, rows: Any) -> Any:
    share = len(rows) // case.rt.world_size
    return rows[case.rt.rank * share :][:share]


def check_a_batch_holds_text_records_and_one_tensor_per_example(case: Case) -> None:
    rt, rows = case.rt, 2 * _rows(case)
    x, names = case.random((rows - 1, 3)), [f"row {row}" for row in range(rows - 1)]
    images = [case.random((2, 5 + row, 2)) for row in range(rows - 1)]
    given: Any = collections.UserDict(
        record=_Record(x, names),
        images=images,
        labels=[{"boxes": case.random((row, 4))} for row in range(rows - 1)],
        tokens=[[7] * (row + 1) for row in range(rows - 1)],
        ids=PerExample(range(rows - 1)),
    )
    batch, mask = rt.shard_batch(given, remainder="pad")
    order = [*range(rows - 1), *[0] * (rt.world_size > 1 or mask.shape[0] == rows)]
    held = order if batch["record"].x.shape[0] == len(order) else _own(case, order)
    case.expect(type(batch) is collections.UserDict and batch["record"].task == "caption")
    case.close(rt.mean(batch["record"].x, mask), x.mean(), atol=1e-6)
    case.expect(list(batch["ids"]) == held and list(batch["record"].names) == [names[row] for row in held])
    for name in ("images", "labels"):
        case.equal(list(batch[name]), [given[name][row] for row in held], name)
    case.expect(list(batch["tokens"]) == [given["tokens"][row] for row in held])
    case.expect(batch["ids"] == _own(case, order) and batch["ids"] != [*order, 0])


def check_a_list_that_could_be_fields_or_examples_is_refused(case: Case) -> None:
    rt, rows = case.rt, _rows(case)
    images = [case.random((2 * rows, 5 + row, 2)) for row in range(3 * rows)]
    for batch in ({"pictures": images}, images):
        with case.raises(ArgumentError, "may be .* examples.*PerExample"):
            rt.shard_batch(batch)
    own = rt.shard_batch({"pictures": PerExample(images)})["pictures"]
    case.equal(getattr(own, "own", own), _own(case, images))
    first, second = rt.shard_batch({"views": images[:2], "y": np.zeros(2 * rows, np.float32)})["views"]
    case.close([rt.mean(first), rt.mean(second)], [images[0].mean(), images[1].mean()], atol=1e-6)
    with case.raises(ArgumentError, r"batch\[1\] is a set"):
        rt.shard_batch((images[0], {1}))


def check_a_batch_that_differs_between_ranks_is_refused(case: Case) -> None:
    rt, rows = case.rt, _rows(case)
    if rt.world_size == 1:
        return
    same = np.zeros((rows, 3000), np.float32)
    odd = same.copy()
    odd[0, 1] = rt.rank == rt.world_size - 1
    for value in (odd, rt.tensor(odd), [str(odd[0, 1])] * rows, odd[0, 1]):
        with case.raises(ArgumentError, rf"batch\['y'\] differs between rank 0 and rank {rt.world_size - 1}"):
            rt.shard_batch({"x": same, "y": value})
    image = types.SimpleNamespace(__array_interface__=odd.__array_interface__)
    with case.raises(ArgumentError, "differs between rank 0"):
        rt.shard_batch({"x": same, "images": [image] * rows})
    batches = iter(rt.shard_batches([same, same, odd]))
    next(batches), next(batches)
    with case.raises(ArgumentError, "differs between rank 0"):
        next(batches)
    errors: list[str] = []

    def read() -> None:
        try:
            list(rt.shard_batches([same, same + rt.rank]))
        except ArgumentError as error:
            errors.append(str(error))

    for turn in range(rt.world_size):  # One rank at a time, so this hangs if a thread waits for another.
        if turn == rt.rank:
            (thread := threading.Thread(target=read, name="reader")).start()
            thread.join()
        rt.barrier()
    case.expect(len(errors) == (rt.rank > 0) and all("differs" in error for error in errors), str(errors))


def _draws() -> np.ndarray:
    return np.array([random.random(), np.random.rand()])


def check_objects_in_a_batch_are_compared_by_their_attributes(case: Case) -> None:
    class Label:
        __slots__ = ("name", "unset")

        def __init__(self, name: str) -> None:
            self.name = name

    class Example:
        def __init__(self, name: str, size: int) -> None:
            self.label, self.pixels, self.tags = Label(name), np.zeros(size), {"a", "b", "c"}
            self.neighbours, self._cache = [self], case.rt.rank

    def shard(name: str, size: int) -> Any:
        return rt.shard_batch({"x": np.zeros(rows, np.float32), "meta": [Example(name, size)] * rows})

    rt, rows = case.rt, _rows(case)
    case.expect(shard("cat", 2)["meta"][0].label.name == "cat")
    for name, size in [("cat", 2 + rt.rank), (f"cat {rt.rank}", 2)] * (rt.world_size > 1):
        with case.raises(ArgumentError, "meta.* differs between rank 0 and rank 1"):
            shard(name, size)


def check_draws_for_a_step_agree_however_ranks_were_seeded(case: Case) -> None:
    rt, rows = case.rt, _rows(case)
    seed(0)
    expected = _draws(), np.random.permutation(rows).astype(np.float32)

    def shuffled() -> Iterator[np.ndarray]:
        yield np.random.permutation(rows).astype(np.float32)

    seed(rt.rank)
    rt.shard_batch(np.zeros(rows, np.float32))
    case.equal(_draws(), expected[0])
    np.random.rand(rt.rank)
    (batch,) = rt.shard_batches(shuffled())
    case.equal(batch, rt.shard_batch(expected[1]))


def check_draws_differ_between_shares_and_shuffles_do_not(case: Case) -> None:
    rt, rows = case.rt, _rows(case)

    def read(context: InfeedContext) -> Iterator[Any]:
        mine = np.random.permutation(2 * rows)[context.infeed_host_index :: context.num_infeed_hosts]
        for part in np.split(mine, 2):
            yield {"id": part.astype(np.float32), "names": [f"{row} {_draws()}" for row in part]}

    seed(0)
    seen, names = [], []
    for batch in rt.shard_batches(read):
        seen.append(rt.to_numpy(rt.mean(2.0 ** batch["id"] / 2**rows)) * rows * 2**rows)
        names += getattr(batch["names"], "own", batch["names"])
        case.expect(len(batch["names"]) == batch["id"].shape[0])
    case.close(sum(seen), np.float32(4.0**rows - 1), "each example once")
    noise = rt.all_gather(np.array([name.partition("[")[2].strip("]").split() for name in names], float))
    case.expect(len(np.unique(noise)) == 4 * rows, str(noise))
    after = _draws()
    seed(0)
    case.expect(rt.world_size == 1 or (after == _draws()).all(), "the source disturbed the shared generators")


def check_a_share_that_is_read_ahead_cannot_use_the_global_generators(case: Case) -> None:
    rt, rows = case.rt, len(case.rt.devices) // case.rt.world_size
    if rt.world_size == 1:
        return
    own, has_trained, has_drawn = np.random.default_rng(rt.seed(0)), threading.Event(), threading.Event()

    def read(draw: Any) -> Any:
        return rt.shard_batches(lambda _: (np.full(rows, draw(), np.float32) for _ in range(2)))

    with ThreadPoolExecutor(1, "reader") as pool:
        case.expect(len(pool.submit(list, read(own.random)).result()) == 2)
        for draw in (lambda: random.random(), lambda: np.random.rand()):
            with case.raises(UnsupportedError, "random.rand.*rt.seed"):
                pool.submit(list, read(draw)).result()

    def draw_ahead() -> None:
        has_trained.wait(60)
        np.random.rand()
        has_drawn.set()

    def with_a_thread(context: InfeedContext) -> Iterator[np.ndarray]:
        threading.Thread(target=draw_ahead).start()
        yield np.zeros(rows, np.float32)

    next(batches := iter(rt.shard_batches(with_a_thread)))
    has_trained.set()
    has_drawn.wait(60)
    with case.raises(UnsupportedError, "numpy.random.rand"):
        next(batches)


def check_local_gives_this_ranks_rows(case: Case) -> None:
    rt, rows = case.rt, _rows(case)
    values, names = case.random((rows, 3)), [f"row {row}" for row in range(rows)]
    batch = rt.shard_batch({"x": values, "names": names})
    if len(rt.local_devices) > 1 and rt.backend.ops.is_global(batch["x"]):
        with case.raises(ArgumentError, "local_shards"):
            rt.local(batch)
        return
    found = rt.local(batch)
    case.equal(found["x"], _own(case, values))
    case.expect(type(found["names"]) is list and found["names"] == _own(case, names))
