"""`BatchAllReduce` over every device of the job, against NumPy."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from distcore.allreduce.spec import find_algorithm
from distcore.comm.topology import Topology
from distcore.errors import ArgumentError, MismatchError, UnsupportedError
from distcore.runtime import BatchAllReduce
from distcore.tensors.sparse import Entries
from distcore.testing import Case
from distcore.testing.algorithms import every_algorithm


def _draw(case: Case, *shapes: Sequence[int], dtype: str = "float32") -> list[np.ndarray]:
    """Return, for each tensor, every device's value, stacked."""
    return [case.random((len(case.rt.devices), *shape), dtype) for shape in shapes]


def _mine(case: Case, inputs: Sequence[np.ndarray]) -> list[list[Any]]:
    rt = case.rt
    return [
        [rt.tensor(each[device.id], device=device.index) for each in inputs] for device in rt.local_devices
    ]


def _everywhere(case: Case, tensors: Sequence[Any]) -> list[Any]:
    return [list(tensors)] * len(case.rt.local_devices)


def _sums(case: Case, inputs: Sequence[np.ndarray]) -> list[Any]:
    return _everywhere(case, [each.sum(0).astype(each.dtype) for each in inputs])


def check_every_algorithm_with_every_stage(case: Case) -> None:
    first, second = _draw(case, (5, 3), (15,)), _draw(case, (5, 3), (15,))
    given, zeros = [_mine(case, first), _mine(case, second)], _sums(case, [0 * each for each in first])
    for name, algorithm in every_algorithm(len(case.rt.devices)).items():
        for splits, compact, defer in itertools.product((0, 2), (False, True), (False, True)):
            reduce = BatchAllReduce(case.rt, algorithm, num_splits=splits, compact=compact, defer=defer)
            got = [reduce(given[0]), reduce.flush()] if defer else [reduce(given[1])]
            wanted = [zeros, _sums(case, first)] if defer else [_sums(case, second)]
            case.equal(got, wanted, f"{name}, {splits} splits, compact={compact}, defer={defer}")
    case.equal(given, [_mine(case, first), _mine(case, second)], "the inputs")


def check_results_lie_on_their_own_devices(case: Case) -> None:
    rt, ops, inputs = case.rt, case.rt.backend.ops, _draw(case, (15,))
    given = _mine(case, inputs)
    for spec in ("auto", "nccl", "copy", "pscpu", "xring"):
        results = [row[0] for row in BatchAllReduce(rt, spec)(given)]
        if len(results) > 1:
            case.expect(
                all(ops.devices.move(t, d) is t for t, d in zip(results, ops.devices.natives, strict=True)),
                spec,
            )
        spans = [ops.writable_range(tensor) for tensor in (*results, *(row[0] for row in given))]
        case.expect(None in spans or len(set(spans)) == len(spans), f"{spec} shares memory")


def check_copies_between_local_devices_are_the_schedules(case: Case) -> None:
    rt = case.rt
    if rt.world_size > 1 or len(rt.devices) == 1:
        return
    count = len(rt.devices)
    # Device d's tensor is 2**d plus a mark of the chunk, so a message says what it is a sum of.
    inputs = [(2.0 ** np.arange(count)[:, None] + 2**count * np.arange(count)).astype(np.float32)]
    algorithm: Any = find_algorithm("xring")
    state, expected = inputs[0].copy(), set()
    for step in algorithm.schedule(Topology.of(rt.devices)).steps:
        before = state.copy()
        for source, target, chunk in step.transfers():
            expected.add((float(before[source, chunk]), rt.backend.ops.devices.natives[target]))
            state[target, chunk] = before[source, chunk] + step.add * before[target, chunk]
    with _moves(case) as moves:
        case.equal(BatchAllReduce(rt, algorithm)(_mine(case, inputs)), _sums(case, inputs))
    case.expect(expected <= moves, f"{len(expected - moves)} of {len(expected)} transfers were not made")


def check_packing_keeps_order_shape_and_dtype(case: Case) -> None:
    inputs = [
        *_draw(case, (2, 3), ()),
        *_draw(case, (4,), dtype="int64"),
        *_draw(case, (0, 2), (4,), (40,)),
        *_draw(case, (4,), dtype="bfloat16"),
    ]
    given = [[*row, None] for row in _mine(case, inputs)]
    wanted = [[*row, None] for row in _sums(case, inputs)]
    for options in ({"num_splits": 3}, {"num_splits": 7, "small_max_bytes": 24}, {"small_max_bytes": 24}):
        reduce = BatchAllReduce(case.rt, **options)  # type: ignore[arg-type]
        case.collective(reduce, given, wanted, str(options))
    case.equal(reduce([[]] * len(given)), [])
    mean = BatchAllReduce(case.rt, op="mean", num_splits=1)(_mine(case, inputs[:3]))
    case.close(mean, _everywhere(case, [each.mean(0) for each in inputs[:3]]), atol=1e-6)


