"""`BatchAllReduce` over every device of the job, against NumPy."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np

from distcore.allreduce import Ring, Topology
from distcore.errors import ArgumentError, MismatchError, UnsupportedError
from distcore.runtime import BatchAllReduce
from distcore.tensors.dtypes import numpy_dtype
from distcore.tensors.sparse import Entries
from distcore.testing import Case
from distcore.testing.fixtures import collective_modes, every_algorithm


class _Batch:
    """The input of a call, and what it should give. `stacked` has, for each tensor, every device's value."""

    def __init__(self, case: Case, stacked: Sequence[np.ndarray]) -> None:
        self._rt = case.rt
        self.stacked = stacked
        with np.errstate(over="ignore"):
            self.sums = self._on_each_device([each.sum(0).astype(each.dtype) for each in stacked])
        self.means = self._on_each_device([each.astype(np.float64).mean(0) for each in stacked])
        self.zeros = self._on_each_device([np.zeros_like(each[0]) for each in stacked])

    def tensors(self) -> list[list[Any]]:
        """Return this process's part, as new tensors."""
        rt = self._rt
        return [[rt.tensor(each[d.id], device=d.index) for each in self.stacked] for d in rt.local_devices]

    def _on_each_device(self, arrays: list[np.ndarray]) -> list[list[np.ndarray]]:
        return [arrays] * len(self._rt.local_devices)


def _draw(case: Case, shapes: Sequence[Sequence[int]] = ((5, 3), (15,))) -> _Batch:
    return _Batch(case, [case.random((len(case.rt.devices), *shape)) for shape in shapes])


def check_every_algorithm_with_every_stage(case: Case) -> None:
    batch = _draw(case)
    given, stages = batch.tensors(), list(itertools.product((False, True), repeat=3))
    for number, (name, algorithm) in enumerate(every_algorithm(len(case.rt.devices)).items()):
        # Algorithms take the two halves in turn. In either, any two stages occur in all four combinations.
        for split, compact, defer in (each for each in stages if sum(each) % 2 == number % 2):
            reduce = BatchAllReduce(case.rt, algorithm, num_splits=2 * split, compact=compact, defer=defer)
            got = [reduce(given), reduce.flush()] if defer else [reduce(given)]
            wanted = [batch.zeros, batch.sums] if defer else [batch.sums]
            case.equal(got, wanted, f"{name}, split={split}, compact={compact}, defer={defer}")
    case.equal(given, batch.tensors(), "the inputs")


def check_results_lie_on_their_own_devices(case: Case) -> None:
    rt, ops, given = case.rt, case.rt.backend.ops, _draw(case, [(15,)]).tensors()
    for spec in ("auto", "nccl", "copy", "pscpu", "xring"):
        results = [row[0] for row in BatchAllReduce(rt, spec)(given)]
        if len(results) > 1:
            case.expect(all(map(operator.is_, results, map(ops.devices.move, results, ops.devices.natives))))
        spans = [ops.writable_range(tensor) for tensor in (*results, *(row[0] for row in given))]
        case.expect(None in spans or len(set(spans)) == len(spans), f"{spec} shares memory")


def check_copies_between_local_devices_are_the_schedules(case: Case) -> None:
    rt, devices, count = case.rt, case.rt.backend.ops.devices, len(case.rt.devices)
    if rt.world_size > 1 or count == 1:
        return
    # Device d's tensor is 2**d plus a mark of the chunk, so a message says what it is a sum of.
    state = (2.0 ** np.arange(count)[:, None] + 2**count * np.arange(count)).astype(np.float32)
    batch, expected = _Batch(case, [state.copy()]), set()
    rounds: Any = Ring().schedule(Topology.of(rt.devices)).steps
    for step in rounds:
        before = state.copy()
        for source, target, chunk in step.transfers():
            expected.add((float(before[source, chunk]), devices.natives[target]))
            state[target, chunk] = before[source, chunk] + step.add * before[target, chunk]
    with mock.patch.object(devices, "move", wraps=devices.move) as move:
        case.equal(BatchAllReduce(rt, "xring")(batch.tensors()), batch.sums)
    calls = (call.args for call in move.call_args_list)
    moves = {(rt.to_numpy(tensor).item(), to) for tensor, to in calls if tuple(tensor.shape) == (1, 1)}
    case.expect(expected <= moves, f"{len(expected - moves)} of {len(expected)} transfers were not made")


def check_packing_keeps_order_shape_and_dtype(case: Case) -> None:
    stacked = list(_draw(case, [(2, 3), (), (4,), (0, 2), (4,), (40,), (4,)]).stacked)
    stacked[2], stacked[6] = stacked[2].astype(np.int64), stacked[6].astype(numpy_dtype("bfloat16"))
    batch, first = _Batch(case, stacked), _Batch(case, stacked[:3])
    given, wanted = ([[*row, None] for row in rows] for rows in (batch.tensors(), batch.sums))
    for splits, small in ((3, 0), (7, 24), (0, 24)):
        reduce = BatchAllReduce(case.rt, num_splits=splits, small_max_bytes=small)
        case.collective(reduce, given, wanted, f"{splits} splits, joined up to {small} bytes")
    case.equal(reduce([[]] * len(given)), [])
    case.close(BatchAllReduce(case.rt, op="mean", num_splits=1)(first.tensors()), first.means, atol=1e-6)


