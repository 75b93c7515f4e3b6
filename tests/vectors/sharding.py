"""The mesh and sharding families: how distcore answers each, and what is right where upstream is wrong."""

import contextlib
import warnings

import numpy as np

from distcore import sharding
from distcore.sharding import Mesh, OpSharding, ShardingSpec

NO_SPEC = {"mapping": None, "device_mesh": None, "uneven_padding": None, "is_replicated": True}


@contextlib.contextmanager
def scopes(given):
    with contextlib.ExitStack() as stack:
        for axis in given.get("prefix", ()):
            stack.enter_context(sharding.dim_prefix(axis))
        for axis in given.get("manual", ()):
            stack.enter_context(sharding.manual_axes(axis))
        yield


def named(shape):
    return {f"axis{position}": size for position, size in enumerate(shape)}


def mesh_of(given):
    return None if given["device_mesh"] is None else Mesh.from_array(given["device_mesh"])


def zigzag(given):
    return mesh_of(given).zigzag(given["mesh_dim"]).array.tolist()


def non_pod_2d_mesh(given):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        mesh = Mesh.non_pod_2d(named(given["device_mesh_shape"]), given["physical_mesh_shape"])
    return mesh.array.tolist()


def reshape_dim(given):
    return sharding.reshape_dim_shape(given["shape"], given["dim"], given["segments"]) or given["shape"]


def shard_shape_and_padding(given):
    mesh, shape = Mesh(named(given["mesh_shape"])), given["full_shape"]
    spec = ShardingSpec.from_mapping(mesh, given["mapping"])
    shards = {device: np.empty(shape)[spec.slices(shape, device)].shape for device in mesh.device_ids}
    return {
        "shard_shape": spec.shard_shape(shape),
        "uneven_padding": spec.padding(shape),
        "is_replicated": spec.is_replicated,
        "full_shape_from_shard": spec.full_shape(shards),
        "mesh_dim_to_tensor_dim": sorted(
            (axis, dim) for dim, axis in enumerate(spec.to_mapping()) if axis >= 0
        ),
    }


def spec_dim_edits(given):
    spec = ShardingSpec.from_mapping(Mesh(named(given["mesh_shape"])), given["mapping"])
    shape, argument = given["full_shape"], given["argument"]
    if given["operation"] == "AddLeadingDims":
        spec, shape = spec.add_leading_dims(argument), [1] * argument + shape
    elif given["operation"] == "RemoveLeadingDims":
        spec, shape = spec.remove_leading_dims(argument), shape[argument:]
    else:
        spec, shape = spec.remove_dim(argument), np.delete(shape, argument)
    return {
        "mapping": spec.to_mapping(),
        "uneven_padding": spec.padding(shape),
        "is_replicated": spec.is_replicated,
    }


def mesh_split_sharding(given):
    with scopes(given):
        spec = ShardingSpec.from_mapping(mesh_of(given), given["mapping"])
        return OpSharding.from_spec(spec, always_tiled=True).to_dict()


def annotations(given):
    shape, unspecified = given["shape"], given.get("unspecified_dims")
    with scopes(given):
        if given["function"] == "Split":
            dim, count = given["split_dimension"], given["num_devices"]
            spec = sharding.split_spec(shape, dim, count, input_shape=given.get("input_shape"))
        elif given["function"] == "Replicate":
            spec = sharding.replicate_spec(shape, Mesh({"all": 2}))
        else:
            mapping = given["tensor_split_dims_mapping"]
            spec = sharding.mesh_split_spec(shape, mesh_of(given), mapping, unspecified_dims=unspecified)
        if spec is None:
            return "no annotation"
        result = OpSharding.from_spec(spec).to_dict()
    if unspecified:
        result["unspecified_dims"] = sharding.check_unspecified_dims(shape, unspecified)
    return result


def spec_to_op_sharding(given):
    mesh, mapping = mesh_of(given), given["mapping"]
    with scopes(given):
        spec = None if mesh is None or mapping is None else ShardingSpec.from_mapping(mesh, mapping)
        return OpSharding.from_spec(spec).to_dict()


def read_op_sharding(given):
    spec = given["op_sharding"] and OpSharding.from_proto(given["op_sharding"]).to_spec()
    if spec is None:
        return NO_SPEC
    with scopes(given):
        mapping = spec.to_mapping()
    prefixed = len(spec.dims) - len(mapping)
    return {
        "mapping": mapping,
        "device_mesh": spec.mesh.array.tolist(),
        "uneven_padding": spec.padding(given["shape"])[prefixed:] if "shape" in given else None,
        "is_replicated": spec.remove_leading_dims(prefixed).is_replicated,
    }


RUNNERS = {
    "zigzag": zigzag,
    "non_pod_2d_mesh": non_pod_2d_mesh,
    "reshape_dim": reshape_dim,
    "shard_shape_and_padding": shard_shape_and_padding,
    "spec_dim_edits": spec_dim_edits,
    "mesh_split_sharding": mesh_split_sharding,
    "annotations": annotations,
    "spec_to_op_sharding": spec_to_op_sharding,
    "spec_from_op_sharding": read_op_sharding,
    "var_sharding": read_op_sharding,
}

# The corrections are oracles: they use NumPy alone.


def right_reshape(given):
    pieces = np.split(np.empty(given["shape"]), given["segments"], given["dim"])
    return list(np.stack(pieces, given["dim"] % len(given["shape"])).shape)


def right_single_core_order(given):
    rows = np.arange(np.prod(given["physical_mesh_shape"])).reshape(given["device_mesh_shape"]).tolist()
    return rows[::2] + rows[1::2][::-1]


def right_op_sharding(given):
    ids = np.array(given["device_mesh"])
    mapping, manual = given.get("prefix", []) + given["mapping"], given.get("manual", [])
    placed = [axis for axis in mapping + manual if axis >= 0]
    tiles = [ids.shape[axis] if axis >= 0 else 1 for axis in mapping + manual]
    copies = [ids.size // int(np.prod(tiles))] if len(placed) < ids.ndim else []
    return {
        "type": "OTHER",
        "tile_assignment_dimensions": tiles + copies,
        "tile_assignment_devices": np.moveaxis(ids, placed, range(len(placed))).ravel().tolist(),
        "replicate_on_last_tile_dim": bool(copies) and not manual,
        "last_tile_dims": ["MANUAL"] * len(manual) + ["REPLICATED"] * len(copies) if manual else [],
    }


def right_spec(given):
    op = given["op_sharding"]
    if op["type"] != "OTHER":
        return NO_SPEC
    tiles, ids = op["tile_assignment_dimensions"], op.get("tile_assignment_devices")
    if not ids:
        ids = np.arange(np.prod(tiles)).reshape(op["iota_reshape_dims"]).transpose(op["iota_transpose_perm"])
    subgroups = len(op.get("last_tile_dims", [])) + op.get("replicate_on_last_tile_dim", False)
    mapping = list(range(len(given.get("prefix", [])), len(tiles) - subgroups))
    return {
        "mapping": mapping,
        "device_mesh": np.reshape(ids, tiles).tolist(),
        "uneven_padding": [-given["shape"][dim] % tiles[dim] for dim in mapping]
        if "shape" in given
        else None,
        "is_replicated": all(tiles[dim] == 1 for dim in mapping),
    }


CORRECTIONS = {
    "reshape_dim": right_reshape,
    "non_pod_2d_mesh": right_single_core_order,
    "spec_to_op_sharding": right_op_sharding,
    "spec_from_op_sharding": right_spec,
    "var_sharding": right_spec,
}
