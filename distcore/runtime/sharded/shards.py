"""Taking a sharded value apart into ordinary tensors, and putting one together from them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from distcore import collectives
from distcore.allreduce.transports import Auto
from distcore.collectives.operands import Operands
from distcore.control.checks.description import LEAF, describe
from distcore.control.store import Reduce
from distcore.errors import ShardingError
from distcore.runtime.sharded import guards
from distcore.runtime.sharded.layouts import ShardLayouts
from distcore.runtime.sharded.placing import Placer
from distcore.sharding import ShardingSpec
from distcore.sharding.tiled import Tiling
from distcore.tensors import Tensor
from distcore.tensors.dtypes import numpy_dtype


def read_layout(layouts: ShardLayouts, value: Any, call: str) -> tuple[Tensor, Tiling | None]:
    """Unpack a value for a call that works only outside traced code."""
    value = layouts.ops.own_rows(value) if layouts.ops.is_tensor(value) else value
    native, tiling = layouts.unpack(layouts.admit(value, f"{call}: the value"))
    if layouts.is_traced(native):
        raise ShardingError(
            f"{call} does not work on a traced tensor. Call it outside, or use rt.manual inside."
        )
    return native, tiling


def local_shards(layouts: ShardLayouts, value: Any) -> list[Tensor]:
    """See `Runtime.local_shards`."""
    ops, backend = layouts.ops, layouts.backend
    native, tiling = read_layout(layouts, value, "local_shards")
    if tiling is None:
        return [native if ops.is_tensor(native) else ops.from_numpy(native)]
    if not backend.local_ids(tiling.spec.mesh):
        return []
    shards = []
    with layouts.exact(native):
        stored = backend.shards(layouts.to_even(native, tiling), tiling.storage_spec)
        for device, shard in zip(backend.local_ids(tiling.spec.mesh), stored, strict=True):
            shard = ops.reshape(shard, tiling.shard_shape) if tiling.folded else shard
            shape = tiling.spec.local_shape(tiling.shape, device)
            shards.append(shard if shape == tiling.shard_shape else shard[tuple(map(slice, shape))])
    return shards


def gather(layouts: ShardLayouts, value: Any, *, alone: bool = False) -> np.ndarray:
    """See `Runtime.gather`. Each distinct shard is sent once, and not at all if every process has it.

    With `alone`, nothing is sent, and a tensor that this process lacks a part of is an error.
    """
    ops, network = layouts.ops, layouts.backend.network
    call = "to_numpy" if alone else "gather"
    value = layouts.admit(
        ops.own_rows(value) if alone and ops.is_tensor(value) else value, f"{call}: the value"
    )
    native, tiling = read_layout(layouts, value, call)
    if tiling is None:
        return ops.to_numpy(native) if ops.is_tensor(native) else np.array(native)
    spec, mesh = tiling.spec, tiling.spec.mesh
    whole = np.empty(tiling.shape, numpy_dtype(layouts.dtype(value)))
    replicas = mesh.groups(spec.unused_axes)
    local = dict(zip(layouts.backend.local_ids(mesh), local_shards(layouts, value), strict=True))
    if alone and not all(any(i in local for i in group) for group in replicas):
        raise ShardingError(
            f"This process has only part of the tensor, which is under {spec!r}. Use rt.gather."
        )
    holders = ({network.devices[i].rank for i in group} for group in replicas)
    if alone or all(len(ranks) == network.world_size for ranks in holders):
        for device in (next(i for i in group if i in local) for group in replicas):
            whole[spec.slices(whole.shape, device)] = ops.to_numpy(local[device])
        return whole
    senders = sorted(map(min, replicas))
    mine = [ops.to_numpy(local[device]).ravel() for device in senders if device in local]
    sent = Operands(ops, "gather", np.concatenate([whole.ravel()[:0], *mine]))
    with network.world().call("gather") as gathering:
        options = ("spec", spec), ("mesh", mesh)
        gathering.adopt(describe("gather", options, LEAF, ((whole.shape, whole.dtype.name),)))
        flat, start = collectives.all_gather(network.world(), sent, Auto(), 0), 0
    for device in senders:
        shape = spec.local_shape(whole.shape, device)
        whole[spec.slices(whole.shape, device)] = flat[start : start + math.prod(shape)].reshape(shape)
        start += math.prod(shape)
    return whole


def check_replicas(layouts: ShardLayouts, value: Any, name: str) -> None:
    """Raise on the ranks of a value's mesh if devices that should hold the same shard do not."""
    tiling = layouts.unpack(value)[1]
    if tiling is None or tiling.spec.mesh.axis_size(tiling.spec.unused_axes) == 1:
        return
    checker = layouts.checker_of(tiling.spec)
    if layouts.backend.local_ids(tiling.spec.mesh) and (checker is None or checker.lanes.checking):
        own = zip(layouts.backend.local_ids(tiling.spec.mesh), local_shards(layouts, value), strict=True)
        checksums = {device: guards.checksum(layouts.ops, shard) for device, shard in own}
        guards.compare_replicas(checker, tiling.spec, checksums, name)


