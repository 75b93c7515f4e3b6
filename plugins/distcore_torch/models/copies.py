"""Noticing that a deep copy of a data-parallel model is trained on each rank's own gradients.

A copy is an ordinary model, which one rank may make and run alone. Only a step on it concerns the others.
"""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from distcore import DriftError
from distcore.allreduce import Peers
from distcore.backend import Training
from distcore_torch._private import untraced
from distcore_torch.models import replicas
from distcore_torch.models.slots import SLOTS

_ATTRIBUTE = "_distributed_copies"


class Copies:
    """The parameters that have been copied from one runtime's models."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._parameters = WeakIdKeyDictionary()
        self._steps: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()
        self._hook = register_optimizer_step_pre_hook(self._before_step)

    def follow(self, modules: Iterable[nn.Module]) -> None:
        """Learn of every deep copy of these modules."""
        for module in modules:
            if parameters := [p for p in module.parameters(recurse=False) if type(p) is nn.Parameter]:
                vars(module)[_ATTRIBUTE] = _Mark(weakref.ref(self), parameters)

    def add(self, parameters: Iterable[torch.Tensor]) -> None:
        """Check the steps on these."""
        self._parameters.update(dict.fromkeys(parameters))

    def close(self) -> None:
        """Check no more."""
        self._hook.remove()

    @untraced
    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if (
            Training.is_per_rank()
            or next(self._steps.setdefault(optimizer, itertools.count())) % replicas.COMPARED_EVERY
        ):
            return
        held = [p for group in optimizer.param_groups for p in group["params"]]
        copied = [p for p in held if p in self._parameters and p not in SLOTS and p.requires_grad]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in copied]
        if replicas.drifted(self._peers, gradients):
            del self._steps[optimizer]
            raise DriftError(
                "This optimizer trains a copy of a distributed model, and the ranks have different gradients "
                "for it. Pass the copy to rt.distribute, or step inside rt.per_rank() if each rank is to "
                "train its own."
            )


class _Mark:
    """An attribute of a module that reports the module's deep copies. In a pickle it is None."""

    def __init__(self, copies: weakref.ref[Copies], parameters: Iterable[torch.Tensor]) -> None:
        self._copies = copies
        self._parameters = list(map(weakref.ref, parameters))

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Mark":
        # The module's table of parameters is an earlier attribute, and so has been copied.
        twins = [memo[id(p)] for reference in self._parameters if id(p := reference()) in memo]
        if (copies := self._copies()) is not None:
            copies.add(twins)
        return _Mark(self._copies, twins)

    def __reduce__(self) -> Any:
        return type(None), ()
