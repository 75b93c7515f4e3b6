"""Ranks that make different calls all get one error, and can go on afterwards."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from distcore import activity
from distcore.errors import ArgumentError, MismatchError
from distcore.plans import Plan
from distcore.runtime.batch import BatchAllReduce
from distcore.sharding import Mesh, ShardingSpec, default_mesh
from distcore.testing import Case
from distcore.testing.fixtures import distributed


def _is_last(case: Case) -> bool:
    """Whether this is the rank that makes the odd call."""
    return case.rt.rank == case.rt.world_size - 1


def _ones(case: Case, *shape: int, dtype: str = "float32") -> Any:
    return case.rt.tensor(np.ones(shape, dtype))


@contextlib.contextmanager
def _refused(case: Case, *phrases: str) -> Iterator[None]:
    """Expect the same error on all ranks, with these phrases in this order, and then a job that works."""
    rt, message = case.rt, ""
    try:
        yield
    except MismatchError as error:
        message = str(error)
    rest = message
    for phrase in ("Ranks disagree", *phrases, "mismatches.py:") if rt.world_size > 1 else ():
        _, found, rest = rest.partition(phrase)
        case.expect(found, f"{phrase!r} is not in its place in {message!r}")
    case.expect(len(message) < 2000, "the message is too long")
    case.expect(set(rt.backend.job.exchange(message)) == {message}, "the ranks' messages differ")
    case.equal(rt.all_reduce(rt.tensor(np.int32(rt.rank))), np.int32(sum(range(rt.world_size))))


def check_mismatched_values(case: Case) -> None:
    rt, odd, x = case.rt, _is_last(case), _ones(case, 2, 3)
    pairs = [
        (x, _ones(case, 3, 2), "shape", "float32[2, 3]", "float32[3, 2]"),
        (x, _ones(case, 0), "shape", "float32[2, 3]", "float32[0]"),
        (x, _ones(case, 2, 3, dtype="int32"), "dtype", "float32[2, 3]", "int32[2, 3]"),
        ({"a": x, "b": x}, {"a": x, "c": x}, "structure", "['b']", "['c']"),
        ([x, x], [x], "structure", "[1]", "nothing after [0]"),
        ([None, x], [x, None], "structure", "[0]: None", "[0]: float32"),
        ({"a": [x, x]}, {"a": [x, x[0]]}, "shape", "['a'][1]: float32[2, 3]", "['a'][1]: float32[3]"),
        ({"k" * 5000 + "a": x}, {"k" * 5000 + "b": x}, "structure", "kka']", "kkb']"),
    ]
    for algorithm in ("auto", "native"):
        for usual, other, *phrases in pairs:
            with _refused(case, *phrases):
                rt.all_reduce(other if odd else usual, algorithm=algorithm)
    with _refused(case, "shape", "[*, 3]", "[*, 2]"):
        rt.all_gather(_ones(case, 3, 2) if odd else x)


def check_mismatched_options(case: Case) -> None:
    rt, x = case.rt, _ones(case, 4, 4)
    cases: list[tuple[Callable[..., Any], str, Any, Any]] = [
        (rt.all_reduce, "op", "sum", "max"),
        (rt.all_reduce, "algorithm", "auto", "native"),
        (rt.all_reduce, "compression", "fp16", "bf16"),
        (rt.broadcast, "root", 0, rt.world_size - 1),
        (rt.all_gather, "dim", 0, 1),
        (rt.reduce_scatter, "dim", 0, 1),
        (rt.all_to_all, "concat_dim", 0, 1),
    ]
    for call, option, usual, other in cases:
        with _refused(case, option, str(usual), str(other)):
            call(x, **{option: other if _is_last(case) else usual})
    with _refused(case, "algorithm"):
        rt.all_reduce(x, algorithm="xring" if _is_last(case) else "xring#2")
    with _refused(case, "weight", "given"):
        rt.all_reduce(x, "mean", weight=1.0 if _is_last(case) else None)
    with _refused(case, "pairs"):
        rt.permute(x, [(rt.rank, 0)])


def check_legitimate_differences_pass(case: Case) -> None:
    rt, size = case.rt, case.rt.world_size
    if _is_last(case):
        total = rt.all_reduce({"b": np.ones(2, np.float32), "a": (np.float32(1),)}, inplace=True)
        first = rt.broadcast(rt.rank, np.int64(0))  # type: ignore[arg-type]
    else:
        total = rt.all_reduce({"a": [_ones(case)], "b": _ones(case, 2)}, "sum")
        first = rt.broadcast(rt.rank)
    case.equal([total, first], [[np.float32(size), np.full(2, size, np.float32)], 0])
    case.equal(rt.all_gather(_ones(case, rt.rank, 2)), np.ones((sum(range(size)), 2), np.float32))
    case.close(rt.all_reduce(_ones(case), weight=rt.rank + 1), np.float32(1))


def check_a_skipped_collective_never_pairs_the_later_ones_wrongly(case: Case) -> None:
    rt, odd = case.rt, _is_last(case)
    for algorithm in ("auto", "native"):
        with _refused(case, "operation", "all_reduce", "barrier"):
            if not odd:
                rt.all_reduce(_ones(case, 3), algorithm=algorithm)
            rt.barrier(algorithm=algorithm)
    if rt.world_size == 1:
        return
    # If the program swallows the error, one rank is a call ahead, although the next calls look alike.
    with case.raises(MismatchError):
        if not odd:
            rt.barrier()
        rt.all_reduce(1)
    with case.raises(MismatchError, "may be a call apart"):
        if odd:  # The same call, from two source lines.
            rt.all_reduce(1)
        else:
            rt.all_reduce(2)
    case.equal(rt.all_reduce(1), rt.world_size)


def check_mismatched_started_and_batch_reductions(case: Case) -> None:
    rt, odd, x = case.rt, _is_last(case), _ones(case, 3)
    with _refused(case, "shape", "start_all_reduce", "[3]", "[4]"):
        rt.start_all_reduce(_ones(case, 3 + odd)).wait()
    case.equal(rt.start_all_reduce(x).wait(), np.full(3, rt.world_size, np.float32))
    reduce, devices = BatchAllReduce(rt), len(rt.local_devices)
    forms = [[[x, None]] * devices, [[None, x]] * devices]
    for form in forms:  # Having cached both must not hide the difference.
        reduce(form)
    with _refused(case, "structure", "None"):
        reduce(forms[odd])
    with _refused(case, "structure", "None"):
        reduce.start(forms[odd]).wait()
    with _refused(case, "op", "sum", "mean"):
        BatchAllReduce(rt, op="mean" if odd else "sum")(forms[0])


def check_an_error_on_one_rank_reaches_the_others(case: Case) -> None:
    rt, odd, x = case.rt, _is_last(case), _ones(case, 3)
    calls: list[Callable[[], Any]] = [
        lambda: rt.all_reduce("text" if odd else x),
        lambda: rt.all_reduce(x, weight=-1 if odd else 1, algorithm="native"),
        lambda: rt.barrier(axis="unheard of" if odd else None),
        lambda: rt.start_all_reduce(x, "product" if odd else "sum").wait(),
        lambda: BatchAllReduce(rt)([x] if odd else [[x]] * len(rt.local_devices)),
    ]
    for call in calls:
        with case.raises(ArgumentError if odd else MismatchError, "" if odd else r"Rank \d+ raised \w+Error"):
            call()
        case.equal([rt.all_reduce(1), rt.start_all_reduce(1).wait()], [rt.world_size] * 2)
    # A call from another source line may be an extra one, so the others learn of it at that rank's next.
    if odd:
        with case.raises(ArgumentError):
            rt.all_reduce("text")
    else:
        with case.raises(MismatchError, "raised ArgumentError.*is a str"):
            rt.all_reduce(1)
    case.equal(rt.all_reduce(1), rt.world_size)


def check_mismatches_along_an_axis(case: Case) -> None:
    rt, odd, count = case.rt, _is_last(case), len(case.rt.devices)
    meshes = [Mesh({"x": count, "y": 1}), Mesh({"y": 1, "x": count})]
    with default_mesh(meshes[odd]), _refused(case, "mesh", "{'x'", "{'y'"):
        rt.barrier(axis="x")
    with default_mesh(meshes[0]), _refused(case, "axis", "(x)", "(x, y)"):
        rt.barrier(axis=("x", "y") if odd else "x")
    if rt.world_size == 4:
        with default_mesh(Mesh({"x": 2, "y": count // 2})):
            with case.raises(MismatchError, r"\n +2 .*\n +3 ") if rt.rank > 1 else contextlib.nullcontext():
                rt.all_reduce(_ones(case, 3 + odd), axis="y")
            # Only the members of one process group have to agree.
            row = rt.rank // 2
            case.equal(rt.all_reduce(_ones(case, 1 + row), axis="y"), np.full(1 + row, 2, np.float32))


def check_mismatches_in_traced_collectives(case: Case) -> None:
    rt, odd = case.rt, _is_last(case)
    if case.tracer is None or not rt.backend.traces_collectives:
        return
    for algorithm in ("auto", "native"):
        run = case.tracer(lambda x, algorithm=algorithm: rt.all_reduce({"x": x}, algorithm=algorithm))
        for size in (3, 4):
            run(_ones(case, size))
        with _refused(case, "shape", "['x']: float32[3]", "['x']: float32[4]"):
            run(_ones(case, 3 + odd))


def check_mismatched_models_and_plans(case: Case) -> None:
    rt, odd = case.rt, _is_last(case)
    if not rt.backend.differentiates:
        return
    with _refused(case, "shape", "float32[2, 3]", "float32[3, 2]"):
        distributed(case, w=np.ones((3, 2) if odd else (2, 3)))
    with _refused(case, "compression", "None", "fp16"):
        distributed(case, compression="fp16" if odd else None)
    with _refused(case, "plan", "'data'", "'rows'"):
        distributed(case, Plan({"rows": -1}, batch="rows") if odd else Plan())


def check_mismatched_specs(case: Case) -> None:
    rt, odd, count = case.rt, _is_last(case), len(case.rt.devices)
    if count != rt.world_size or count == 1:
        return
    mesh, whole = Mesh.over(rt.devices, {"x": -1}), np.ones((count, count), np.float32)
    rows, columns = ShardingSpec(mesh, ("x",)), ShardingSpec(mesh, (None, "x"))
    with _refused(case, "spec", "(x)", "(None, x)"):
        rt.shard(whole, columns if odd else rows)
    tensor = rt.shard(whole, ShardingSpec(mesh, ("x", None)) if odd else rows)
    with _refused(case, "spec", "reshard"):
        rt.reshard(tensor, columns if odd else rows)
    with _refused(case, "in_specs"):
        rt.manual(lambda x: x, columns if odd else rows, rows)(tensor)

    def reduction(op: str) -> Callable[..., Any]:
        return rt.manual(lambda x: rt.all_reduce(x, op), rows, ShardingSpec.replicated(mesh))

    known = reduction("sum")
    for run in case.modes(lambda x: known(x)):
        case.equal(run(tensor), np.full((1, count), count, np.float32))
    with _refused(case, "sum", "max"):
        (reduction("max") if odd else known)(tensor)
    if case.tracer:
        other = reduction("max" if odd else "min")
        with _refused(case, "min", "max"):
            case.tracer(lambda x: other(x))(tensor)
        if odd:  # It traces again, and the others do not.
            run = case.tracer(lambda x: reduction("sum")(x))
        case.equal(run(tensor), np.full((1, count), count, np.float32))


def check_calls_from_two_threads_take_turns(case: Case) -> None:
    rt, results = case.rt, {}

    def work(algorithm: str, value: int) -> None:
        results[value] = rt.all_reduce(rt.tensor(np.full(5, value, np.float32)), algorithm=algorithm)

    any_path = rt.backend.engine_takes_threads  # Another engine may refuse a second thread.
    for algorithm in ["auto"] * (any_path or rt.uses_shared_memory) + ["native"] * any_path:
        first, second = (threading.Thread(target=work, args=(algorithm, n), name=f"t{n}") for n in (1, 2))
        if rt.rank:  # Rank 0 is held back, so the second thread finds the first inside its call.
            for thread, is_there in ((first, _is_in_a_call), (second, lambda: activity.is_awaited(0))):
                thread.start()
                while thread.is_alive() and not is_there():
                    time.sleep(0.001)
        rt.backend.job.exchange(None)
        for thread in (first, second):
            if not rt.rank:
                thread.start()
            thread.join()
        case.equal(results, {n: np.full(5, n * rt.world_size, np.float32) for n in (1, 2)}, algorithm)
        results.clear()


def _is_in_a_call() -> bool:
    span = activity.latest()[0]
    return span is not None and span.end is None