def from_local_shards(
    layouts: Placer,
    reduce: Reduce,
    shards: Any,
    spec: ShardingSpec,
    shape: Sequence[int] | None,
) -> Any:
    """See `Runtime.from_local_shards`."""
    name = "from_local_shards: the tensor"
    if not isinstance(spec, ShardingSpec):
        raise ShardingError(f"{name} needs a dc.ShardingSpec, not a {type(spec).__name__}.")
    layouts.backend.register(spec.mesh)
    ids = layouts.backend.local_ids(spec.mesh)
    pieces = []
    for shard in shards if isinstance(shards, list | tuple) else [shards]:
        piece, tiling = read_layout(layouts, shard, "from_local_shards")
        if tiling is not None and tiling.spec.mesh.size > 1:
            raise ShardingError(
                "from_local_shards takes ordinary tensors, and one of these is sharded already."
            )
        pieces.append(piece)
    shapes = [list(map(int, piece.shape)) for piece in pieces]
    report = [ids, shapes, [layouts.dtype(piece) for piece in pieces]]
    if shape is None:  # Rank 0 checks every rank's shards, so that all refuse together.
        whole = reduce(report, lambda reports: _describe_whole(reports.values(), spec, None))
    else:
        whole = _describe_whole([report], spec, shape)
    if "error" in whole:
        raise ShardingError(whole["error"])
    tiling = layouts.tiling(whole["shape"], spec, name)
    for device, own in zip(ids, map(tuple, shapes), strict=True):
        if own != (wanted := spec.local_shape(tiling.shape, device)):
            raise ShardingError(
                f"Device {device} holds {wanted} of a tensor of shape {tiling.shape} under {spec.dims}, but "
                f"its shard has shape {own}."
            )
    if not ids:
        return layouts.backend.tiled(None, tiling, whole["dtype"])
    with layouts.exact(*pieces):
        return layouts.assemble(pieces, tiling)


def _describe_whole(
    reports: Iterable[Any], spec: ShardingSpec, shape: Sequence[int] | None
) -> dict[str, Any]:
    """Return the shape and dtype of the tensor whose shards some ranks report, or else an error's text."""
    shapes: dict[int, Sequence[int]] = {}
    dtypes: set[str] = set()
    try:
        for devices, their_shapes, their_dtypes in reports:
            if len(devices) != len(their_shapes):
                raise ShardingError(
                    f"from_local_shards got {len(their_shapes)} shards for devices {devices}. "
                    "Give one for each."
                )
            shapes |= dict(zip(devices, their_shapes, strict=True))
            dtypes.update(their_dtypes)
        if len(dtypes) > 1:
            raise ShardingError(
                f"from_local_shards got shards of dtypes {sorted(dtypes)}. Give them one dtype."
            )
        shape = spec.full_shape(shapes) if shape is None else shape
    except ShardingError as error:
        return {"error": str(error)}
    return {"shape": shape, "dtype": next(iter(dtypes), "float32")}
