"""All-reduce, against NumPy."""

import collections
import functools
import os

import numpy as np

from distcore.cluster.environment import SHARED_MEMORY
from distcore.errors import ArgumentError
from distcore.tensors.dtypes import FLOATS, ITEM_SIZES, numpy_dtype
from distcore.testing import Case
from distcore.testing.fixtures import collective_modes


def _expect_sums(case: Case, inputs: list[np.ndarray]) -> None:
    tree = [case.mine(values) for values in inputs]
    case.collective(case.rt.all_reduce, tree, [values.sum(0, dtype=values.dtype) for values in inputs])
    case.equal(tree, [values[case.rt.rank] for values in inputs], "the inputs changed")


def check_the_transport_is_the_one_asked_for(case: Case) -> None:
    on_one_host = len({device.host for device in case.rt.devices}) == 1
    wanted = on_one_host and case.rt.world_size > 1 and os.environ.get(SHARED_MEMORY) != "0"
    case.expect(case.rt.uses_shared_memory == wanted)


def check_sum_min_and_max_of_every_dtype(case: Case) -> None:
    inputs = {dtype: case.per_rank((3, 5), dtype) for dtype in ITEM_SIZES}
    tree = {dtype: case.mine(values) for dtype, values in inputs.items()}
    for op in ("sum", "min", "max"):
        expected = {dtype: getattr(np, op)(each, 0).astype(each.dtype) for dtype, each in inputs.items()}
        if op == "sum":
            expected["bool"] = inputs["bool"].sum(0, dtype=np.int32)
        case.collective(functools.partial(case.rt.all_reduce, op=op), tree, expected, op)


def check_mean_of_every_dtype(case: Case) -> None:
    for dtype in ITEM_SIZES:
        inputs = case.per_rank((7,), dtype)
        inputs[:, 0] = np.arange(case.rt.world_size) == 0  # Their mean is a fraction.
        result = case.rt.all_reduce(case.mine(inputs), op="mean")
        wanted = dtype if dtype in FLOATS else "float64" if dtype.endswith("64") else "float32"
        case.expect(case.rt.to_numpy(result).dtype.name == wanted, f"the mean of {dtype} is not {wanted}")
        rtol = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-23, "float64": 2**-52}[wanted]
        case.close(result, inputs.astype(np.float64).mean(0), dtype, rtol=rtol, atol=0)
    large = np.full(3, 40000, np.float16)
    case.collective(lambda t: case.rt.all_reduce(t, op="mean"), case.rt.tensor(large), large, "overflow")


def check_64_bit_values_stay_exact(case: Case) -> None:
    rt = case.rt
    ranks = np.arange(rt.world_size)[:, None]
    signed, unsigned = 2**60 + 1 + ranks, (2**63 - 1 + ranks.astype(np.uint64))
    floats = 1 + 2.0**-45 * (1 + ranks)
    _expect_sums(case, [signed, floats])
    case.collective(lambda t: rt.all_reduce(t, op="max"), case.mine(unsigned), unsigned.max(0))
    case.collective(lambda t: rt.all_reduce(t, op="min"), case.mine(unsigned), unsigned.min(0))


def check_nan_and_infinity_come_through(case: Case) -> None:
    size = case.rt.world_size
    inputs = np.concatenate([np.where(np.eye(size), x, 1.0) for x in (np.nan, np.inf, -np.inf)], 1)
    for dtype in ("float32", "bfloat16"):
        tensor = case.mine(inputs.astype(numpy_dtype(dtype)))
        for op in ("sum", "min", "max"):
            case.close(case.rt.all_reduce(tensor, op=op), getattr(np, op)(inputs, 0), f"{op} of {dtype}")


def check_nests_keep_their_structure(case: Case) -> None:
    rt = case.rt
    pair = collections.namedtuple("pair", "left right")
    one, two = rt.tensor(np.float32(1)), rt.tensor(np.full(2, 2, np.float32))
    items = [("b", [two, None, (one,)]), ("a", pair(one, {})), (3, two)]
    tree = dict(reversed(items) if rt.rank % 2 else items)  # Ranks fill the dict in different orders.
    result, size = rt.all_reduce(tree), np.float32(rt.world_size)
    case.expect(list(result) == list(tree))
    case.expect(result["b"][1] is None and type(result["b"][2]) is tuple and type(result["a"]) is pair)
    case.equal([result["a"].left, result["b"][0]], [size, np.full(2, 2 * size, np.float32)])
    empties: list[object] = [None, {}, [], ((), [None])]
    for empty in empties:
        case.expect(rt.all_reduce(empty) == empty)


