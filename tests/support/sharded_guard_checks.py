"""Mistakes with sharded tensors that raise an error, or are put right, instead of giving a wrong result."""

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
    case.equal(unreduced(zeros), np.zeros(1, np.float32))
    for run in case.modes(lambda x: unreduced(x)):
        with case.raises(dc.ShardingError, "evices 0 and 1.*replicas|no collective of distcore"):
            run(tensor)
    with case.raises(dc.ShardingError, "evices 0 and 1.*replicas"):
        rt.manual_to_auto(rt.auto_to_manual(tensor, rows), whole)


def check_a_traced_result_that_alone_lacks_its_reduction_is_refused(case):
    rt, (rows, whole) = case.rt, specs(case)
    if rows.mesh.size == 1 or case.tracer is None or rt.backend.name == "torch":
        return
    array, xp = np.arange(rows.mesh.size, dtype=np.float32), rt.backend.ops.xp
    tensor, total = rt.shard(array, rows), array.sum(keepdims=True)

    def traced(function):
        manual = rt.manual(lambda x: (rt.all_reduce(x), function(x)), rows, (whole, whole))
        return case.tracer(lambda x: manual(x))(tensor)

    def ring(x):
        result, size = x, rows.mesh.size
        for _ in range(size - 1):
            x = rt.permute(x, [(i, (i + 1) % size) for i in range(size)])
            result = result + x
        return result

    for unreduced in (lambda x: x * 2, lambda x: rt.all_reduce(x) + x):
        with case.raises(dc.ShardingError, "result 1 is not split over axis 'x'"):
            traced(unreduced)
    for reduced in (ring, lambda x: xp.zeros_like(x) + rt.all_reduce(x)):
        case.equal(traced(reduced), (total, total))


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
