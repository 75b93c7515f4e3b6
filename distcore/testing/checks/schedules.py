"""Schedules in `Runtime.all_reduce` and in training: eager, traced and in per-device code."""

import functools
import math
from typing import Any

import numpy as np

from distcore.allreduce import Ring, Round, Topology
from distcore.allreduce.spec import find_algorithm
from distcore.errors import ArgumentError, ShardingError, UnsupportedError
from distcore.plans import Plan
from distcore.sharding import ShardingSpec
from distcore.testing import Case
from distcore.testing.fixtures import RecordingAlgorithm, collective_modes, distributed, every_algorithm


def check_every_algorithm_between_processes(case: Case) -> None:
    rt, algorithms = case.rt, every_algorithm(case.rt.world_size)
    # Sums of whole numbers are exact. Those of the fractions beside them depend on the order of addition.
    inputs = case.per_rank((5, 3))
    inputs[..., 0] = case.rng.normal(size=(rt.world_size, 5))
    mine, expected = case.mine(inputs), inputs.sum(0)

    def reduce(tensor: Any) -> Any:
        return {name: rt.all_reduce(tensor, algorithm=algorithm) for name, algorithm in algorithms.items()}

    for run in collective_modes(case, reduce):
        totals = rt.gather(run(mine))
        for name, first_ranks in rt.broadcast(totals).items():
            case.equal([totals[name], totals[name][:, 1:]], [first_ranks, expected[:, 1:]], name)
            case.close(totals[name], expected, name, atol=1e-6)
    case.equal(mine, inputs[rt.rank], "the input")


def check_a_schedule_takes_every_operation_and_dtype(case: Case) -> None:
    rt = case.rt
    ring = functools.partial(rt.all_reduce, algorithm="xring")
    for dtype in ("bfloat16", "int8", "uint64", "bool"):
        inputs = case.per_rank((7,), dtype)
        case.equal(ring(case.mine(inputs), "max"), inputs.max(0), dtype)
        total = inputs.sum(0).astype("int32" if dtype == "bool" else inputs.dtype)
        case.equal(ring(case.mine(inputs)), total, dtype)
    inputs = case.per_rank((7,))
    inputs[-1, 2] = np.nan
    case.equal(ring(case.mine(inputs), "min"), inputs.min(0))
    large = np.full(1, 40000, np.float16)
    case.close(ring(rt.tensor(large), "mean"), large)
    tree = {"scalar": np.float32(rt.rank), "empty": np.zeros((0, 2), np.float32), "none": None}
    case.equal(ring(tree), tree | {"scalar": np.float32(sum(range(rt.world_size)))})


def check_the_transfers_are_the_schedules(case: Case) -> None:
    rt, size = case.rt, 24 * case.rt.world_size
    for spec in ("xring#2", "rechd", "psgpu#2") if rt.world_size > 1 else ():
        seen, inputs = RecordingAlgorithm(find_algorithm(spec)), case.per_rank((size,))
        case.equal(rt.all_reduce(case.mine(inputs), algorithm=seen), inputs.sum(0))
        case.expect(seen.calls == _transfers(seen.inner, rt.world_size, size), f"{spec}: {seen.calls}")


def check_schedules_in_per_device_code(case: Case) -> None:
    rt = case.rt
    if (spec := _rows(case)) is None:
        return
    inputs, algorithms = case.random((spec.mesh.size, 15)), every_algorithm(spec.mesh.size)
    if rt.backend.traces_collectives:  # Another check has traced all, so one of each kind of step will do.
        algorithms = {name: each for name, each in algorithms.items() if name in ("rechd", "nccl/pscpu")}
    seen = algorithms["recorded"] = RecordingAlgorithm(Ring())

    def reduce(row: Any) -> Any:
        return [rt.all_reduce(row, algorithm=algorithm) for algorithm in algorithms.values()]

    *_, run = case.modes(rt.manual(reduce, (spec,), [spec] * len(algorithms)))
    for name, rows in zip(algorithms, run(rt.shard(inputs, spec)), strict=True):
        case.equal(rows, np.broadcast_to(inputs.sum(0), inputs.shape), name)
    expected = _transfers(Ring(), spec.mesh.size, 15)
    case.expect(all(call in expected for call in seen.calls) and len(seen.calls) >= len(expected))