def check_scalars_and_empty_tensors(case: Case) -> None:
    shapes = (), (0,), (2, 0, 3)
    _expect_sums(case, [case.per_rank(shape, dtype) for shape in shapes for dtype in ("float16", "int32")])


def check_host_values_come_back_as_host_values(case: Case) -> None:
    size = case.rt.world_size
    number, count, array = case.rt.all_reduce([0.1, 2, np.arange(3)])
    case.expect(type(number) is float and abs(number - 0.1 * size) < 1e-15)
    case.expect(type(count) is int and count == 2 * size)
    case.expect(isinstance(array, np.ndarray) and array.tolist() == [0, size, 2 * size])


def check_one_rank_may_pass_host_values_where_others_pass_tensors(case: Case) -> None:
    rt, inputs = case.rt, case.per_rank((4, 3))
    for inplace in (False, True):
        own = (np.array if rt.rank == 0 else rt.tensor)(inputs[rt.rank])
        tree = {"b": own, "a": [None, case.mine(inputs[:, 0, 0])]}
        expected = {"b": inputs.max(0), "a": [None, inputs[:, 0, 0].max()]}
        case.equal(rt.all_reduce(tree, "max", inplace=inplace), expected)
        case.equal(rt.all_reduce(own, "max", inplace=inplace), expected["b"])


def check_results_outlive_later_ones_of_their_size(case: Case) -> None:
    rt, total = case.rt, case.rt.world_size
    results = [rt.all_reduce(rt.tensor(np.full(70_000, turn, np.float32))) for turn in range(2)]
    part = results.pop()[16:]
    for turn in range(2, 5):
        case.equal(rt.all_reduce(rt.tensor(np.full(70_000, turn, np.float32)))[0], np.float32(turn * total))
    case.equal([results[0], part], [np.zeros(70_000, np.float32), np.full(69_984, total, np.float32)])


def check_tensor_takes_the_frameworks_own_tensors(case: Case) -> None:
    values = case.random((3,), "bfloat16")
    case.equal(case.rt.tensor(case.rt.tensor(values)), values)


def check_many_tensors_of_many_sizes(case: Case) -> None:
    sizes = [*case.rng.integers(1, 3000, 30), 65535, 65536, 65537, 300_001, 1_200_007]
    inputs = [case.per_rank((size,), "float32" if i % 5 else "int32") for i, size in enumerate(sizes)]
    _expect_sums(case, inputs)


def check_results_are_the_same_bits_everywhere_and_every_time(case: Case) -> None:
    rt = case.rt
    for size in (33, 200_003):
        scales = 10.0 ** case.rng.integers(-3, 4, (rt.world_size, size))
        inputs = (case.rng.normal(size=scales.shape) * scales).astype(np.float32)
        for algorithm in ("auto", "native"):
            first, second = (rt.all_reduce(case.mine(inputs), algorithm=algorithm) for _ in range(2))
            case.close(first, inputs.astype(np.float64).sum(0), algorithm, atol=2e-3)
            case.equal(rt.broadcast(first), first, f"{algorithm}: ranks differ")
            case.equal(second, first, f"{algorithm}: runs differ")


def check_views(case: Case) -> None:
    rt, ops = case.rt, case.rt.backend.ops
    inputs = case.per_rank((4, 6))
    total, tensor = inputs.sum(0), case.mine(inputs)
    views = [tensor[:, ::2], ops.transpose(tensor, (1, 0)), ops.xp.broadcast_to(tensor[0], (3, 6))]
    case.equal(rt.all_reduce(views), [total[:, ::2], total.T, np.broadcast_to(total[0], (3, 6))])


