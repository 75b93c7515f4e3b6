"""The one collective that torch.compile keeps inside a graph, and the code that it keeps out."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from distcore import callers
from distcore.agreement import Call, Party
from distcore.allreduce.checked import CheckedGroup
from distcore.runtime.sharded.manual import ManualFunction
from distcore.runtime.sharded.sharder import Sharder
from distcore.runtime.sharded_api import ShardedApi
from distcore.runtime.shortcut import Shortcut
from distcore_torch._private import untraced

TOTALS: dict[int, Callable[[torch.Tensor, bool], torch.Tensor]] = {}
"""Each open runtime's sum over its ranks. A graph holds only the number under which to find it."""
_ANNOTATIONS = ("replicate", "split", "mesh_split", "reshape_dim")
"""Model code calls these even where they move nothing, and there they must not break the graph."""


@torch.library.custom_op("distcore::total", mutates_args=())
def total(partial: torch.Tensor, number: int, backward: bool) -> torch.Tensor:
    """Sum over the ranks. As an operator, this lets `Runtime.mean` compile without a graph break."""
    return TOTALS[number](partial, backward)


def _remember_number(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.number = inputs[1]


total.register_fake(lambda partial, number, backward: partial.new_empty(partial.shape))
total.register_autograd(
    lambda ctx, gradient: (total(gradient, ctx.number, True), None, None), setup_context=_remember_number
)


def _keep_out_of_graphs() -> None:
    functions: list[Any] = [callers.require_home, ManualFunction.__init__, ManualFunction.__call__]
    # Not what it inherits, which `Runtime.mean` needs inside a graph.
    functions += [
        method for name, method in vars(ShardedApi).items() if name[0] != "_" and name not in _ANNOTATIONS
    ]
    functions += [ShardedApi._place, Sharder.shard_loosely]
    for kind in (Call, Party, CheckedGroup, Shortcut):
        functions += [method for _, method in inspect.getmembers(kind)]
    for function in filter(inspect.isfunction, functions):
        untraced(function)


_keep_out_of_graphs()
