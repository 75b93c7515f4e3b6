"""Checks of `check_replicas` that hold on every backend, in a job of four devices."""

import itertools

import numpy as np

import distcore as dc
from distcore.replicas import DriftError, check_replicas


def drift_of(rt, state, **options):
    try:
        check_replicas(rt, state, **options)
    except DriftError as error:
        return error.ranks
    return {}


def check_one_bit_of_an_ordinary_tensor_is_found(case):
    rt, last = case.rt, case.rt.world_size - 1
    for dtype in ("float32", "bfloat16", "int32", "bool"):
        array = case.random((3, 5), dtype)
        state = {"same": rt.tensor(array), "empty": rt.tensor(array[:0]), "step": 3, "none": None}
        case.expect(drift_of(rt, state) == {}, dtype)
        array.view(np.uint8)[-1, -1] ^= rt.rank == last
        found = drift_of(rt, state | {"nest": [state["same"], rt.tensor(array)]})
        case.expect(found == ({"nest.1": (last,)} if last else {}), f"{dtype}: {found}")


def check_nan_equals_itself_and_what_may_differ_is_left_out(case):
    rt = case.rt
    state = {
        "nan": rt.tensor(np.float32([np.nan])),
        "rng": np.random.default_rng(rt.rank),
        "own": {"rank": rt.rank, "rows": np.arange(rt.rank)},
    }
    case.expect(drift_of(rt, state, ignore="own") == {})
    case.expect(set(drift_of(rt, state)) == ({"own.rank", "own.rows"} if rt.world_size > 1 else set()))


def check_the_majority_decides_and_a_missing_name_counts(case):
    rt = case.rt
    if rt.world_size > 2:
        with case.raises(DriftError, r"1 of 2 .*'rate': rank 0 differs from ranks 1, 2"):
            check_replicas(rt, {"rate": 0.1 if rt.rank else 0.2, "step": 1})
        with case.raises(DriftError, r"Only some ranks have.*'extra': rank 1 differs"):
            check_replicas(rt, {"step": 1} | ({"extra": 2} if rt.rank == 1 else {}))
    with case.raises(dc.ArgumentError, "'thing'"):
        check_replicas(rt, {"thing": object() if rt.rank == 0 else 1})


def check_only_copies_along_unused_axes_are_compared(case):
    rt, mesh = case.rt, dc.Mesh({"a": 2, "b": 2})
    layouts = [(None, None), ("a", None), (None, "b"), ("a", "b"), (("b", "a"), None)]
    for dims, shape in itertools.product(layouts, [(4, 6), (5, 3)]):
        spec, array = dc.ShardingSpec(mesh, dims), case.random(shape)
        case.expect(drift_of(rt, {"x": rt.shard(array, spec)}) == {}, f"{dims} {shape}")
        shards = [array[spec.slices(shape, device.id)] + (device.id == 3) for device in rt.local_devices]
        found = drift_of(
            rt, {"x": rt.from_local_shards(list(map(rt.tensor, shards)), spec, shape, check_replicas=False)}
        )
        expected = {"x": (rt.devices[3].rank,)} if len(spec.used_axes) < 2 else {}
        case.expect(found == expected, f"{dims} {shape}: {found}")
