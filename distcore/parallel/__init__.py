"""The techniques of parallelism, and the one order in which a plan applies them.

Each technique is a module here and a module of the same name in each plugin's `parallel` package. To add one,
or a plan key, see `technique.Technique`.
"""

from distcore.parallel.layout import Layout
from distcore.parallel.model import ParallelModel

__all__ = ["Layout", "ParallelModel"]
