"""Traced manual functions whose results are equal along one axis of a mesh, and not along another."""

import numpy as np

import distcore as dc


def check_a_traced_result_needs_a_reduction_along_each_axis(case):
    if case.rt.backend.name not in ("jax", "tensorflow") or len(case.rt.devices) % 4:
        return
    rt, mesh = case.rt, dc.Mesh({"x": 2, "y": len(case.rt.devices) // 2})
    both, rows, whole = (dc.ShardingSpec(mesh, dims) for dims in (["x", "y"], ["x"], []))
    array = case.random(mesh.shape)
    tensor = rt.shard(array, both)

    def traced(function, out_specs):
        manual = rt.manual(function, both, out_specs)
        return case.tracer(lambda x: manual(x))(tensor)

    for differing in (
        lambda x: rt.all_reduce(x, axis="x") + rt.all_reduce(x, axis="y"),
        lambda x: rt.all_reduce(rt.all_reduce(x, axis="y"), weight=x[0, 0], axis="x"),
    ):
        with case.raises(dc.ShardingError, "result 0 is not split over axis"):
            traced(differing, whole)

    def fused(x):
        total, columns = rt.all_reduce((rt.all_reduce(x, axis="y"), x), axis="x")
        return total, columns, rt.permute(total, [(0, 1), (1, 0)], axis="x")

    total = array.sum(keepdims=True)
    expected = total, array.sum(0, keepdims=True), np.tile(total, (2, 1))
    case.equal(traced(fused, (whole, dc.ShardingSpec(mesh, [None, "y"]), rows)), expected)
