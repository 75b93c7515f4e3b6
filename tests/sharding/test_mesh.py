import copy
import pickle

import numpy as np
import pytest

from distcore.cluster import Device
from distcore.errors import ShardingError
from distcore.sharding import Mesh

from .samples import random_spec

MESH = Mesh({"a": 2, "b": 3}, [[9, 4, 7], [0, 2, 5]])


def on_hosts(*hosts):
    return [Device(id=rank, rank=rank, index=0, host=host) for rank, host in enumerate(hosts)]


def test_a_mesh_is_a_value():
    same = Mesh({"a": np.int64(2), "b": 3}, np.array([9, 4, 7, 0, 2, 5], np.uint8))
    assert len({MESH, same, copy.deepcopy(MESH), pickle.loads(pickle.dumps(MESH))}) == 1
    others = [
        Mesh({"b": 2, "a": 3}, MESH.array),
        Mesh(MESH.axes),
        MESH.host_mesh(),
        Mesh(MESH.axes, name="m"),
    ]
    assert len({MESH, *others}) == 5
    assert [pickle.loads(pickle.dumps(mesh)) for mesh in others] == others


def test_a_mesh_cannot_be_changed():
    with pytest.raises(AttributeError):
        MESH.name = "other"
    with pytest.raises(TypeError):
        MESH.axes["a"] = 3
    with pytest.raises(ValueError, match="read-only"):
        MESH.array[0, 0] = 1


def test_repr_is_short():
    assert repr(Mesh({"data": 4096})) == "Mesh({'data': 4096})"
    assert repr(MESH) == "Mesh({'a': 2, 'b': 3}, [9, 4, 7, 0, 2, 5])"
    assert len(repr(Mesh({"data": 4096}).zigzag("data"))) < 80


def test_positions_and_groups():
    assert MESH.coordinates(2) == {"a": 1, "b": 1}
    assert [MESH.index(0, axes) for axes in ("a", "b", ("a", "b"), ("b", "a"), ())] == [1, 0, 3, 1, 0]
    assert MESH.groups("a") == ((9, 0), (4, 2), (7, 5))
    assert MESH.groups(["b", "a"]) == ((9, 0, 4, 2, 7, 5),)
    assert (9 in MESH, 1 in MESH) == (True, False)


def test_groups_cover_the_mesh_in_index_order():
    for seed in range(100):
        spec = random_spec(seed)
        mesh, axes = spec.mesh, spec.used_axes
        groups = mesh.groups(axes)
        assert sorted(sum(groups, ())) == sorted(mesh.device_ids)
        for group in groups:
            assert [mesh.index(device, axes) for device in group] == list(range(mesh.axis_size(axes)))


def test_sub_meshes():
    assert MESH.submesh({"a": -1}) == Mesh({"b": 3}, [0, 2, 5])
    assert MESH.submesh({"b": slice(1, None)}) == Mesh({"a": 2, "b": 2}, [4, 7, 2, 5])
    assert MESH.along("a", 5) == Mesh({"a": 2}, [7, 5])
    assert MESH.along(("b", "a"), 5) == Mesh({"b": 3, "a": 2}, MESH.array.T)


@pytest.mark.parametrize(
    ("hosts", "rows"),
    [
        ((0, 0, 0, 0), [[0, 1], [2, 3]]),
        ((0, 1, 0, 1), [[0, 2], [1, 3]]),
        ((0, 1, 1, 2), [[1, 2], [0, 3]]),
        ((0, 0, 0, 1, 1, 1), [[0, 1], [3, 4], [2, 5]]),
    ],
)
def test_over_keeps_the_inner_axis_within_a_host(hosts, rows):
    assert Mesh.over(on_hosts(*hosts), {"data": -1, "model": 2}).array.tolist() == rows


def test_host_meshes():
    mesh = Mesh({"x": 2, "y": 2}, [5, 2, 3, 4], name="chips")
    assert mesh.host_mesh() == Mesh({"x": 2, "y": 2}, [5, 2, 3, 4], device_type="cpu")
    assert mesh.per_host_mesh(on_hosts(0, 0, 1, 1, 2, 2)) == Mesh({"x": 2}, [2, 4], device_type="cpu")


def test_non_pod_order_warns_when_rows_do_not_match_the_chips():
    with pytest.warns(UserWarning, match="'y' has size 2, but a row of chips has 4"):
        Mesh.non_pod_2d({"x": 4, "y": 2}, (2, 2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Mesh({}), "1 to 32 axis names"),
        (lambda: Mesh([2, 2]), "mapping"),
        (lambda: Mesh({"a": -1}), "Only rt.mesh and Mesh.over"),
        (lambda: Mesh({"a": 2.0}), "integer, not 2.0"),
        (lambda: Mesh({"a": True}), "integer, not True"),
        (lambda: Mesh({0: 2}), "non-empty string"),
        (lambda: Mesh({"a": 10**6, "b": 10**6}), "at most 1048576"),
        (lambda: Mesh({"a": 2}, [1, 1]), "Device 1 appears more than once"),
        (lambda: Mesh({"a": 2}, [0, -1]), "integers from 0"),
        (lambda: Mesh({"a": 2}, [0.0, 1.0]), "integers from 0"),
        (lambda: Mesh({"a": 3}, [[0, 1], [2]]), "rectangular"),
        (lambda: Mesh(MESH.axes, MESH.array.T), r"shape \(3, 2\)"),
        (lambda: Mesh.over(on_hosts(0, 0, 0), {"a": -1, "b": 2}), "multiple of 2 devices, but there are 3"),
        (lambda: Mesh.over(on_hosts(0, 0, 0), {"a": 2}), "needs 2 devices, but there are 3"),
        (lambda: Mesh.over(on_hosts(0), {"a": -1, "b": -1}), "Only one axis"),
        (lambda: Mesh.over([], {"a": -1}), "there are 0"),
        (lambda: Mesh({"model": 2}).groups("modle"), "Did you mean 'model'"),
        (lambda: MESH.axis_size(("a", 0)), "'a' is used twice"),
        (lambda: MESH.index(1, "a"), "Device 1 is not in"),
        (lambda: MESH.transpose(["a"]), "must list all"),
        (lambda: MESH.submesh({"a": 2}), "selects nothing"),
        (lambda: MESH.submesh({"a": slice(1, 1)}), "selects nothing"),
        (lambda: MESH.submesh({"a": 0, "b": 0}), "at least one axis"),
        (lambda: MESH.per_host_mesh(on_hosts(0)), "Device 2 .* not among"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ShardingError, match=message):
        call()