def check_schedules_and_deferral_in_traced_code(case: Case) -> None:
    if case.tracer is None or not case.rt.backend.traces_collectives:
        return
    a, b, c = (_draw(case, [(15,), (3,)]) for _ in range(3))
    reduce = BatchAllReduce(case.rt, "nccl:4:rechd", compact=True, defer=True, error_feedback=True)
    run = case.tracer(lambda tensors: reduce(tensors))
    got = [run(a.tensors()), run(b.tensors()), reduce(c.tensors()), reduce.flush()]
    case.equal(got, [a.zeros, a.sums, b.sums, c.sums])


def check_inputs_change_only_in_place(case: Case) -> None:
    for splits, compact in ((0, False), (2, False), (2, True)):
        reduce, results, sums = BatchAllReduce(case.rt, num_splits=splits, compact=compact), [], []
        for inplace in (True, False, True, False):
            given = (batch := _draw(case)).tensors()
            results.append(reduce(given, inplace=inplace))
            sums.append(batch.sums)
            written = inplace and case.rt.backend.ops.writable_range(given[0][0])
            case.equal(given, batch.sums if written else batch.tensors(), f"{splits}, {compact}, {inplace}")
        case.equal(results, sums, f"results outlive later calls with {splits} splits, compact={compact}")


def check_compaction_neither_overflows_nor_underflows(case: Case) -> None:
    values = [40000, 1e5, 2.0**-24, 3e38, np.inf, np.nan]
    stacked = [np.full((len(case.rt.devices), 1), value, np.float32) for value in values]
    stacked[1][1:] = 0
    batch = _Batch(case, stacked)
    for compact, rtol in (("fp16", 2e-3), ("bf16", 2e-2)):
        means = BatchAllReduce(case.rt, "xring", op="mean", compact=compact)(batch.tensors())
        case.close(means, batch.means, compact, rtol=rtol, atol=0)


def check_error_feedback_makes_up_for_rounding(case: Case) -> None:
    values = np.zeros((len(case.rt.devices), 2), np.float32)
    for compact, step in (("fp16", 2.0**-10), ("bf16", 2.0**-7)):
        values[0] = 1 + step / 4, np.inf  # Alone, each call would lose a quarter of the format's step.
        reduce = BatchAllReduce(case.rt, compact=compact, error_feedback=True)
        total = sum(case.rt.to_numpy(reduce(_Batch(case, [values]).tensors())[0][0]) for _ in range(16))
        case.close(total, 16 * values[0], compact, rtol=0, atol=step / 2)


def check_deferral_keeps_a_copy_and_flushes(case: Case) -> None:
    rt, steps = case.rt, [_draw(case) for _ in range(3)]
    for inplace in (False, True):
        reduce = BatchAllReduce(rt, num_splits=None, defer=True)
        got: list[Any] = []
        case.expect(reduce.flush() is None)
        for given in map(_Batch.tensors, steps):
            got.append([[rt.to_numpy(tensor) for tensor in row] for row in reduce(given, inplace=inplace)])
            for tensor in itertools.chain(*given):
                rt.backend.ops.write(tensor, tensor * 0)
        with case.raises(ArgumentError, "other shapes.*flush"):
            reduce([row[:1] for row in given])
        got += [reduce.flush(), reduce(steps[0].tensors())]
        zeros = steps[0].zeros
        case.equal(got, [zeros, *(batch.sums for batch in steps), zeros], f"inplace={inplace}")
        reduce.flush()


def check_a_started_reduction_runs_beside_the_program(case: Case) -> None:
    """Rank 0 starts its reductions and reaches an exchange before the others have started theirs.

    That part is left out where only one thread may launch collectives, as on GPUs. There `start` waits for
    the others.
    """
    rt, batch = case.rt, _draw(case, [(1 << 16,)])
    deferring, reduce = BatchAllReduce(rt, defer=True), BatchAllReduce(rt)
    given, wanted = batch.tensors(), batch.sums
    case.equal([reduce.start(given).wait(), (deferring(given), deferring.flush())[1]], [wanted] * 2)
    rt.start_all_reduce(given[0][0]).wait()
    takes_threads = rt.backend.engine_takes_threads or (rt.uses_shared_memory and len(given) == 1)
    runs_ahead = takes_threads and rt.backend.device_type == "cpu"
    if rt.rank and runs_ahead:
        rt.backend.job.exchange(None)
    handles = [reduce.start(given), rt.start_all_reduce({"x": given[0][0]})]
    deferring(given)
    if not rt.rank and runs_ahead:
        case.expect(rt.world_size == 1 or not handles[0].done(), "done before the others began")
        rt.backend.job.exchange(None)
    between_processes = batch.stacked[0][:: len(rt.local_devices)].sum(0)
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
    dense = _draw(case, [(15,)])
    given = [[table, *row] for table, row in zip(tables, dense.tensors(), strict=True)]
    reduce = BatchAllReduce(rt, "dgx1", op="mean", num_splits=2)
    for run in collective_modes(case, lambda x: reduce(x)):
        for table, mean in run(given):
            entries = ops.entries(table) or Entries(None, None, ())
            case.close(entries[:2], [np.concatenate(indices), np.concatenate(values) / count])
            case.close([table, mean], [whole / count, dense.means[0][0]], atol=1e-6)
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
    rt, given = case.rt, _draw(case, [(15,)]).tensors()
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
