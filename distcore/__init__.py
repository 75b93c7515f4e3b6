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
from distcore.runtime import Runtime, init
from distcore.sharding import Mesh, ShardingSpec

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
    "Mesh",
    "Runtime",
    "ShardingError",
    "ShardingSpec",
    "UnsupportedError",
    "init",
    "sharding",
]
