"""Noticing the layers and parameters that a program gives a model after `distribute`."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distcore import UnsupportedError
from distcore_torch import _private
from distcore_torch._private import uncompiled, untraced
from distcore_torch.models import wrapping
from distcore_torch.models.slots import SLOTS
from distcore_torch.models.structure import callable_in

_watches: weakref.WeakSet["NewLayerWatch"] = weakref.WeakSet()


class NewLayerWatch:
    """Looks at a model before each of its calls. `take_in` gets the new tensors, and starts another watch.

    That is collective, so it waits for a call that records gradients: one rank may evaluate alone. A model
    that all ranks call together in any case is looked at `always`.
    """

    def __init__(
        self,
        root: nn.Module,
        take_in: Callable[[Mapping[str, torch.Tensor]], None],
        *,
        always: bool,
    ) -> None:
        self._root = root
        self._take_in = take_in
        self._always = always
        self._modules = list(root.modules())
        self._known = {id(p): p for p in root.parameters()}
        """Holding them keeps their ids from being used again."""
        self._seen = self._members()
        self._start: Any = None if always else _versions(root)
        """The parameters' versions, until the first call. Sharded ones take rank 0's draws anyway."""
        for other in list(_watches):
            if any(other._root is module for module in self._modules):
                other.stop()
        _watches.add(self)
        _guard_steps()
        for module in callable_in([root]):
            wrapping.wrap(module, self)

    def stop(self) -> None:
        """Look no more."""
        _watches.discard(self)
        self._modules, self._seen, self._known, self._start = [], [], {}, None

    @uncompiled
    def __call__(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self._has_taken_in():
            forward = module.forward
        return forward(*args, **kwargs)

    def check_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Refuse a step on a new parameter, since no call has taken it in."""
        self._start = None
        if self._members() != self._seen:
            held = {id(p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
            for name, tensor in self._new_tensors()[0].items():
                if id(tensor) in held and type(tensor) is nn.Parameter:
                    raise UnsupportedError(
                        f"{name} was added to the model after distribute, and only a compiled call or one "
                        "of the model's parts has used it, so the ranks may have different values for it. "
                        "Call rt.distribute on the model again after changing its layers."
                    )

    @untraced
    def _has_taken_in(self) -> bool:
        if not (self._always or torch.is_grad_enabled()) or _private.backward_id() >= 0:
            return False
        drawn = self._initialised_again() if self._start else {}
        if not drawn and self._members() == self._seen:
            return False
        tensors, has_new_modules = self._new_tensors()
        tensors |= drawn
        if tensors or has_new_modules:
            with torch.inference_mode(False):
                self._take_in(tensors)
        return bool(tensors or has_new_modules)

    def _initialised_again(self) -> dict[str, torch.Tensor]:
        """Return the parameters that have changed since the start, perhaps under each rank's own seed."""
        versions, self._start = self._start, None
        if not self._root.training:
            return {}
        now = _versions(self._root)
        return {
            name: p
            for name, p in self._root.named_parameters()
            if now[id(p)] != versions.get(id(p), now[id(p)])
        }

    def _members(self) -> list[int]:
        tables = itertools.chain(
            map(_private.child_table, self._modules), map(_private.parameter_table, self._modules)
        )
        return list(map(id, itertools.chain.from_iterable(map(operator.methodcaller("values"), tables))))

    def _new_tensors(self) -> tuple[dict[str, torch.Tensor], bool]:
        """Return the new tensors by name, and whether there are new modules."""
        known, tensors, has_new_modules = set(self._modules), {}, False
        for path, module in self._root.named_modules():
            if module not in known:
                has_new_modules = True
                tensors.update(module.named_buffers(path, recurse=False))
            for name, p in module.named_parameters(path, recurse=False):
                # torch.func.functional_call lends a module other tensors for one call.
                if isinstance(p, nn.Parameter) and id(p) not in self._known and p not in SLOTS:
                    tensors[name] = p
        return tensors, has_new_modules


def _versions(root: nn.Module) -> dict[int, int]:
    return {id(p): _private.version(p) for p in root.parameters()}


@functools.cache
def _guard_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)


@untraced
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for watch in list(_watches):
        watch.check_step(optimizer)
