"""The live side of a job."""

from distcore.runtime.runtime import Runtime
from distcore.runtime.sharded.manual_tensor import ManualTensor
from distcore.runtime.startup import init
from distcore.runtime.training.comparison import Comparison
from distcore.runtime.training.metrics import Metrics

__all__ = ["Comparison", "ManualTensor", "Metrics", "Runtime", "init"]
