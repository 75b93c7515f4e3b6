"""What a second thread may do in a job of several processes, and what it is refused."""

import functools
import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import distcore as dc
from distcore.errors import ShardingError, UnsupportedError
from distcore.testing.checks.checkpoints import shared_folder


def elsewhere(function, *args):
    with ThreadPoolExecutor(1, "second") as pool:
        return pool.submit(function, *args).result()


def refused(case, function, *args):
    with case.raises(UnsupportedError, r"only on the thread that called dc\.init, 'MainThread'.* 'second_0'"):
        elsewhere(function, *args)


def compiled(case, function):
    if case.rt.backend.name == "jax":
        return importlib.import_module("jax").jit(function)
    return case.tracer(function) if case.tracer else function


def split_value(case):
    rt = case.rt
    spec, array = dc.ShardingSpec(rt.mesh(x=-1), ["x"]), case.random((len(rt.devices), 2))
    return spec, array, rt.shard(array, spec)


def check_a_second_thread_cannot_run_what_the_first_has_compiled(case):
    rt = case.rt
    spec, array, x = split_value(case)
    whole = dc.ShardingSpec.replicated(spec.mesh)
    total = rt.manual(rt.all_reduce, spec, whole)
    variable = rt.variable(np.zeros_like(array), whole)
    for function, expected in [
        (lambda x: variable.assign(x), array),
        (total, array.sum(0, keepdims=True)),
        (lambda x: rt.reshard(x, whole), array),
        (rt.mean, array.mean()),
        (rt.global_norm, np.linalg.norm(array)),
    ]:
        for run in (function, compiled(case, function)):
            case.close(run(x), expected)
            refused(case, run, x)
            case.close(run(x), expected)


def check_a_second_thread_cannot_run_traced_collectives(case):
    rt = case.rt
    if not rt.backend.traces_collectives:
        return
    one = rt.tensor(np.float32(1))
    for algorithm in ("auto", "native") if case.tracer else ():
        inner = case.tracer(lambda x, algorithm=algorithm: rt.all_reduce(x, algorithm=algorithm))
        outer = case.tracer(lambda x, inner=inner: 2 * inner(x))
        refused(case, inner, one)
        case.equal([inner(one), outer(one)], [np.float32(n * rt.world_size) for n in (1, 2)])
        for run in (inner, outer, outer.get_concrete_function(one)):
            refused(case, run, one)


def check_a_second_thread_places_reads_and_computes_alone(case):
    rt = case.rt
    spec, array, x = split_value(case)
    double = compiled(case, lambda x: 2 * x)
    double(rt.tensor(array))
    case.equal(elsewhere(double, rt.tensor(array)), 2 * array)
    case.placed(elsewhere(rt.shard, array, spec), array, spec)
    case.placed(elsewhere(rt.shard, rt.tensor(array), spec), array, spec)
    shards = elsewhere(rt.local_shards, x)
    case.placed(elsewhere(rt.from_local_shards, shards, spec, array.shape), array, spec)
    refused(case, rt.from_local_shards, shards, spec)
    case.close(rt.mean(elsewhere(rt.shard_batch, array)), array.mean())
    for turn in range(rt.world_size):  # Each rank's input thread runs at another point of the program.
        if turn == rt.rank:
            (batch,) = elsewhere(list, rt.shard_batches([array]))
        rt.barrier()
    case.close(rt.mean(batch), array.mean())
    if rt.uses_shared_memory or rt.backend.engine_takes_threads:
        case.equal(elsewhere(rt.gather, x), array)
        case.equal(elsewhere(rt.start_all_reduce, np.int32(1)).wait(), np.int32(rt.world_size))


def check_a_second_thread_cannot_have_xla_communicate(case):
    if case.rt.backend.name != "jax":
        return
    jax, rows = importlib.import_module("jax"), np.arange(2.0 * len(case.rt.devices), dtype=np.float32)
    x = case.rt.shard_batch(rows)
    total, twice = jax.jit(lambda x: x.sum()), jax.jit(lambda x: 2 * x)
    for function in jax.numpy.sum, total, total.lower(x).compile():
        case.equal(function(x), rows.sum())
        for _ in range(2):
            refused(case, function, x)
    for function in lambda x: x + x, twice, twice.lower(x).compile():
        case.equal(elsewhere(function, x), 2 * rows)


def check_a_second_thread_cannot_have_dtensor_communicate(case):
    if case.rt.backend.name != "tensorflow":
        return
    _, array, x = split_value(case)
    refused(case, importlib.import_module("tensorflow").reduce_sum, x)
    case.equal(elsewhere(lambda: 2 * x + x), 3 * array)


def check_batches_that_differ_on_input_threads_are_refused(case):
    rt = case.rt

    def is_refused(name, workers, offset):
        batches = [np.full(len(rt.devices), float(n + offset), np.float32) for n in range(64)]
        with ThreadPoolExecutor(workers, name) as pool:
            errors = [task.exception() for task in [pool.submit(rt.shard_batch, each) for each in batches]]
        return rt.all_reduce(any("batch differs between rank" in str(error) for error in errors), "max")

    rt.shard_batch(np.ones(len(rt.devices), np.float32))
    for workers, name in (1, "reader"), (2, "pool"):
        case.expect(not is_refused(f"same {name}", workers, 0), name)
        case.expect(is_refused(f"other {name}", workers, 100 * rt.rank), name)


