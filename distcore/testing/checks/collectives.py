"""The collectives other than all-reduce, and subgroups, against NumPy."""

import functools
import time

import numpy as np

from distcore.errors import ArgumentError
from distcore.sharding import Mesh, default_mesh
from distcore.tensors.dtypes import ITEM_SIZES
from distcore.testing import Case


def _part(array: np.ndarray, dim: int, parts: int, index: int) -> np.ndarray:
    size = -(-array.shape[dim] // parts)
    return np.take(array, np.arange(array.shape[dim])[index * size : (index + 1) * size], dim)


def check_broadcast_from_every_root(case: Case) -> None:
    rt = case.rt
    inputs = [case.per_rank(shape, dtype) for dtype in ITEM_SIZES for shape in ((2, 3), ())]
    inputs += [case.per_rank((0, 2)), case.per_rank((300_001,))]
    tree = [case.mine(values) for values in inputs]
    case.collective(rt.broadcast, tree, [values[0] for values in inputs])
    for root in range(1, rt.world_size):
        case.equal(rt.broadcast(tree[-3:], root), [values[root] for values in inputs[-3:]], f"root {root}")
    case.equal(tree, [values[rt.rank] for values in inputs], "the inputs changed")
    case.equal(rt.broadcast(tree[-3:], inplace=True), [values[0] for values in inputs[-3:]], "in place")
    with case.raises(ArgumentError, f"from 0 to {rt.world_size - 1}"):
        rt.broadcast(tree, root=rt.world_size)


def check_broadcast_ignores_what_the_others_hold(case: Case) -> None:
    rt = case.rt
    value = np.array([-0.0, 1.5, np.inf], np.float32)
    result = rt.to_numpy(rt.broadcast(rt.tensor(value if rt.rank == 0 else value * np.nan)))
    case.expect(result.tobytes() == value.tobytes())


def check_all_gather(case: Case) -> None:
    rt = case.rt
    inputs = [case.per_rank((2, 3), dtype) for dtype in ITEM_SIZES] + [case.per_rank((70_001,))]
    case.collective(rt.all_gather, list(map(case.mine, inputs)), list(map(np.concatenate, inputs)))
    case.collective(lambda t: rt.all_gather(t, dim=-1), case.mine(inputs[0]), np.concatenate(inputs[0], -1))
    scalars = case.per_rank(())
    case.collective(rt.all_gather, case.mine(scalars), scalars, "scalars")


def check_all_gather_of_different_lengths(case: Case) -> None:
    size = case.rt.world_size
    for lengths, width in (([2, 0, 5, 1], 3), ([0, 0, 0, 0], 3), ([1, 2, 3, 4], 0)):
        inputs = [case.random((lengths[rank % 4], width)) for rank in range(size)]
        case.collective(case.rt.all_gather, case.mine(inputs), np.concatenate(inputs), str(lengths))


def check_reduce_scatter(case: Case) -> None:
    rt, size = case.rt, case.rt.world_size
    shapes = [((2 * size, 3), 0), ((5, 2), 0), ((1,), 0), ((0, 2), 0), ((2, 7), 1), ((size * 70_001,), 0)]
    for shape, dim in shapes:
        inputs = case.per_rank(shape)
        scatter = functools.partial(rt.reduce_scatter, dim=dim)
        case.collective(scatter, case.mine(inputs), _part(inputs.sum(0), dim, size, rt.rank), str(shape))
    ops = {"bfloat16": "max", "uint8": "min", "int32": "mean", "bool": "sum", "int64": "sum"}
    for dtype, op in ops.items():
        inputs = case.per_rank((2 * size,), dtype)
        expected = _part(getattr(np, op)(inputs.astype(np.float64), 0), 0, size, rt.rank)
        case.close(rt.reduce_scatter(case.mine(inputs), op), expected, f"{op} of {dtype}")


def check_all_to_all(case: Case) -> None:
    rt, size = case.rt, case.rt.world_size
    for shape, dim, concat_dim, dtype in [
        ((2 * size, 3), 0, 0, "float32"),
        ((5, 2), 0, 0, "bfloat16"),
        ((3, 2 * size), 1, 0, "bool"),
        ((7, 2), 0, 1, "int64"),
        ((0, 2), 0, 1, "int8"),
        ((size * 70_001,), 0, 0, "float32"),
    ]:
        inputs = case.per_rank(shape, dtype)
        expected = np.concatenate([_part(values, dim, size, rt.rank) for values in inputs], concat_dim)
        exchange = functools.partial(rt.all_to_all, dim=dim, concat_dim=concat_dim)
        case.collective(exchange, case.mine(inputs), expected, str(shape))


def check_scattering_a_scalar_is_an_error(case: Case) -> None:
    rt = case.rt
    for scatter in (rt.reduce_scatter, rt.all_to_all):
        with case.raises(ArgumentError, "scalar"):
            scatter(rt.tensor(np.float32(1)))
        with case.raises(ArgumentError, "no dimension 1"):
            scatter(rt.tensor(np.ones(4, np.float32)), dim=1)


def check_barrier_waits_for_the_last_rank(case: Case) -> None:
    rt = case.rt
    if rt.rank == rt.world_size - 1:
        time.sleep(0.2)
    arrived = time.monotonic()
    rt.barrier()
    left = time.monotonic()
    case.expect(left >= rt.all_reduce(arrived, op="max"))


def check_collectives_along_a_mesh_axis(case: Case) -> None:
    rt = case.rt
    inner = 2 if rt.world_size % 2 == 0 else rt.world_size
    ranks = np.arange(rt.world_size).reshape(-1, inner)
    inputs = case.per_rank((4,))
    mine = case.mine(inputs)
    rt.mesh(a=-1, b=inner, local=len(rt.local_devices))
    row, column = ranks[rt.rank // inner], ranks[:, rt.rank % inner]
    for axis, group in (("a", column), ("b", row), (("b", "a"), ranks.T.ravel())):
        index, total = group.tolist().index(rt.rank), inputs[group].sum(0)
        case.collective(functools.partial(rt.all_reduce, axis=axis), mine, total, str(axis))
        case.equal(rt.all_gather(mine, axis=axis), inputs[group].ravel(), str(axis))
        case.equal(rt.broadcast(mine, len(group) - 1, axis=axis), inputs[group[-1]], str(axis))
        case.equal(rt.reduce_scatter(mine, axis=axis), _part(total, 0, len(group), index), str(axis))
        rt.barrier(axis=axis)
    if rt.rank in ranks[0]:  # A group does not wait for the others.
        case.equal(rt.all_reduce(mine, op="max", axis="b"), inputs[row].max(0))
    with case.raises(ValueError, "no axis 'c'"):
        rt.all_reduce(mine, axis="c")


def check_collectives_follow_the_order_of_the_mesh(case: Case) -> None:
    rt, per_process = case.rt, len(case.rt.local_devices)
    order = np.roll(np.arange(rt.world_size), 1)
    ids = order[:, None] * per_process + np.arange(per_process)
    inputs = case.per_rank((rt.world_size, 2))
    index = order.tolist().index(rt.rank)
    with default_mesh(Mesh({"ring": rt.world_size, "local": per_process}, ids)):
        case.equal(rt.all_gather(case.mine(inputs), axis="ring"), np.concatenate(inputs[order]))
        case.equal(rt.all_to_all(case.mine(inputs), axis="ring"), inputs[order, index])
        case.equal(rt.broadcast(case.mine(inputs), axis="ring"), inputs[order[0]])
