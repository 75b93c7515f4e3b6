"""Parameters that sharding has replaced, and that a program may still have in a list or an optimizer."""

import functools
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distcore_torch import _private, patches
from distcore_torch._private import untraced


class Retired(nn.Parameter):
    """Has no values, and passes everything on to the sharded parameter.

    It cannot become that parameter, because Python does not let an object change into a DTensor.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _private.map_only(Retired, successor_of, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__torch_function__", "__torch_dispatch__"):
            return object.__getattribute__(self, name)
        return getattr(successor_of(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(successor_of(self), name, successor_of(value))


def retire(parameter: torch.Tensor, successor: torch.Tensor) -> None:
    """Free a parameter, and make it stand for another."""
    patches.TENSOR_CLASS.find()
    _watch_steps()
    parameter.grad = None
    parameter.data = parameter.new_empty(0)
    parameter.__dict__ = {"successor": successor}
    parameter.__class__ = Retired


def successor_of(value: Any) -> Any:
    """Return the parameter for which a retired one stands, and anything else as it is."""
    return object.__getattribute__(value, "successor") if type(value) is Retired else value


def repoint(optimizer: torch.optim.Optimizer) -> None:
    """Give an optimizer the sharded parameters for those that they replaced, with its state split alike."""
    for group in optimizer.param_groups:
        for position, old in enumerate(group["params"]):
            if type(old) is Retired:
                group["params"][position] = successor_of(old)
                if old in optimizer.state:
                    optimizer.state[successor_of(old)] = optimizer.state.pop(old)
    for parameter, state in optimizer.state.items():
        if hasattr(parameter, "settle"):
            for name, value in state.items():
                is_other = type(value) is not type(parameter) and isinstance(value, torch.Tensor)
                if is_other and name != "step" and value.shape == parameter.shape and value.ndim:
                    state[name] = parameter.like(value)


@functools.cache
def _watch_steps() -> None:
    """Have every optimizer repointed before its steps, also one that `distribute` was not given."""
    register_optimizer_step_pre_hook(_before_step)


@untraced
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    repoint(optimizer)
