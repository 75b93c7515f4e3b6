"""Per-device functions: their results and gradients, against the global function in NumPy."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from distcore.errors import ArgumentError, ShardingError
from distcore.sharding import ShardingSpec
from distcore.testing import Case
from distcore.testing.fixtures import draws, expect_gradients, grid, random_array, random_mesh, random_spec

Linear = tuple[Callable[[Any], Any], Callable[[np.ndarray], np.ndarray], ShardingSpec]
"""A linear per-device function, the same function of the whole array in NumPy, and the result's spec."""


def _expect_linear(
    case: Case, table: list[Linear], shape: tuple[int, ...], spec: ShardingSpec, axes: str | None = None
) -> None:
    """Check results and gradients. Each function has its own input, and all are compiled together."""
    functions, oracles, out_specs = map(list, zip(*table, strict=True))
    array, basis = case.random(shape), np.eye(math.prod(shape), dtype=np.float32).reshape(-1, *shape)
    expected = [oracle(array) for oracle in oracles]
    weights = [case.random(result.shape) for result in expected]
    gradients = [
        np.reshape([np.sum(oracle(unit) * weight) for unit in basis], shape)
        for oracle, weight in zip(oracles, weights, strict=True)
    ]
    function = case.rt.manual(lambda *xs: list(map(operator.call, functions, xs)), spec, out_specs, axes=axes)
    tensors = [case.rt.shard(array, spec) for _ in table]
    for run in case.modes(function):
        for number, (got, wanted) in enumerate(zip(run(*tensors), expected, strict=True)):
            case.close(got, wanted, f"function {number}", atol=1e-6)
    expect_gradients(case, function, tensors, out_specs, weights, gradients)


def check_each_collective_inside_manual(case: Case) -> None:
    rt, mesh = case.rt, grid(case).zigzag("x")
    both, columns, scattered = (ShardingSpec(mesh, d) for d in (["x", "y"], [None, "y"], [None, ("y", "x")]))
    n = mesh.axes["x"]
    shift = [(i, i + 1) for i in range(n - 1)]

    def total(array: np.ndarray) -> np.ndarray:
        return array.reshape(n, 2, -1).sum(0)

    table: list[Linear] = [
        (lambda x: rt.all_reduce(x, axis="x"), total, columns),
        (lambda x: rt.all_reduce(x, "mean", axis="x"), lambda a: total(a) / n, columns),
        (lambda x: rt.broadcast(x, n - 1, axis="x"), lambda a: a[-2:], columns),
        (lambda x: rt.all_gather(x, axis="x"), lambda a: a, columns),
        (lambda x: rt.reduce_scatter(x, dim=1, axis="x"), total, scattered),
        (lambda x: rt.all_to_all(x, dim=1, concat_dim=0, axis="x"), lambda a: a, scattered),
        (lambda x: rt.permute(x, shift, axis="x"), lambda a: np.pad(a[:-2], [(2, 0), (0, 0)]), both),
    ]
    _expect_linear(case, table, (2 * n, 2 * mesh.size), both)


def check_collectives_over_several_axes_follow_their_order(case: Case) -> None:
    rt, mesh, axes = case.rt, grid(case), ("y", "x")
    spec, whole, count = ShardingSpec(mesh, [axes]), ShardingSpec(mesh, []), mesh.size
    ring = [(i, (i + 1) % count) for i in range(count)]

    def fn(x: Any) -> Any:
        index = rt.backend.ops.reshape(rt.axis_index(axes), (1,))
        return index, rt.permute(x, ring, axis=axes), rt.all_gather(x, axis=axes), rt.all_reduce(x)

    array = case.random((count,), "int32")
    total = array.sum(keepdims=True, dtype=np.int32)
    expected = np.arange(count, dtype=np.int32), np.roll(array, 1), array, total
    case.equal(rt.manual(fn, spec, (spec, spec, whole, whole))(array), expected)