def check_schedules_and_deferral_in_traced_code(case: Case) -> None:
    if case.tracer is None or not case.rt.backend.traces_collectives:
        return
    steps = [_draw(case, (15,), (3,)) for _ in range(3)]
    reduce = BatchAllReduce(case.rt, "nccl:4:rechd", compact=True, defer=True, error_feedback=True)
    run = case.tracer(lambda tensors: reduce(tensors))
    got = [
        run(_mine(case, steps[0])),
        run(_mine(case, steps[1])),
        reduce(_mine(case, steps[2])),
        reduce.flush(),
    ]
    case.equal(got, [_sums(case, inputs) for inputs in ([0 * each for each in steps[0]], *steps)])


def check_inputs_change_only_in_place(case: Case) -> None:
    ops = case.rt.backend.ops
    for options in ({}, {"num_splits": 2}, {"num_splits": 2, "compact": True}):
        reduce, earlier = BatchAllReduce(case.rt, **options), []  # type: ignore[arg-type]
        for inplace in (True, False, True, False):
            inputs = _draw(case, (5, 3), (15,))
            given = _mine(case, inputs)
            results = reduce(given, inplace=inplace)
            written = inplace and ops.writable_range(given[0][0])
            case.equal(given, _sums(case, inputs) if written else _mine(case, inputs), str(options))
            earlier.append((results, _sums(case, inputs)))
        for results, wanted in earlier:
            case.equal(results, wanted, f"results outlive later calls with {options}")


def check_compaction_neither_overflows_nor_underflows(case: Case) -> None:
    count = len(case.rt.devices)
    values = [40000, 1e5, 2.0**-24, 3e38, np.inf, np.nan]
    inputs = [np.full((count, 1), value, np.float32) for value in values]
    inputs[1][1:] = 0
    wanted = [each.astype(np.float64).mean(0) for each in inputs]
    for compact, rtol in (("fp16", 2e-3), ("bf16", 2e-2)):
        means = BatchAllReduce(case.rt, "xring", op="mean", compact=compact)(_mine(case, inputs))
        case.close(means, _everywhere(case, wanted), compact, rtol=rtol, atol=0)


def check_error_feedback_makes_up_for_rounding(case: Case) -> None:
    inputs = [np.zeros((len(case.rt.devices), 2), np.float32)]
    for compact, step in (("fp16", 2.0**-10), ("bf16", 2.0**-7)):
        # Alone, each call would lose a quarter of the format's step.
        inputs[0][0] = 1 + step / 4, np.inf
        reduce = BatchAllReduce(case.rt, compact=compact, error_feedback=True)
        total = sum(case.rt.to_numpy(reduce(_mine(case, inputs))[0][0]) for _ in range(16))
        case.close(total, 16 * inputs[0][0], compact, rtol=0, atol=step / 2)


def check_deferral_keeps_a_copy_and_flushes(case: Case) -> None:
    rt, steps = case.rt, [_draw(case, (5, 3), (15,)) for _ in range(3)]
    for inplace in (False, True):
        reduce = BatchAllReduce(rt, num_splits=None, defer=True)
        got: list[Any] = []
        case.expect(reduce.flush() is None)
        for inputs in steps:
            given = _mine(case, inputs)
            got.append([[rt.to_numpy(tensor) for tensor in row] for row in reduce(given, inplace=inplace)])
            for tensor in itertools.chain(*given):
                rt.backend.ops.write(tensor, tensor * 0)
        with case.raises(ArgumentError, "other shapes.*flush"):
            reduce(_mine(case, steps[0][:1]))
        got += [reduce.flush(), reduce(_mine(case, steps[0]))]
        zeros = [0 * each for each in steps[0]]
        case.equal(got, [_sums(case, inputs) for inputs in (zeros, *steps, zeros)], f"inplace={inplace}")
        reduce.flush()


