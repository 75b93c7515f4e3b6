"""Meshes, sharding specs and their formats: values that need no framework and no device."""

from distcore.sharding.mesh import Mesh
from distcore.sharding.scopes import (
    current_dim_prefix,
    current_manual_axes,
    current_mesh,
    default_mesh,
    dim_prefix,
    manual_axes,
)
from distcore.sharding.spec import ShardingSpec

__all__ = [
    "Mesh",
    "ShardingSpec",
    "current_dim_prefix",
    "current_manual_axes",
    "current_mesh",
    "default_mesh",
    "dim_prefix",
    "manual_axes",
]
