"""One distribution layer for PyTorch, JAX and TensorFlow. Importing it imports none of them."""

from distcore import sharding
from distcore.allreduce import AllReduceAlgorithm
from distcore.cluster import Address, Cluster, Device, InfeedContext, current_infeed, infeed_scope
from distcore.errors import (
    ArgumentError,
    BackendError,
    ClusterError,
    CommunicationError,
    CommunicationTimeoutError,
    DistcoreError,
    PlanError,
    ShardingError,
    UnsupportedError,
)
from distcore.plans import Plan
from distcore.runtime import Comparison, ManualTensor, Metrics, Runtime, init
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
    "Comparison",
    "Device",
    "DistcoreError",
    "InfeedContext",
    "ManualTensor",
    "Mesh",
    "Metrics",
    "Plan",
    "PlanError",
    "Runtime",
    "ShardingError",
    "ShardingSpec",
    "StackedVariable",
    "Tiled",
    "TrackedVariable",
    "UnsupportedError",
    "VarWrapper",
    "current_infeed",
    "infeed_scope",
    "init",
    "sharding",
]