def check_a_started_reduction_runs_beside_the_program(case: Case) -> None:
    """Rank 0 goes on to meet the others before they have started their part.

    An engine that takes no second thread cannot be that far ahead, since ranks compare the call first.
    """
    rt, inputs = case.rt, _draw(case, (1 << 16,))
    deferring, reduce = BatchAllReduce(rt, defer=True), BatchAllReduce(rt)
    given, wanted = _mine(case, inputs), _sums(case, inputs)
    case.equal([reduce.start(given).wait(), (deferring(given), deferring.flush())[1]], [wanted] * 2)
    rt.start_all_reduce(given[0][0]).wait()
    runs_ahead = rt.backend.engine_takes_threads or (rt.uses_shared_memory and len(given) == 1)
    if rt.rank and runs_ahead:
        rt.backend.job.exchange(None)
    handles = [reduce.start(given), rt.start_all_reduce({"x": given[0][0]})]
    deferring(given)
    if not rt.rank and runs_ahead:
        case.expect(rt.world_size == 1 or not handles[0].done(), "done before the others began")
        rt.backend.job.exchange(None)
    between_processes = inputs[0][:: len(rt.local_devices)].sum(0)
    case.equal(rt.all_reduce(given[0][0]), between_processes, "a call that overtakes them")
    case.equal([deferring.flush(), handles[1].wait(), handles[0].wait()], [wanted, between_processes, wanted])
    case.expect(handles[0].done() and handles[0].wait() is handles[0].wait())


def check_sparse_tensors_stay_sparse(case: Case) -> None:
    rt, ops, count = case.rt, case.rt.backend.ops, len(case.rt.devices)
    indices = [case.rng.integers(0, 4, (device % 3, 1)).astype(np.int32) for device in range(1, count + 1)]
    values = [case.random((len(rows), 2)) for rows in indices]
    whole = np.zeros((6, 2), np.float32)
    np.add.at(whole, np.concatenate(indices)[:, 0], np.concatenate(values))
    own = [[rt.tensor(each[d.id], device=d.index) for each in (indices, values)] for d in rt.local_devices]
    try:
        tables = [ops.from_entries(Entries(where, what, (6, 2))) for where, what in own]
    except UnsupportedError:
        case.expect(not rt.backend.differentiates, "a backend with gradients has sparse ones")
        return
    dense = _draw(case, (15,))
    given = [[table, *row] for table, row in zip(tables, _mine(case, dense), strict=True)]
    reduce = BatchAllReduce(rt, "dgx1", op="mean", num_splits=2)
    for run in case.modes(lambda x: reduce(x)) if rt.backend.traces_collectives else [reduce]:
        for table, mean in run(given):
            entries = ops.entries(table) or Entries(None, None, ())
            case.close(entries[:2], [np.concatenate(indices), np.concatenate(values) / count])
            case.close([table, mean], [whole / count, dense[0].mean(0)], atol=1e-6)
    with case.raises(ArgumentError, "tensor 0 is sparse"):
        reduce(given, inplace=True)
    deferring = BatchAllReduce(rt, defer=True)
    case.equal([deferring(given)[0][0], (deferring.flush() or [])[0][0]], [0 * whole, whole])
    if count == rt.world_size:
        case.equal(rt.all_reduce({"table": tables[0]}), {"table": whole})
    given[0][0] = rt.tensor(rt.to_numpy(tables[0])) if rt.rank == 0 else tables[0]
    if rt.world_size == 1:
        case.equal(BatchAllReduce(rt)(given)[-1][0], whole, "sparse beside dense")
    else:
        with case.raises(MismatchError, "sparse"):
            BatchAllReduce(rt)(given)


def check_bad_batches_are_refused(case: Case) -> None:
    rt, given = case.rt, _mine(case, _draw(case, (15,)))
    reduce = BatchAllReduce(rt)
    with case.raises(ArgumentError, "list of lists"):
        reduce(given[0])
    with case.raises(ArgumentError, f"got {len(given) + 1} lists"):
        reduce([*given, given[0]])
    with case.raises(ArgumentError, r"tensors\[0\]\[0\] is a dict"):
        reduce([[{"x": row[0]}] for row in given])
    if len(given) > 1:
        with case.raises(ArgumentError, "one shape and dtype"):
            reduce([[given[0][0][:3]], *given[1:]])
        case.equal(reduce([given[0], *[[None]] * (len(given) - 1)])[-1], [rt.all_reduce(given[0][0])])
    if rt.world_size > 1:
        with case.raises(MismatchError, r"shape.*\[3, 2\].*\[2, 3\]"):
            reduce([[rt.tensor(np.zeros((2, 3) if rt.rank else (3, 2), np.float32))]] * len(given))


@contextlib.contextmanager
def _moves(case: Case) -> Iterator[set[tuple[float, Any]]]:
    """Note the value and the destination of each single number that is moved."""
    devices, moves = case.rt.backend.ops.devices, set()
    move = devices.move

    def noted(tensor: Any, device: Any) -> Any:
        if tuple(tensor.shape) == (1, 1):
            moves.add((case.rt.to_numpy(tensor).item(), device))
        return move(tensor, device)

    vars(devices)["move"] = noted
    try:
        yield moves
    finally:
        del vars(devices)["move"]
