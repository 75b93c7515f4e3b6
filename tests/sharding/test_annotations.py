import pytest

from distcore.errors import ShardingError
from distcore.sharding import (
    Mesh,
    ShardingSpec,
    default_mesh,
    dim_prefix,
    mesh_split_spec,
    replicate_spec,
    reshape_dim_shape,
    split_spec,
)

MESH = Mesh({"a": 2, "b": 2})


def test_unknown_sizes_pass():
    assert split_spec((None, 2), 0, 4).dims == ("split", None)
    assert reshape_dim_shape((3, None), -1, 4) == (3, 4, None)


def test_no_segments_leave_the_tensor_alone():
    assert reshape_dim_shape((3,), 0, None) is None


def test_replicate_falls_back_on_the_default_mesh():
    with default_mesh(MESH):
        assert replicate_spec((3, 3)) == ShardingSpec.replicated(MESH)


def test_a_prefix_alone_can_split():
    with dim_prefix(1):
        assert mesh_split_spec((2, 3), MESH, [-1]).dims == ("b", None)


@pytest.mark.parametrize(
    ("held", "unspecified", "result"),
    [
        ((None, "b"), [], ("a", None)),
        ((None, "b"), [1], ("a", "b")),
        ((None, "a"), [1], ("a", None)),
        ((("a", "b"),), [0], (("a", "b"), None)),
        ((("b", "a"),), [0], ("a", None)),
    ],
)
def test_an_unspecified_dimension_keeps_a_split_that_fits(held, unspecified, result):
    current = ShardingSpec(MESH, held)
    assert (
        mesh_split_spec((4, 4), MESH, [0, -1], unspecified_dims=unspecified, current=current).dims == result
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: replicate_spec((3,)), "needs a mesh"),
        (lambda: split_spec((8,), 0, 4, input_shape=(3,)), "3 elements, too few for 4"),
        (lambda: split_spec((8,), 0, 4, input_shape=(8, 1)), "as many dimensions"),
        (lambda: split_spec((8,), 1, 4), "no dimension 1"),
        (lambda: mesh_split_spec((8,), MESH, [0, 1]), r"shape \(8,\) has 1 dimensions"),
        (lambda: mesh_split_spec((8,), MESH, [0], unspecified_dims=[1]), "no dimension 1"),
        (lambda: mesh_split_spec((8,), MESH, [0], unspecified_dims=[0, -1]), "twice"),
        (lambda: mesh_split_spec((8,), MESH, [0], unspecified_dims=[0], use_sharding_op=False), "needs use_"),
        (lambda: reshape_dim_shape((8,), 0, 0), "at least 1"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ShardingError, match=message):
        call()
