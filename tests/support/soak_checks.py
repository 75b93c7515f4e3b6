"""Many mixed collectives, each compared with NumPy, leave memory, descriptors and threads as they were."""

import os

import numpy as np
from process_usage import Usage, release_the_ends_of_heaps, usage

from distcore.sharding import Mesh, default_mesh

CALLS = "SOAK_CALLS"
SIZES = (1, 12, 1200, 120_000)
DTYPES = ("float32", "int32")
MOST_BYTES = 8 << 20
MOST_BLOCKS = 1500
"""Of Python's allocator. One kept object in 50 calls would pass this in a full run."""
MOST_BYTES_A_CALL = 4
"""In the median tenth of 100,000 calls. A steady leak shows in each, and a cache that fills in only a few."""
SETTLING_CALLS = 600
"""Small exchanges before a sample. They use up the spare read buffers, 1 MB or so, that large messages leave
in TensorFlow's gRPC, and that would otherwise move a sample by more than any small leak."""
ALL_TO_ALL = 8
"""Its place in `_calls`. It sends on every link."""


def _calls(rt, x, rows, algorithm, turn):
    """Return each collective with its right result. `rows` has every rank's `x`."""
    size, me, total = rt.world_size, rt.rank, rows.sum(0, rows.dtype)
    part = -(-len(total) // size)
    mine = slice(me * part, (me + 1) * part)
    ring = [(rank, (rank + 1) % size) for rank in range(size)]
    group = rows[me // 2 * 2 :][:2] if size % 2 == 0 else rows
    return [
        lambda: (rt.all_reduce(x, algorithm=algorithm), total),
        lambda: (rt.all_reduce({"a": x, "b": [x]}, "max", algorithm=algorithm)["b"][0], rows.max(0)),
        lambda: (rt.all_reduce(x, algorithm="xring"), total),
        lambda: (rt.all_reduce(x, algorithm=algorithm, axis="inner"), group.sum(0, rows.dtype)),
        lambda: (rt.start_all_reduce(x, algorithm=algorithm).wait(), total),
        lambda: (rt.broadcast(x, turn % size, algorithm=algorithm), rows[turn % size]),
        lambda: (rt.all_gather(x, algorithm=algorithm), rows.ravel()),
        lambda: (rt.reduce_scatter(x, algorithm=algorithm), total[mine]),
        lambda: (rt.all_to_all(x, algorithm=algorithm), rows[:, mine].ravel()),
        lambda: (rt.permute(x, ring), rows[me - 1]),
        lambda: (rt.barrier(algorithm=algorithm) or x, rows[me]),
    ]


def check_many_mixed_collectives_leave_nothing_behind(case):
    rt, count = case.rt, int(os.environ.get(CALLS, "0"))
    size = rt.world_size
    # A framework compiles or caches something for each kind of call, so a short run has few kinds.
    sizes, dtypes = (SIZES, DTYPES) if count else (SIZES[2:3], DTYPES[:1])
    inputs = [case.per_rank([length], dtype) for length in sizes for dtype in dtypes]
    kinds = [
        (rows, algorithm, call) for rows in inputs for algorithm in ("auto", "native") for call in range(11)
    ]
    # Mostly what is quick, so that a run has room for many.
    weights = np.array(
        [(1 if algorithm == "native" else 8) / (1 + rows.size / 20_000) for rows, algorithm, _ in kinds]
    )

    def run(kind, turn):
        rows, algorithm, call = kind
        rows = rows + turn % 97  # A result left over from an earlier call would be wrong.
        result, wanted = _calls(rt, rt.tensor(rows[rt.rank]), rows, algorithm, turn)[call]()
        if not np.array_equal(rt.to_numpy(result), wanted):
            case.expect(False, f"call {turn}, of kind {call} by {algorithm} on {rows.shape} {rows.dtype}")

    def settled_usage():
        small = next(rows for rows in inputs if rows.shape[1] == SIZES[2])
        for turn in range(SETTLING_CALLS if count else 0):
            run((small, "native", ALL_TO_ALL), turn)
        return usage()

    inner = 2 if size % 2 == 0 else size
    with default_mesh(Mesh({"outer": size // inner, "inner": inner, "own": len(rt.local_devices)})):
        for kind in kinds:
            for root in range(size if kind[2] == 5 else 1):
                run(kind, root)
        order = case.rng.choice(len(kinds), count or 160, p=weights / weights.sum())
        if count:
            release_the_ends_of_heaps()
        tenth, samples = len(order) // 10, []
        # By the first, the allocators have seen every size.
        marks = range(2 * tenth, 10 * tenth, tenth) if count else [2 * tenth]
        for turn, chosen in enumerate(order):
            if turn in marks:
                samples.append(settled_usage())
            run(kinds[chosen], turn)
        samples.append(settled_usage())
    grown = Usage(*np.subtract(samples[-1], samples[0]).tolist())
    case.expect(grown.resident <= MOST_BYTES and grown.blocks <= MOST_BLOCKS, f"growth: {grown}")
    case.expect(grown.descriptors <= 0 and grown.threads <= 0, f"growth: {grown}")
    if count:
        rates = np.diff([sample.allocated for sample in samples]) / tenth
        print(f"{count} calls; growth: {grown}; bytes a call, by tenths: {rates.round(1).tolist()}")
        case.expect(np.median(rates) <= MOST_BYTES_A_CALL, f"{np.median(rates):.1f} bytes leak in a call")