def check_max_inside_manual(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    rows, whole = ShardingSpec(mesh, ["x"]), ShardingSpec(mesh, [])
    array = case.rng.permutation(3 * mesh.axes["x"]).astype(np.float32).reshape(-1, 3)
    largest = rt.manual(lambda x: rt.all_reduce(x, "max", axis="x"), rows, whole)
    case.equal(largest(array), array.max(0, keepdims=True))
    winners = (array == array.max(0)).astype(np.float32)
    expect_gradients(case, largest, [rt.shard(array, rows)], whole, np.ones((1, 3), np.float32), [winners])


def check_a_matrix_product_with_sizes_that_do_not_divide(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    spec = functools.partial(ShardingSpec, mesh)
    specs = {"left": spec(["y", "x"]), "right": spec(["x"])}, spec([])
    left, right, bias, weights = (case.random(shape) for shape in ((5, 7), (7, 3), (3,), (5, 3)))
    layer = rt.manual(lambda m, b: rt.all_reduce(m["left"] @ m["right"], axis="x") + b, specs, spec(["y"]))

    def function(a: Any, b: Any, c: Any) -> Any:
        return layer({"left": a, "right": b}, c)

    inputs = [rt.shard(left, specs[0]["left"]), rt.shard(right, spec([None, "y"])), rt.shard(bias, spec([]))]
    for run in case.modes(function):
        case.placed(run(*inputs), left @ right + bias, spec(["y"]))
    gradients = [weights @ right.T, left.T @ weights, weights.sum(0)]
    expect_gradients(case, function, inputs, spec(["y"]), weights, gradients)


def check_manual_on_random_layouts(case: Case) -> None:
    rt = case.rt

    def centre(axes: tuple[str, ...], x: Any) -> Any:
        total = rt.backend.ops.sum(x)
        return x * x + (rt.all_reduce(total, axis=axes) if axes else total)

    for draw in draws(case, 6):
        array = random_array(case) % 5
        spec = random_spec(case, random_mesh(case, shuffled=draw % 2 == 1), array.ndim)
        function = rt.manual(functools.partial(centre, spec.used_axes), spec, spec, out_shapes=[array.shape])
        tensor, weights = rt.shard(array, spec), case.random(array.shape)
        case.placed(function(tensor), array * array + array.sum(), spec)
        gradient = 2 * array * weights + weights.sum()
        expect_gradients(case, function, [tensor], spec, weights, [gradient], f"{array.shape} under {spec}")


def check_manual_over_some_axes(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    n, rows = mesh.axes["x"], ShardingSpec(mesh, ["x"])
    ring = [(i, (i + 1) % n) for i in range(n)]

    def fn(x: Any) -> Any:
        case.expect(tuple(x.shape) == (2, 4), "the automatic axis shows in the shard's shape")
        x = rt.reshard(x, ShardingSpec(mesh, [None, "y"]))
        return rt.permute(x, ring, axis="x") + rt.all_reduce(rt.backend.ops.sum(x), axis="x")

    _expect_linear(case, [(fn, lambda a: np.roll(a, 2, 0) + a.sum(), rows)], (2 * n, 4), rows, axes="x")
    array, double = case.random((2 * n, 4)), rt.manual(lambda x: x + x, rows, rows, axes="x")
    case.equal(double(rt.shard(array, ShardingSpec(mesh, ["x", "y"]))), 2 * array)
    with case.raises(ShardingError, "'y' is not manual"):
        rt.manual(lambda x: rt.all_reduce(x, axis="y"), rows, rows, axes="x")(array)


def check_auto_to_manual_and_back(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    spec, array = ShardingSpec(mesh, ["x", "y"]), case.random((5, 4))
    shards = rt.auto_to_manual(array, spec)
    padded = np.pad(array, [(0, gap) for gap in spec.padding(array.shape)])
    case.expect(shards.shape == spec.shard_shape(array.shape))
    case.equal(shards.local(), [padded[spec.slices(padded.shape, device.id)] for device in rt.local_devices])
    case.equal(rt.manual_to_auto(shards, spec), padded)

    def square(tensor: Any) -> Any:
        mine = rt.auto_to_manual(tensor, spec)
        return rt.manual_to_auto(mine.map(lambda a, b: a * b, mine), spec, array.shape)

    for run in case.modes(square):
        case.placed(run(rt.shard(array, spec)), array * array, spec)
    expect_gradients(case, square, [rt.shard(array, spec)], spec, np.ones_like(array), [2 * array])


def check_permute_between_processes(case: Case) -> None:
    rt, size = case.rt, case.rt.world_size
    inputs = [case.per_rank((3,), dtype) for dtype in ("float32", "float32", "bool")]
    for pairs in ([(i, (i + 1) % size) for i in range(size)], [(0, size - 1)], []):
        source = {target: source for source, target in pairs}.get(rt.rank)
        expected = [np.zeros_like(values[0]) if source is None else values[source] for values in inputs]
        case.collective(functools.partial(rt.permute, pairs=pairs), list(map(case.mine, inputs)), expected)
    with case.raises(ArgumentError, "a source once"):
        rt.permute(1.0, [(0, 0), (0, 0)])


def check_misuse_of_manual_is_explained(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    rows, array = ShardingSpec(mesh, ["x"]), np.ones((2 * mesh.size, 2), np.float32)
    for fn, in_specs, out_specs, pattern in [
        (lambda x: x, (rows, rows), rows, r"in_specs has entries \[0, 1\] where the arguments .* \[0\]"),
        (lambda x: x, rows, (rows, rows), "out_specs has entries"),
        (lambda x: x, ShardingSpec(mesh, [None, None, "x"]), rows, r"argument at \[0\], of shape"),
        (rt.backend.ops.sum, rows, rows, "result 0.*0 dimensions"),
        (rt.gather, rows, rows, "gather does not work inside"),
        (lambda x: rt.all_reduce(x, axis="z"), rows, rows, "no axis 'z'"),
    ]:
        with case.raises(ArgumentError, pattern):
            rt.manual(fn, in_specs, out_specs)(array)
    if mesh.axes["x"] > 1:
        with case.raises(ShardingError, "Pass out_shapes"):
            rt.manual(lambda x, y: x + y, rows, rows)(array, array[1:])
    case.equal(rt.manual(lambda x: x + x, rows, rows)(array), 2 * array)
