"""The live side of a job."""

from distcore.runtime.runtime import Runtime
from distcore.runtime.sharded.manual_tensor import ManualTensor
from distcore.runtime.startup import init

__all__ = ["ManualTensor", "Runtime", "init"]
