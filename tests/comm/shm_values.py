"""Seeded random collectives on random subgroups, on both lanes at once, compared with NumPy."""

import collections
import functools
import json
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
from shm_job import ARGUMENTS, EVERYONE, RANK, WORLD_SIZE, connect

FLOATS = ["float16", ml_dtypes.bfloat16, "float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
REDUCTIONS = [
    *((np.dtype(dtype), op) for dtype in FLOATS for op in ("sum", "mean", "min", "max")),
    *((np.dtype(dtype), op) for dtype in INTEGERS for op in ("sum", "min", "max")),
    *((np.dtype(bool), op) for op in ("min", "max")),
]
SLOT = 256 << 10


def draw(random, dtype, shape):
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return ((random.random(shape) - 0.5) * 100).astype(dtype)


def reduced(rows, op):
    half = rows.dtype.kind not in "iub" and rows.itemsize == 2
    combine = {"min": np.minimum, "max": np.maximum}.get(op, np.add)
    total = functools.reduce(combine, rows.astype(np.float32) if half else rows)
    return (total / len(rows) if op == "mean" else total).astype(rows.dtype)


def expect(actual, expected):
    np.testing.assert_array_equal(actual.reshape(-1).view(np.uint8), expected.reshape(-1).view(np.uint8))


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def streams(random, row):
    """Cut a row into separately allocated inputs, some empty or 0-d, and make outputs, some in place."""
    cuts = np.sort(random.integers(0, row.size + 1, random.choice([0, 0, 3, 200])))
    parts = [part.reshape(()) if part.size == 1 else part for part in np.split(row, cuts)]
    inputs = [part.copy() if random.random() < 0.5 else read_only(part) for part in parts]
    return inputs, [part if part.flags.writeable else np.empty_like(part) for part in inputs]


def all_reduce(channel, random, me, rows, op):
    inputs, outputs = streams(random, rows[me])
    channel.all_reduce(inputs, outputs, rows.dtype.name, op)
    expect(np.concatenate(outputs, axis=None), reduced(rows, op))


def broadcast(channel, random, me, rows, op):
    root = int(random.integers(len(rows)))
    inputs, outputs = streams(random, rows[me])
    channel.broadcast(inputs, outputs, root)
    expect(np.concatenate(outputs, axis=None), rows[root])


def all_gather(channel, random, me, rows, op):
    output = np.empty_like(rows)
    channel.all_gather(read_only(rows[me]), output)
    expect(output, rows)


def pieces(rows):
    n, size = len(rows), rows.shape[1] // len(rows)
    return rows[:, : n * size].reshape(n, n, size)


def reduce_scatter(channel, random, me, rows, op):
    rows = pieces(rows)
    output = np.empty_like(rows[me, me])
    channel.reduce_scatter(read_only(rows[me]), output, rows.dtype.name, op)
    expect(output, reduced(rows[:, me], op))


def all_to_all(channel, random, me, rows, op):
    rows = pieces(rows)
    source = rows[me].copy()
    output = source if random.random() < 0.5 else np.empty_like(source)
    channel.all_to_all(source, output)
    expect(output, rows[:, me].copy())


def permute(channel, random, me, rows, op):
    sources = np.where(random.random(len(rows)) < 0.3, -1, random.permutation(len(rows)))
    output = rows[me].copy()
    channel.permute(read_only(rows[me]), output, tuple(sources.tolist()))
    expect(output, rows[me if sources[me] < 0 else sources[me]])


def run_lane(memory, lane):
    checked = collections.Counter()
    for step in range(int(ARGUMENTS[0])):
        random = np.random.default_rng([WORLD_SIZE, lane, step])
        size = WORLD_SIZE if random.random() < 0.5 else random.integers(1, WORLD_SIZE + 1)
        members = random.permutation(WORLD_SIZE)[:size].tolist()
        if RANK not in members:
            continue
        channel = memory.channel(members, lane)
        dtype, op = REDUCTIONS[step % len(REDUCTIONS)]
        check = random.choice(
            [all_reduce, all_reduce, broadcast, all_gather, reduce_scatter, all_to_all, permute]
        )
        edge = random.choice(
            [0, 200, random.integers(SLOT), (64 << 10) // size, SLOT, 2 * SLOT, 9 * SLOT],
            p=[0.2, 0.2, 0.15, 0.15, 0.15, 0.1, 0.05],
        )
        count = max(0, edge // dtype.itemsize + random.integers(-1, 2))
        check(channel, random, members.index(RANK), draw(random, dtype, (size, count)), op)
        checked[check.__name__] += 1
        if random.random() < 0.1:
            channel.barrier()
    return checked


def main():
    memory = connect()
    with ThreadPoolExecutor(1) as pool:
        background = pool.submit(run_lane, memory, 1)
        checked = run_lane(memory, 0) + background.result()

    # With no checking in between, a fast rank runs as far ahead of the others as the slots allow.
    channel = memory.channel(EVERYONE, 0)
    values = np.arange(2000).reshape(-1, 1) + RANK
    for value in values:
        channel.all_reduce([value], [value], "int64", "sum")
    expect(values, np.arange(2000) * WORLD_SIZE + sum(EVERYONE))
    channel.all_reduce([], [], "float32", "sum")
    if WORLD_SIZE == 2:  # From this size results are written past the caches.
        rows = np.arange(WORLD_SIZE * ((16 << 20) // 4 + 5), dtype=np.int32).reshape(WORLD_SIZE, -1)
        output = np.empty_like(rows[RANK])
        channel.all_reduce([rows[RANK]], [output], "int32", "sum")
        expect(output, reduced(rows, "sum"))
        for check in (broadcast, all_gather, all_to_all):
            check(channel, np.random.default_rng(0), RANK, rows, "sum")
    memory.close()
    print(json.dumps({"hosts": memory.host_of, "reason": memory.reason, "checked": sorted(checked)}))


main()
