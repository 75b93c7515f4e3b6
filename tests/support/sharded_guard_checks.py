"""Mistakes with sharded tensors that raise an error, or are put right, instead of giving a wrong result."""

import sys
import types

import numpy as np

import distcore as dc

OFFSET = 0.0


def specs(case):
    mesh = dc.Mesh({"x": len(case.rt.devices)})
    return dc.ShardingSpec(mesh, ["x"]), dc.ShardingSpec(mesh, [])


def check_a_whole_value_that_differs_between_ranks_is_refused(case):
    rt, (rows, whole) = case.rt, specs(case)
    if rt.world_size == 1:
        return
    same = case.random((2 * rows.mesh.size, 3))
    own = same.copy()
    own[-1, -1] += rt.rank == rt.world_size - 1
    variable, scale = rt.variable(same, rows), rt.manual(lambda x, factor: x * factor, (rows, whole), rows)
    for call in [
        lambda: rt.shard(own, rows),
        lambda: rt.shard(rt.tensor(own), whole),
        lambda: rt.variable(own, whole),
        lambda: rt.variable(own).reshard(whole),
        lambda: variable.assign_add(own),
        lambda: variable.assign(rt.rank),
        lambda: scale(own, 2.0),
        lambda: scale(variable, float(rt.rank)),
    ]:
        with case.raises(dc.MismatchError, "checksum of the values"):
            call()
    case.equal(variable, same)
    case.equal(rt.shard(rt.tensor(same) if rt.rank else np.asfortranarray(same), rows), same)


def check_a_result_whose_replicas_differ_is_refused(case):
    rt, (rows, whole) = case.rt, specs(case)
    if rows.mesh.size == 1:
        return
    array = np.arange(rows.mesh.size, dtype=np.float32)
    zeros, tensor = rt.shard(0 * array, rows), rt.shard(array, rows)
    unreduced = rt.manual(lambda x: x + x, rows, whole)
    for _ in range(2):  # The third call is one that no schedule picks.
        case.equal(unreduced(zeros), np.zeros(1, np.float32))
    for run in case.modes(lambda x: unreduced(x)):
        with case.raises(dc.ShardingError, "evices 0 and 1.*replicas|no collective of distcore"):
            run(tensor)
    with case.raises(dc.ShardingError, "evices 0 and 1.*replicas"):
        rt.manual_to_auto(rt.auto_to_manual(tensor, rows), whole)


def traces_manual(case):
    return len(case.rt.devices) > 1 and case.tracer is not None and case.rt.backend.name != "torch"


def loop(case, count, body, *state):
    """Repeat a function of the state in a loop of the framework."""
    if case.rt.backend.name == "jax":
        return sys.modules["jax"].lax.fori_loop(0, count, lambda _, state: body(*state), state)
    repeat = sys.modules["tensorflow"].while_loop
    return repeat(lambda turn, _: turn < count, lambda turn, state: (turn + 1, body(*state)), (0, state))[1]


def branch(case, condition, first, second):
    framework = sys.modules[case.rt.backend.name]
    return (framework.lax if case.rt.backend.name == "jax" else framework).cond(condition, first, second)


def check_a_traced_result_that_may_differ_between_its_replicas_is_refused(case):
    if not traces_manual(case):
        return
    rt, (rows, whole) = case.rt, specs(case)
    size, xp = rows.mesh.size, rt.backend.ops.xp
    array, shift = np.arange(size, dtype=np.float32), [(i, (i + 1) % size) for i in range(size)]
    tensor, total = rt.shard(array, rows), array.sum(keepdims=True)

    def traced(function):
        manual = rt.manual(lambda x: (y := rt.all_reduce(x), function(x, y)), rows, whole)
        return case.tracer(lambda x: manual(x))(tensor)[1]

    def ring(x):
        result = x
        for _ in range(size - 1):
            x = rt.permute(x, shift)
            result = result + x
        return result

    for differing in (
        lambda x, y: y + x,
        lambda x, y: rt.permute(x, shift),
        lambda x, y: rt.permute(y, shift[:1]),
        lambda x, y: rt.all_to_all(rt.all_gather(x)),
        lambda x, y: rt.reduce_scatter(rt.all_gather(x)),
        lambda x, y: rt.axis_index(),
        lambda x, y: case.tracer(lambda x: 2 * x)(x),
        lambda x, y: loop(case, 3, lambda a, b, c: (b, c, c), y, y, x)[0],
        lambda x, y: loop(case, rt.axis_index(), lambda a: (2 * a,), y)[0],
        lambda x, y: branch(case, x[0] > 0, lambda: y, lambda: -y),
        lambda x, y: branch(case, y[0] > 0, lambda: x, lambda: y),
    ):
        with case.raises(dc.ShardingError, "result 1 is not split over axis 'x'"):
            traced(differing)

    def equal(x, y):
        return [
            rt.broadcast(ring(x)),
            rt.all_reduce(x, algorithm="xring"),
            dc.BatchAllReduce(rt)([[x]])[0][0],
            xp.zeros_like(x) + size * rt.mean(x),
            loop(case, 2, lambda a, b: (2 * a, b), x, y)[1],
            case.tracer(lambda a, b: (a, b + 0))(x, y)[1],
        ]

    case.equal(traced(equal), [total] * 6)
    case.equal(rt.manual(ring, rows, whole)(tensor), total)


