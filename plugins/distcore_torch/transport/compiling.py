"""The one collective that torch.compile keeps inside a graph."""

from collections.abc import Callable
from typing import Any

import torch

TOTALS: dict[int, Callable[[torch.Tensor, bool], torch.Tensor]] = {}
"""Each open runtime's sum over its ranks. A graph holds only the number under which to find it."""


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