def check_gradients_flow_through_a_schedule(case: Case) -> None:
    rt = case.rt
    if (spec := _rows(case)) is None or not rt.backend.differentiates:
        return
    inputs, weights = case.random((2, spec.mesh.size, 5))
    total = rt.manual(lambda row: rt.all_reduce(row, algorithm="rechd"), (spec,), spec)
    *_, run = case.modes(rt.value_and_grad(lambda x, w: rt.mean(total(x) * w)))
    _, gradient = run(rt.shard(inputs, spec), rt.shard(weights, spec))
    case.close(gradient, np.broadcast_to(weights.sum(0), inputs.shape) / inputs.size, atol=1e-6)


def check_training_with_a_schedule_compression_and_deferral(case: Case) -> None:
    rt = case.rt
    if not rt.backend.differentiates:
        return
    batches = case.random((4, 2 * len(rt.devices), 3)) / 8
    exact = [rows.mean(0) / 3 for rows in batches]
    ring = RecordingAlgorithm(Ring())
    for options in ({"algorithm": ring}, {"compression": "fp16", "error_feedback": True}, {}):
        defer = "algorithm" not in options
        model = distributed(case, w=np.ones(3), **options, defer=defer)
        differentiate = rt.value_and_grad(lambda model, rows: rt.mean(model["w"] * rows))
        runs = case.modes(differentiate)
        # The last steps are compiled, and carry on from the first.
        got = [rt.gather(runs[-(i > 0)](model, rt.shard_batch(b))[1]["w"]) for i, b in enumerate(batches)]
        if defer:
            got.append(rt.gather(rt.flush_gradients(model)["w"]))
        wanted = [np.zeros(3, np.float32)] * defer + exact
        case.close(got, wanted, str(options), atol=1e-3 if "compression" in options else 1e-7)
    case.close(differentiate(model, rt.shard_batch(batches[0]))[1], {"w": wanted[0]}, "after a flush")
    if rt.world_size > 1:
        case.expect("permute" in (name for name, _, _ in ring.calls), "the ring sent nothing")
        with case.raises(ArgumentError, "99 shards"):
            rt.distribute({"x": rt.tensor(np.ones(2, np.float32))}, algorithm="xring#99")
    with case.raises(UnsupportedError, "micro-batch"):
        rt.accumulate(lambda model, rows: rt.mean(model["w"] * rows), model, [rt.shard_batch(batches[0])])
    rt.flush_gradients(model)
    with case.raises(UnsupportedError, "plain data parallelism"):
        rt.distribute(model, Plan(fsdp="data"), defer=True)
    with case.raises(ArgumentError, "defer=True"):
        rt.flush_gradients(rt.distribute({"other": rt.tensor(np.ones(2, np.float32))}))


def check_training_feeds_rounding_errors_back(case: Case) -> None:
    rt = case.rt
    if not rt.backend.differentiates or len(rt.devices) != 2 * (rt.world_size // 2):
        return
    # bfloat16 rounds each gradient down by 2**-9, so only a memory of that can give the right total.
    rows = np.full((len(rt.devices), 1), 1 + 2.0**-9, np.float32)
    model = distributed(case, compression="bf16", error_feedback=True)
    *_, run = case.modes(rt.value_and_grad(lambda model, rows: rt.mean(model["w"] * rows)))
    total = sum(rt.gather(run(model, rt.shard_batch(rows))[1]["w"]) for _ in range(8))
    case.close(total, 8 * rows[0], rtol=1e-6)


def _rows(case: Case) -> ShardingSpec | None:
    """Return the spec that gives each device a row, unless the backend cannot shard over these devices."""
    try:
        spec = ShardingSpec(case.rt.mesh(x=-1), ("x", None))
        case.rt.shard(np.zeros((spec.mesh.size, 1), np.float32), spec)
    except ShardingError:
        case.expect(len(case.rt.local_devices) > 1, "one device per process must shard")
        return None
    return spec


def _transfers(algorithm: Any, devices: int, size: int) -> list[tuple[str, tuple[int, ...], Any]]:
    """Return the calls that `RecordingAlgorithm` should see for a schedule that has only rounds."""
    schedule = algorithm.schedule(Topology.regular(1, devices))
    chunk = math.ceil(size / schedule.chunks)
    rounds: list[Round] = schedule.steps
    return [("permute", (step.width, chunk), [(a, b) for a, b, _ in step.transfers()]) for step in rounds]