def check_a_second_thread_cannot_train(case):
    training_step = importlib.import_module(f"fault_{case.rt.backend.name}").training_step
    split = dc.Plan(mesh={"model": -1}, rules={"up": {"out": "model"}, "down": {"in": "model"}})
    with dc.init(case.rt.backend.name, timeout=120) as rt:
        refused(case, rt.distribute, {})
        refused(case, rt.no_sync().__enter__)
        refused(case, rt.value_and_grad(lambda model: case.expect(False, "the loss ran")), {})
        for plan in (None, split):
            step = training_step(rt, plan, 6)
            batch = rt.shard_batch(np.ones((6, 6), np.float32))
            first = step(batch)
            refused(case, step, batch)
            case.expect(step(batch) < first)


def check_a_second_thread_cannot_finish_a_compiled_gradient(case):
    rt = case.rt
    spec, _, x = split_value(case)
    total = rt.manual(lambda x: rt.all_reduce(x, algorithm="native"), spec, spec)
    if rt.backend.name == "jax":
        jax = importlib.import_module("jax")
        y, backward = jax.vjp(total, x)
        forward = jax.linearize(total, x)[1]
        case.equal(forward(x), rt.gather(y))
        refused(case, forward, x)
    elif rt.backend.name == "tensorflow":
        with importlib.import_module("tensorflow").GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = total(x)
        backward = functools.partial(tape.gradient, y, x)
    else:  # PyTorch's backward pass makes eager calls, which ranks compare.
        return
    case.equal(backward(y), rt.world_size * rt.gather(y))
    refused(case, backward, y)


def check_a_second_thread_uses_the_engine_if_that_takes_threads(case):
    rt = case.rt
    reduce = functools.partial(rt.all_reduce, rt.tensor(np.float32(1)), algorithm="native")
    if rt.backend.engine_takes_threads:
        case.equal(elsewhere(reduce), np.float32(rt.world_size))
    else:
        refused(case, reduce)
    case.equal(reduce(), np.float32(rt.world_size))


def check_a_second_thread_cannot_save(case):
    with shared_folder(case) as folder, dc.checkpoint.Manager(case.rt, folder, every=2) as manager:
        refused(case, dc.checkpoint.save, case.rt, folder, {"step": 1})
        for method in (manager.maybe_save, manager.save, manager.finish):
            refused(case, method, 1, {"step": 1})
        case.expect(not any(folder.iterdir()))
        case.expect([manager.maybe_save(step, {"step": step}) for step in (1, 2)] == [False, True])


def check_threads_of_one_name_are_refused(case):
    rt, ended = case.rt, threading.Event()
    namesake = threading.Thread(target=ended.wait, name="second_0")
    namesake.start()
    with case.raises(UnsupportedError, "Several threads are named 'second_0'"):
        elsewhere(rt.all_reduce, 1)
    rt.backend.async_worker.submit(namesake.join)  # So the next reduction runs when both have ended.
    with case.raises(UnsupportedError, "Several threads are named 'second_0'"):
        try:
            handle = elsewhere(rt.start_all_reduce, 1)
        finally:
            ended.set()
        handle.wait()
    namesake.join()
    case.expect(rt.all_reduce(1) == rt.world_size)


def check_a_reduction_outlives_the_thread_that_started_it(case):
    rt = case.rt
    first = rt.start_all_reduce(np.int32(1))
    second = elsewhere(rt.start_all_reduce, np.int32(2))
    totals = elsewhere(lambda: [first.wait(), second.wait()])
    case.equal(totals, [np.int32(n * rt.world_size) for n in (1, 2)])


def check_runtimes_close_in_any_order(case):
    first, rt = (dc.init(case.rt.backend.name, timeout=120) for _ in range(2))
    with rt:
        first.close()
        spec = dc.ShardingSpec(rt.mesh(x=-1), ["x"])
        mean, x = compiled(case, rt.mean), rt.shard(np.ones(len(rt.devices), np.float32), spec)
        case.close(rt.gather(mean(x)), np.float32(1))
        refused(case, mean, x)
        if case.tracer:
            total, one = case.tracer(rt.all_reduce), rt.tensor(np.float32(1))
            case.equal(total(one), np.float32(rt.world_size))
            refused(case, total, one)


def check_a_one_process_runtime_beside_the_job(case):
    with dc.init(case.rt.backend.name, cluster=dc.Cluster()) as rt:
        case.expect(rt.all_reduce(1) == 1)
        place = functools.partial(rt.shard, np.ones(2, np.float32), dc.ShardingSpec(rt.mesh(x=-1), ["x"]))
        if rt.backend.name == "jax":
            case.expect(rt.gather(place()).tolist() == [1, 1])
        else:
            with case.raises(ShardingError, "A one-process runtime cannot shard"):
                place()


def check_a_second_thread_cannot_join_too(case):
    with case.raises(UnsupportedError, "'MainThread' has a runtime open"):
        elsewhere(dc.init, case.rt.backend.name)
