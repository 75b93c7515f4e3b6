from concurrent.futures import ThreadPoolExecutor

import pytest

from distcore import sharding
from distcore.errors import ShardingError
from distcore.sharding import Mesh, ShardingSpec, default_mesh, dim_prefix, manual_axes

MESH = Mesh({"a": 2, "b": 2, "c": 2})
OTHER = Mesh({"x": 2})


def state():
    return sharding.current_mesh(), sharding.current_dim_prefix(), sharding.current_manual_axes(MESH)


def test_scopes_nest_ignore_none_and_survive_exceptions():
    with default_mesh(MESH), dim_prefix("a"), manual_axes(2):
        with default_mesh(None), dim_prefix(None), manual_axes(None):
            assert state() == (MESH, ("a",), ("c",))
        with default_mesh(OTHER), dim_prefix(-1), manual_axes("b"):
            assert state() == (OTHER, ("a", -1), ("c", "b"))
        with pytest.raises(KeyError), default_mesh(OTHER), dim_prefix(-1), manual_axes("b"):
            raise KeyError
        assert state() == (MESH, ("a",), ("c",))
    assert state() == (None, (), ())


def test_another_thread_has_its_own_scopes():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(state).result()
        with default_mesh(MESH), dim_prefix(0), manual_axes(1):
            assert pool.submit(state).result() == (None, (), ())


def test_mappings_gain_and_lose_the_prefix():
    with dim_prefix("c"), dim_prefix(-1):
        spec = ShardingSpec.from_mapping(MESH, [1, -1])
        assert spec.to_mapping() == (1, -1)
    assert spec.dims == ("c", None, "b", None)
    assert spec.to_mapping() == (2, -1, 1, -1)


def test_a_mapping_cannot_use_a_manual_axis():
    with manual_axes("b"), pytest.raises(ShardingError, match="'b', which is manual"):
        ShardingSpec.from_mapping(MESH, [1])


@pytest.mark.parametrize(("scope", "value"), [(default_mesh, {"a": 2}), (dim_prefix, -2), (manual_axes, -1)])
def test_bad_values_are_refused(scope, value):
    with pytest.raises(ShardingError), scope(value):
        pass
