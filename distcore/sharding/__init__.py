"""Meshes, sharding specs and their formats: values that need no framework and no device."""

from distcore.sharding.annotations import (
    check_unspecified_dims,
    mesh_split_spec,
    replicate_spec,
    reshape_dim_shape,
    split_spec,
)
from distcore.sharding.dtensor import DTensorLayout, DTensorMesh
from distcore.sharding.mesh import Mesh
from distcore.sharding.picture import Picture
from distcore.sharding.scopes import (
    current_dim_prefix,
    current_manual_axes,
    current_mesh,
    default_mesh,
    dim_prefix,
    manual_axes,
)
from distcore.sharding.spec import ShardingSpec
from distcore.sharding.tiled import Tiled
from distcore.sharding.xla import OpSharding, OpShardingType

__all__ = [
    "DTensorLayout",
    "DTensorMesh",
    "Mesh",
    "OpSharding",
    "OpShardingType",
    "Picture",
    "ShardingSpec",
    "Tiled",
    "check_unspecified_dims",
    "current_dim_prefix",
    "current_manual_axes",
    "current_mesh",
    "default_mesh",
    "dim_prefix",
    "manual_axes",
    "mesh_split_spec",
    "replicate_spec",
    "reshape_dim_shape",
    "split_spec",
]
