import random
from types import SimpleNamespace

import pytest

from distcore.errors import ShardingError
from distcore.sharding import Mesh, OpSharding, ShardingSpec, manual_axes

from .samples import placement, random_spec

PAIR = {"type": "OTHER", "tile_assignment_dimensions": [2], "tile_assignment_devices": [0, 1]}
IOTA = {
    "type": "OTHER",
    "tile_assignment_dimensions": [2],
    "iota_reshape_dims": [2],
    "iota_transpose_perm": [0],
}


def test_round_trips_keep_the_placement():
    for seed in range(200):
        spec = random_spec(seed)
        shape = (7,) * len(spec.dims)
        op = OpSharding.from_spec(spec, always_tiled=True)
        logical = OpSharding.from_spec(spec, logical_ids=True)
        for back in (op.to_spec(), op.to_spec(spec.mesh), logical.to_spec(spec.mesh, logical_ids=True)):
            assert placement(back, shape) == placement(spec, shape)
        for value in (op, logical):
            for iota in (False, True):
                assert OpSharding.from_bytes(value.to_bytes(iota=iota)) == value
                assert OpSharding.from_proto(value.to_dict(iota=iota)) == value
        assert "tile_assignment_devices" not in logical.to_dict(iota=True)


def test_any_object_with_the_fields_is_read():
    assert OpSharding.from_proto(SimpleNamespace(**IOTA)) == OpSharding.from_proto(PAIR)


def test_an_iota_list_keeps_a_large_mesh_short():
    spec = ShardingSpec(Mesh({"a": 64, "b": 8, "c": 8}), [("c", "a")])
    data = OpSharding.from_spec(spec).to_bytes(iota=True)
    assert len(data) < 32
    assert OpSharding.from_bytes(data).to_spec(spec.mesh) == spec


def test_manual_subgroups_are_not_dimensions():
    spec = ShardingSpec(Mesh({"a": 2, "b": 2, "c": 2}), ["c"])
    with manual_axes("b"):
        op = OpSharding.from_spec(spec)
    assert op.to_dict()["last_tile_dims"] == ["MANUAL", "REPLICATED"]
    assert op.to_spec(spec.mesh).dims == ("c",)


def test_shardings_without_tiles_read_as_replicated():
    mesh = Mesh({"a": 4})
    for op in (OpSharding(), OpSharding.maximal(3), OpSharding("MANUAL")):
        assert OpSharding.from_bytes(op.to_bytes()) == op
        assert op.to_spec() is None
        assert op.to_spec(mesh) == ShardingSpec.replicated(mesh)


def test_a_mesh_that_cannot_express_the_placement_is_refused():
    with pytest.raises(ShardingError, match="No axes of"):
        OpSharding("OTHER", [2, 2], range(4)).to_spec(Mesh({"a": 4}))
    with pytest.raises(ShardingError, match="logical_ids=True"):
        OpSharding.from_proto(PAIR).to_spec(Mesh({"a": 2}, [4, 5]))


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        ("OTHER", "Expected an OpSharding"),
        ({"type": "TUPLE"}, "does not place one tensor"),
        ({"type": "MAXIMAL"}, "names one device"),
        ({"tipe": "OTHER"}, "Did you mean 'type'"),
        ({"tuple_shardings": [PAIR]}, "uses tuple_shardings"),
        (PAIR | {"tile_assignment_dimensions": [3]}, "multiply to its 2 devices"),
        (PAIR | {"tile_assignment_devices": [1, 1]}, "more than once"),
        (PAIR | {"last_tile_dims": ["MAXIMAL"]}, "MANUAL or REPLICATED"),
        (PAIR | {"last_tile_dims": ["MANUAL"] * 2}, "at most the 1 tile"),
        (PAIR | {"last_tile_dims": ["MANUAL"], "replicate_on_last_tile_dim": True}, "not both"),
        (PAIR | IOTA, "not both"),
        (IOTA | {"iota_transpose_perm": [1]}, "must reorder"),
        (IOTA | {"iota_reshape_dims": [2**40]}, "at most"),
    ],
)
def test_bad_messages_are_refused(proto, message):
    with pytest.raises(ShardingError, match=message):
        OpSharding.from_proto(proto)


@pytest.mark.parametrize(
    "data",
    [b"\x08", b"\x22\x05\x00", b"\x08" + b"\xff" * 11, b"not a proto", b"\x0a\x00", b"\x72\x00", "text"],
)
def test_bad_bytes_are_refused(data):
    with pytest.raises(ShardingError, match="OpSharding"):
        OpSharding.from_bytes(data)


def test_damaged_bytes_give_a_sharding_or_a_clear_error():
    rng = random.Random(0)
    refused = 0
    for seed in range(1000):
        op = OpSharding.from_spec(random_spec(seed), logical_ids=True, always_tiled=True)
        data = bytearray(op.to_bytes(iota=seed % 2))
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            OpSharding.from_bytes(data).to_spec()
        except ShardingError:
            refused += 1
    assert refused > 500
