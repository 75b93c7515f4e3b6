"""The `Runtime` that `init` returns, which holds a job's connections, and the calls on it."""

from distcore.runtime.batch import BatchAllReduce
from distcore.runtime.handles import Handle
from distcore.runtime.runtime import Runtime
from distcore.runtime.sharded.manual_tensor import ManualTensor
from distcore.runtime.startup import init
from distcore.runtime.timeline import span
from distcore.runtime.training.comparison import Comparison
from distcore.runtime.training.metrics import Metrics

__all__ = ["BatchAllReduce", "Comparison", "Handle", "ManualTensor", "Metrics", "Runtime", "init", "span"]
