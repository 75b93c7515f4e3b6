"""Each distributed parameter's entry in the reducer that averages its gradient."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from distcore import ArgumentError
from distcore.allreduce import Reduction
from distcore_torch import _private
from distcore_torch.models.gradients import average_sparse, mean_gradient
from distcore_torch.models.hooks import GradientHooks

SLOTS = WeakIdKeyDictionary()
"""The slot of each distributed parameter. A parameter has one, however many runtimes are open."""


class Slot:
    """A parameter's hooks and its place in a reducer. It does not keep the parameter alive."""

    def __init__(self, reducer: Any, parameter: torch.Tensor, reduction: Reduction) -> None:
        self.reducer = reducer
        self.name = f"a parameter of shape {tuple(parameter.shape)}"
        self.parameter: Callable[[], torch.Tensor | None] = weakref.ref(parameter)
        self.reduction = reduction
        self.position = -1
        self.changed = False
        """Whether the gradient holds something that is not averaged yet."""
        self.hooks: GradientHooks | None = None
        self._delivered: tuple[Callable[[], Any], int] | None = None

    def deliver(self, gradient: torch.Tensor) -> None:
        """Note that the parameter has been given an averaged gradient."""
        self.changed = False
        self._delivered = (
            (weakref.ref(gradient), _private.version(gradient)) if self.reduction.defer else None
        )

    def accumulate(self, gradient: torch.Tensor | None) -> None:
        """Note that backward has added to the gradient."""
        self.changed, delivered, self._delivered = True, self._delivered, None
        if (
            delivered
            and gradient is not None
            and delivered[0]() is gradient
            and _private.version(gradient) == delivered[1] + 1
        ):
            raise ArgumentError(
                "With defer=True, a gradient that backward() adds to would be deferred a second time. Clear "
                "the gradients before each backward(), and accumulate inside rt.no_sync()."
            )

    def attach(self, parameter: torch.Tensor) -> None:
        self.hooks = GradientHooks.of(parameter)
        self.hooks.slot = self

    def average(self, gradient: torch.Tensor) -> torch.Tensor:
        """Return the mean of an ordinary parameter's gradient now, differentiably."""
        peers, reduction = self.reducer.peers, self.reduction.stateless()
        if gradient.is_sparse:
            return average_sparse(peers, reduction, gradient)
        mean = functools.partial(mean_gradient, peers, reduction, self.name)
        return peers.ops.linear(mean, mean, gradient)

    def release(self) -> None:
        if self.hooks is not None:
            self.hooks.leave_slot()
            self.hooks = None
        if (parameter := self.parameter()) is not None and SLOTS.get(parameter) is self:
            del SLOTS[parameter]