def check_traced_per_device_values_become_replicas_only_if_they_are_equal(case):
    if not traces_manual(case):
        return
    rt, (rows, whole) = case.rt, specs(case)
    array = np.arange(rows.mesh.size, dtype=np.float32)

    def traced(spec, function):
        run = case.tracer(lambda x: rt.manual_to_auto(rt.auto_to_manual(x, spec).map(function), whole))
        return run(rt.shard(array, spec))

    case.equal(traced(whole, lambda x: 2 * x), 2 * array)
    case.equal(traced(rows, rt.all_reduce), array.sum(keepdims=True))
    with case.raises(dc.ShardingError, "manual_to_auto.*is not split over axis 'x'"):
        traced(rows, lambda x: 2 * x)


def check_a_variable_is_not_written_with_replicas_that_differ(case):
    if len(case.rt.devices) == 1:
        return
    rt, mesh = case.rt, dc.Mesh({"stage": 1, "x": len(case.rt.devices)})
    rows, zeros = dc.ShardingSpec(mesh, ["x"]), np.zeros((1, 1), np.float32)
    stacked = dc.StackedVariable(variable := rt.variable(zeros), "stage", mesh)
    write = rt.manual(lambda x: (stacked.assign(x), x)[1], rows, rows)
    with case.raises(dc.ShardingError, "a variable's new value differs between devices|makes them replicas"):
        write(np.arange(mesh.size, dtype=np.float32))
    case.equal(variable, zeros)


def check_local_shards_that_should_be_replicas_are_compared(case):
    rt, (_, whole) = case.rt, specs(case)
    shards = [rt.tensor(np.float32([device.id]), device=device.index) for device in rt.local_devices]
    if whole.mesh.size > 1:
        with case.raises(dc.ShardingError, "from_local_shards.*devices 0 and 1.*replicas"):
            rt.from_local_shards(shards, whole)
    case.equal(rt.local_shards(rt.from_local_shards(shards, whole, check_replicas=False)), shards)


def check_a_manual_function_sees_changes_within_what_it_closes_over(case):
    def scaled(x, settings):
        traces.append(None)
        return x * settings.scale

    rt, (rows, _) = case.rt, specs(case)
    array, offset, traces = case.random((rows.mesh.size,)), np.zeros(1, np.float32), []
    config, table = types.SimpleNamespace(scale=2.0, step=0), {"shift": 0.0, "epoch": 0}
    function = rt.manual(lambda x: scaled(x, config) + table["shift"] + float(offset[0]), rows, rows)
    for config.scale, table["shift"], offset[0] in [
        (2.0, 0.0, 0),
        (3.0, 0.0, 0),
        (3.0, 1.0, 0),
        (3.0, 1.0, 5),
    ]:
        case.equal(function(array), array * config.scale + table["shift"] + offset)
    count, config.step, table["epoch"] = len(traces), 1, 1
    function(array)
    case.expect(len(traces) == count or rt.backend.name not in ("jax", "tensorflow"), "it was compiled again")


def check_a_manual_function_sees_what_it_closes_over_change(case):
    global OFFSET
    rt, (rows, _) = case.rt, specs(case)
    array = case.random((rows.mesh.size,))
    function = rt.manual(lambda x: x * factor + OFFSET, rows, rows)
    for factor, OFFSET in [(2.0, 0.0), (2.0, 1.0), (rt.tensor(np.float32(3)), 1.0)]:
        case.equal(function(array), array * float(factor) + OFFSET)


def check_no_method_of_a_variable_counts_its_padding(case):
    rt, (rows, _) = case.rt, specs(case)
    variable = rt.variable(np.full(rows.mesh.size + 1, -1, np.float32), rows)
    if tuple(variable.raw_var.shape) != variable.shape:
        with case.raises(NotImplementedError, "as_tensor"):
            _ = variable.addupdate if rt.backend.name == "jax" else variable.sparse_read
        case.expect(variable.dtype == variable.raw_var.dtype)
