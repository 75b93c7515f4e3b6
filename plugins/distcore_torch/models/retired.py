"""Parameters that sharding has replaced, and that a program may still have in a list."""

from typing import Any

import torch
from torch import nn

from distcore_torch import _private, patches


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
    parameter.grad = None
    parameter.data = parameter.new_empty(0)
    parameter.__dict__ = {"successor": successor}
    parameter.__class__ = Retired


def successor_of(value: Any) -> Any:
    """Return the parameter for which a retired one stands, and anything else as it is."""
    return object.__getattribute__(value, "successor") if type(value) is Retired else value
