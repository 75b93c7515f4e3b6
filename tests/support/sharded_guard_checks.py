"""Mistakes with sharded tensors that raise an error, or are put right, instead of giving a wrong result."""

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
