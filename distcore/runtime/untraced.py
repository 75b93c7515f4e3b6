"""The functions of the core that a compiler must leave to Python."""

import inspect
from collections.abc import Callable
from typing import Any

from distcore.comm.checked import CheckedGroup
from distcore.control import threads
from distcore.control.checks import Call, CollectiveChecker
from distcore.runtime.fast_path import FastPath
from distcore.runtime.sharded.manual import ManualFunction
from distcore.runtime.sharded.sharder import Sharder
from distcore.runtime.sharded_api import ShardedApi

_ANNOTATIONS = ("replicate", "split", "mesh_split", "reshape_dim")
"""Model code calls these even where they move nothing, and there they must not break the graph."""


def untraced_functions() -> list[Callable[..., Any]]:
    """Return those that communicate, or that keep state from call to call."""
    functions: list[Any] = [threads.require_owner_thread, ManualFunction.__init__, ManualFunction.__call__]
    # Not what it inherits, which `Runtime.mean` needs inside a graph.
    functions += [
        method for name, method in vars(ShardedApi).items() if name[0] != "_" and name not in _ANNOTATIONS
    ]
    functions += [ShardedApi._place, Sharder.shard_loosely]
    for kind in (Call, CollectiveChecker, CheckedGroup, FastPath):
        functions += [method for _, method in inspect.getmembers(kind)]
    return list(filter(inspect.isfunction, functions))