def check_in_place(case: Case) -> None:
    rt, ops = case.rt, case.rt.backend.ops
    inputs = case.per_rank((4, 6))
    whole, strided, twice = case.mine(inputs), case.mine(inputs), case.mine(inputs)
    results = rt.all_reduce([whole, strided[:, ::2]], inplace=True)
    case.equal(results, [inputs.sum(0), inputs.sum(0)[:, ::2]])
    case.equal(rt.all_reduce([twice, twice], inplace=True), [inputs.sum(0)] * 2, "a tensor given twice")
    if ops.writable_range(whole) is not None:
        expected = inputs[rt.rank].copy()
        expected[:, ::2] = inputs.sum(0)[:, ::2]
        case.expect(results[0] is whole)
        case.equal(strided, expected, "a strided view")
        with case.raises(ArgumentError, "in place"):
            rt.all_reduce(ops.xp.broadcast_to(whole[0], (3, 6)), inplace=True)
    with case.raises(ArgumentError, "int32 and its mean is float32"):
        rt.all_reduce(rt.tensor(np.ones(2, np.int32)), op="mean", inplace=True)


def check_weighted_mean(case: Case) -> None:
    rt = case.rt
    weights = np.array([1, 3, 0, 2][: rt.world_size] + [1] * (rt.world_size - 4), np.float32)
    inputs = case.per_rank((5,))
    expected = np.average(inputs, 0, weights)
    inputs[weights == 0] = np.nan
    for op, weight in (("mean", float(weights[rt.rank])), (None, case.mine(weights))):
        case.close(rt.all_reduce(case.mine(inputs), op, weight=weight), expected, atol=1e-6)
    case.equal(rt.all_reduce(case.mine(inputs), weight=0), np.zeros(5, np.float32))


def check_compression_neither_overflows_nor_underflows(case: Case) -> None:
    rt = case.rt
    lone = 1e5 if rt.rank == 0 else 0.0
    values = [[40000], [lone], [2.0**-24], [1e-30], [0], [1e30, np.inf if rt.rank == 0 else 1, np.nan]]
    tree = [rt.tensor(np.array(value, np.float32)) for value in values]
    values[1], values[-1] = [1e5 / rt.world_size], [1e30, np.inf, np.nan]
    means = list(map(np.array, values))
    for compression, rtol in (("fp16", 2**-9), ("bf16", 2**-6)):
        results = rt.all_reduce(tree, op="mean", compression=compression)
        case.close(results, means, compression, rtol=rtol, atol=0)
        case.equal(results[2], np.array([2.0**-24], np.float32), compression)


def check_compression_rounds_floats_and_leaves_integers(case: Case) -> None:
    rt = case.rt
    integers = 2**20 + case.per_rank((3,), "int32")
    # No multiple of this is a round number, as three thirds are.
    inexact = [rt.tensor(np.full(4, 1 / np.pi, dtype)) for dtype in (np.float32, np.float64)]
    for compression, rtol in (("fp16", 2**-9), ("bf16", 2**-6)):
        for run in collective_modes(case, functools.partial(rt.all_reduce, compression=compression)):
            *floats, count = run([*inexact, case.mine(integers)])
            case.equal(count, integers.sum(0, dtype=np.int32))
            case.close(floats, [np.full(4, rt.world_size / np.pi)] * 2, compression, rtol=rtol)
            case.expect([rt.to_numpy(t).dtype for t in floats] == [np.float32, np.float64])
            case.expect(abs(rt.to_numpy(floats[0])[0] / rt.world_size - 1 / np.pi) > 1e-6, "not rounded")


def check_bad_arguments_fail_before_any_communication(case: Case) -> None:
    rt = case.rt
    tensor = rt.tensor(np.ones(2, np.float32))
    loop: list[object] = []
    loop.append(loop)
    # Only one rank makes the bad calls, so any traffic from them would break the all-reduce at the end.
    for tree, options, pattern in [
        (tensor, {"op": "meen"}, "Did you mean 'mean'"),
        (tensor, {"algorithm": "nativ"}, "Did you mean 'native'"),
        (tensor, {"compression": "int8"}, "fp16, bf16"),
        (tensor, {"op": "max", "compression": "fp16"}, "sums and means"),
        (tensor, {"op": "sum", "weight": 1}, "op='mean'"),
        (tensor, {"weight": -1}, "0 or more"),
        ({"fine": tensor, "name": ["text"]}, {}, r"\['name'\]\[0\] is a str"),
        (np.ones(2, np.complex64), {}, "complex64"),
        (loop, {}, "100 levels"),
    ] * (rt.rank == 0):
        with case.raises(ArgumentError, pattern):
            rt.all_reduce(tree, **options)  # type: ignore[arg-type]
    case.equal(rt.all_reduce(tensor), np.full(2, rt.world_size, np.float32))
