"""One distribution layer for PyTorch, JAX and TensorFlow. Importing it imports none of them.

There are five core interfaces. The core defines each, and a backend connects it to its framework through an
adapter from `distcore.backend`:

- `Cluster`, the processes of a job: through `Backend`, which is given it in a `Job`.
- `Mesh`, devices arranged along named axes: through `Sharding`.
- `ShardingSpec`, how a tensor is split over a mesh: through `Sharding`.
- `VarWrapper`, a variable, sharded or not: through `Storage`.
- `AllReduceAlgorithm`, a way to combine the ranks' tensors: through `Engine`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distcore import allreduce, checkpoint, cluster, sharding
    from distcore.allreduce import AllReduceAlgorithm
    from distcore.cluster import (
        Address,
        Cluster,
        Device,
        InfeedContext,
        JobSpec,
        VarPlacer,
        current_infeed,
        infeed_scope,
    )
    from distcore.errors import (
        ArgumentError,
        BackendError,
        CheckpointError,
        ClusterError,
        CommunicationError,
        CommunicationTimeoutError,
        DistcoreError,
        DriftError,
        MismatchError,
        PlanError,
        ShardingError,
        UnsupportedError,
    )
    from distcore.plans import Plan
    from distcore.replicas import check_replicas
    from distcore.runtime import (
        BatchAllReduce,
        Comparison,
        Handle,
        ManualTensor,
        Metrics,
        Runtime,
        init,
        span,
    )
    from distcore.sharding import Mesh, ShardingSpec, Tiled
    from distcore.tensors.examples import PerExample
    from distcore.variables import StackedVariable, TrackedVariable, VarWrapper

__all__ = [
    "Address",
    "AllReduceAlgorithm",
    "ArgumentError",
    "BackendError",
    "BatchAllReduce",
    "CheckpointError",
    "Cluster",
    "ClusterError",
    "CommunicationError",
    "CommunicationTimeoutError",
    "Comparison",
    "Device",
    "DistcoreError",
    "DriftError",
    "Handle",
    "InfeedContext",
    "JobSpec",
    "ManualTensor",
    "Mesh",
    "Metrics",
    "MismatchError",
    "PerExample",
    "Plan",
    "PlanError",
    "Runtime",
    "ShardingError",
    "ShardingSpec",
    "StackedVariable",
    "Tiled",
    "TrackedVariable",
    "UnsupportedError",
    "VarPlacer",
    "VarWrapper",
    "allreduce",
    "check_replicas",
    "checkpoint",
    "cluster",
    "current_infeed",
    "infeed_scope",
    "init",
    "sharding",
    "span",
]

_SOURCES = (
    "errors",
    "cluster",
    "sharding",
    "allreduce",
    "plans",
    "variables",
    "runtime",
    "checkpoint",
    "replicas",
    "tensors.examples",
)
"""The modules that define the public names, lowest first."""


def __getattr__(name: str) -> Any:
    """Load a name when it is first used, which keeps NumPy and the rest out of ``import distcore``."""
    if name in _SOURCES:
        return importlib.import_module(f"{__name__}.{name}")
    for source in _SOURCES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"{__name__}.{source}"), name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
