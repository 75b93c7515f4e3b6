"""Sharding, resharding and gathering: which elements end up on which device."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from distcore.errors import ArgumentError, ShardingError
from distcore.sharding import Mesh, ShardingSpec, Tiled, default_mesh, dim_prefix, manual_axes
from distcore.testing import Case
from distcore.testing.fixtures import draws, expect_gradients, grid, random_array, random_mesh, random_spec

_DTYPES = ("float32", "int32", "bfloat16", "bool", "float32", "float64", "float16", "int64", "uint8")


def check_every_device_gets_its_part(case: Case) -> None:
    rt = case.rt
    for draw in draws(case, 30):
        array = random_array(case, _DTYPES[draw % len(_DTYPES)])
        spec = random_spec(case, random_mesh(case, shuffled=draw % 2 == 1), array.ndim)
        tensor = rt.shard(rt.tensor(array) if draw % 7 == 3 else array, spec)
        case.placed(tensor, array, spec)
        case.expect(rt.spec_of(tensor) == spec, f"{rt.spec_of(tensor)} is not {spec}")
        case.equal(rt.gather(tensor), array, "gathered")
        case.placed(rt.from_local_shards(rt.local_shards(tensor), spec), array, spec, "assembled")


def check_reshard_there_and_back(case: Case) -> None:
    rt = case.rt
    for draw in draws(case, 20):
        array = random_array(case, _DTYPES[draw % len(_DTYPES)])
        mesh = random_mesh(case, shuffled=draw % 3 == 0)
        source, target = (random_spec(case, mesh, array.ndim) for _ in range(2))
        moved = rt.reshard(rt.shard(array, source), target)
        case.placed(moved, array, target, f"from {source.dims}")
        case.placed(rt.reshard(moved, source), array, source, f"from {target.dims}")


def check_reshard_between_meshes(case: Case) -> None:
    rt = case.rt
    for draw in draws(case, 8):
        array = random_array(case)
        source, target = (random_spec(case, random_mesh(case, shuffled=draw > k), array.ndim) for k in (0, 1))
        case.placed(rt.reshard(rt.shard(array, source), target), array, target, f"from {source}")


def check_reshard_is_traceable_and_differentiable(case: Case) -> None:
    rt = case.rt
    for draw in draws(case, 8):
        array = random_array(case)
        mesh = random_mesh(case, shuffled=draw % 4 == 0)
        source = random_spec(case, mesh, array.ndim)
        target = random_spec(case, random_mesh(case) if draw % 4 == 3 else mesh, array.ndim)
        tensor, weights = rt.shard(array, source), case.random(array.shape)
        told = draw % 2 == 1
        move = functools.partial(rt.reshard, spec=target, source=source if told else None)
        note = f"{array.shape} from {source} to {target}, source {'given' if told else 'not given'}"
        for run in case.modes(move):
            case.placed(run(tensor), array, target, note)
        expect_gradients(case, move, [tensor], target, weights, [weights], note)


def check_the_order_of_axes_on_a_dimension_matters(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    forward, backward = ShardingSpec(mesh, [("x", "y")]), ShardingSpec(mesh, [("y", "x")])
    for array in (np.arange(5, dtype=np.int32), np.arange(2 * mesh.size, dtype=np.int32)):
        tensor = rt.shard(array, forward)
        case.placed(tensor, array, forward)
        case.placed(moved := rt.reshard(tensor, backward), array, backward)
        case.placed(rt.reshard(moved, forward), array, forward)


def check_a_mean_leaves_the_padding_out(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    array = np.arange(12, dtype=np.float32).reshape(3, 4)
    for dims in (["x"], [("y", "x")], ["y", "x"]):
        tensor = rt.shard(array, ShardingSpec(mesh, dims))
        case.close(rt.mean(tensor), 5.5, str(dims))
        case.close(rt.mean(tensor, np.array([0, 1, 3])), 8.5, str(dims))
    case.close(rt.mean(rt.shard(array[:1], ShardingSpec(mesh, ["x"]))), 1.5, "with empty shards")
    case.close(rt.mean(rt.shard(array[:0], ShardingSpec(mesh, ["x"]))), 0.0, "of nothing")
    rows, scalar = rt.shard(array, ShardingSpec(mesh, ["x"])), ShardingSpec(mesh, [])
    expect_gradients(case, rt.mean, [rows], scalar, np.array(1, np.float32), [np.full((3, 4), 1 / 12)])


def check_assembling_uneven_shards(case: Case) -> None:
    rt, count = case.rt, len(case.rt.devices)
    spec = ShardingSpec(rt.mesh(x=-1), ["x"])
    array = np.arange(2 * (3 * count - (2 if count > 2 else 1)), dtype=np.float32).reshape(-1, 2)
    shards = [rt.tensor(array[3 * device.id : 3 * device.id + 3]) for device in rt.local_devices]
    case.equal(rt.from_local_shards(shards, spec), array)
    case.equal(rt.from_local_shards(shards, spec, array.shape), array)
    if count > 1:
        with case.raises(ShardingError, r"sizes .1, 3"):
            rt.from_local_shards([np.ones(3 if device.id else 1) for device in rt.local_devices], spec)
    with case.raises(ShardingError, "Give one for each"):
        rt.from_local_shards(shards * (2 if rt.rank == 0 else 1), spec)


def check_untile_gives_a_native_tensor(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    array = case.random((7, 4))
    for dims in (["x", "y"], [None, ("y", "x")]):
        spec = ShardingSpec(mesh, dims)
        for run in case.modes(rt.untile):
            tree = run({"w": rt.shard(array, spec)})
            case.expect(not isinstance(tree["w"], Tiled) and tuple(tree["w"].shape) == array.shape)
            case.equal(tree["w"] * 2, array * 2)
        expect_gradients(case, rt.untile, [rt.shard(array, spec)], spec, array, [array], str(dims))


def check_a_mesh_of_some_devices(case: Case) -> None:
    rt = case.rt
    mesh = Mesh({"x": min(2, len(rt.devices))}, [device.id for device in rt.devices[::-1][:2]])
    array = case.random((3, 4))
    rows, columns = ShardingSpec(mesh, ["x"]), ShardingSpec(mesh, [None, "x"])
    moved = rt.reshard(rt.shard(array, rows), columns)
    case.placed(moved, array, columns)
    case.equal(moved, array)
    if len(rt.devices) > 2:
        with case.raises(ShardingError, "other devices"):
            rt.reshard(moved, ShardingSpec(grid(case), ["x"]))


def check_special_meshes(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    array = case.random((8, 2))
    tensor = rt.shard(array, ShardingSpec(mesh, ["x", "y"]))
    for other in (mesh.zigzag("x"), mesh.host_mesh(), mesh.transpose(["y", "x"])):
        spec = ShardingSpec(other, ["x", "y"])
        case.placed(rt.reshard(tensor, spec), array, spec)
    spec = ShardingSpec(mesh.per_host_mesh(rt.devices), ["x"])
    case.placed(rt.shard(array, spec), array, spec)


def check_a_mesh_is_registered_once(case: Case) -> None:
    rt = case.rt
    mesh = Mesh({"once": len(rt.devices)}, name="registered")
    with ThreadPoolExecutor(4) as pool:
        natives = list(pool.map(rt.to_native, [mesh] * 4))
    case.expect(all(native is natives[0] for native in natives))
    case.expect(rt.from_native(natives[0]) == mesh)
    spec = ShardingSpec(grid(case), ["y", None, "x"])
    case.expect(rt.from_native(rt.to_native(spec)) == spec)


def check_annotations(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    array = case.random((mesh.size, 6))
    tensor = rt.tensor(array)
    case.expect(rt.split(tensor, 0, 1) is tensor and rt.mesh_split(tensor, mesh, [-1, -1]) is tensor)
    case.placed(rt.replicate(tensor, mesh), array, ShardingSpec(mesh, []))
    if mesh.size == 1:
        return
    case.placed(rt.split(tensor, 0, mesh.size), array, ShardingSpec(Mesh({"split": mesh.size}), ["split"]))
    spec = ShardingSpec(mesh, ["y", "x"])
    whole = rt.replicate(array, mesh)
    for run in case.modes(lambda t: rt.mesh_split(t, mesh, [1, 0])):
        case.placed(run(whole), array, spec)
    with dim_prefix("y"):
        case.placed(rt.mesh_split(tensor, mesh, ["x"]), array, spec)
    with manual_axes("x"), case.raises(ShardingError, "manual"):
        rt.mesh_split(tensor, mesh, ["x", -1])
    with default_mesh(mesh.zigzag("x")):
        case.expect(rt.spec_of(rt.replicate(array)).mesh == mesh.zigzag("x"))
    columns = rt.shard(array, ShardingSpec(mesh, [None, "y"]))
    eager, *traced = case.modes(lambda t: rt.mesh_split(t, mesh, [0, -1], unspecified_dims=[1]))
    case.placed(eager(columns), array, ShardingSpec(mesh, ["x", "y"]))
    for run in traced:  # The compiler may choose how to split the columns.
        case.equal(result := run(columns), array)
        case.expect(rt.spec_of(result).axes_of(0) == ("x",))
    case.placed(rt.mesh_split(tensor, mesh, [1, 0], use_sharding_op=False), array, spec)
    case.equal(rt.local_shards(tensor), [array], "an ordinary tensor was changed")


def check_reshape_dim(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    array = case.random((3, 24))
    case.equal(rt.reshape_dim(rt.tensor(array), -1, 4), array.reshape(3, 4, 6))
    for segments, dims in ((8, ["y", "x"]), (3, [None, ("y", "x")])):
        tensor, wanted = rt.shard(array, ShardingSpec(mesh, dims)), array.reshape(3, segments, -1)
        case.placed(rt.reshape_dim(tensor, 1, segments), wanted, ShardingSpec(mesh, dims))
        for run in case.modes(functools.partial(rt.reshape_dim, dim=1, segments=segments))[1:]:
            case.equal(run(tensor), wanted)


def check_bad_layouts_fail_before_any_communication(case: Case) -> None:
    rt, mesh = case.rt, grid(case)
    array, count = np.ones((4, 2), np.float32), mesh.size
    tensor = rt.shard(array, ShardingSpec(mesh, ["x"]))
    if rt.rank == 0:  # Any traffic from these would break the gather at the end.
        with case.raises(ShardingError, r"weights, of shape \(4, 2\), has 2 dimensions.*3 entries"):
            rt.reshard(tensor, ShardingSpec(mesh, ["x", None, "y"]), name="weights")
        with case.raises(ShardingError, rf"shape \(4, 2\).*needs device {count}, but the job has {count}"):
            rt.shard(array, ShardingSpec(Mesh({"x": count + 1}), ["x"]))
        with case.raises(ShardingError, "no axis 'z'"):
            rt.mesh_split(tensor, mesh, ["z", -1])
        with case.raises(ShardingError, "ShardingSpec"):
            rt.shard(array, ("x", None))  # type: ignore[arg-type]
        with case.raises(ArgumentError, "generator, not a tensor"):
            rt.gather(each for each in [tensor])
        if mesh.size > 1:
            with case.raises(ArgumentError, "global tensor.*rt.manual"):
                rt.all_reduce(tensor)
        if rt.world_size > 1:
            with case.raises(ShardingError, "only part.*rt.gather"):
                rt.to_numpy(tensor)
    for run in case.modes(rt.spec_of)[1:]:
        with case.raises(ShardingError, "traced"):
            run(tensor)
    case.equal(tensor, array)
