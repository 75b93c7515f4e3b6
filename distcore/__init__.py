"""One distribution layer for PyTorch, JAX and TensorFlow. Importing it imports none of them."""

from distcore import sharding
from distcore.allreduce import AllReduceAlgorithm
from distcore.cluster import Address, Cluster, Device
from distcore.errors import (
    ArgumentError,
    BackendError,
    ClusterError,
    CommunicationError,
    CommunicationTimeoutError,
    DistcoreError,
    ShardingError,
    UnsupportedError,
)
from distcore.runtime import ManualTensor, Runtime, init
from distcore.sharding import Mesh, ShardingSpec, Tiled
from distcore.variables import StackedVariable, TrackedVariable, VarWrapper

__all__ = [
    "Address",
    "AllReduceAlgorithm",
    "ArgumentError",
    "BackendError",
    "Cluster",
    "ClusterError",
    "CommunicationError",
    "CommunicationTimeoutError",
    "Device",
    "DistcoreError",
    "ManualTensor",
    "Mesh",
    "Runtime",
    "ShardingError",
    "ShardingSpec",
    "StackedVariable",
    "Tiled",
    "TrackedVariable",
    "UnsupportedError",
    "VarWrapper",
    "init",
    "sharding",
]
