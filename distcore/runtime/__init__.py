"""The live side of a job."""

from distcore.runtime.runtime import Runtime
from distcore.runtime.startup import init

__all__ = ["Runtime", "init"]
