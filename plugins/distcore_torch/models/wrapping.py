"""Running code around a module's `forward`, without changing its class."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from distcore_torch import patches
from distcore_torch._private import uncompiled

Around = Callable[..., Any]
"""Takes the module, its forward function and the arguments of a call."""


def wrap(module: nn.Module, around: Around) -> None:
    """Send the module's calls through a function. Copies and pickles of the module are ordinary again."""
    if isinstance(module, torch.jit.ScriptModule) or module.forward == patches.FORWARD.find().__get__(module):
        return
    if "__getstate__" not in vars(module):
        vars(module)["__getstate__"] = functools.partial(_state, module, vars(module).get("forward"))
    forward = module.forward

    @functools.wraps(forward)  # transformers reads the signature.
    @uncompiled
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(module, forward, *args, **kwargs)

    vars(module)["forward"] = wrapped


def unwrap(module: nn.Module) -> None:
    """Undo every `wrap`."""
    if isinstance(getter := vars(module).get("__getstate__"), functools.partial) and getter.func is _state:
        _restore(vars(module), getter.args[1])


def _state(module: Any, own: Any) -> dict[str, Any]:
    kind: Any = type(module)
    state = dict(kind.__getstate__(module))
    _restore(state, own)
    return state


def _restore(attributes: dict[str, Any], own: Any) -> None:
    attributes.pop("__getstate__", None)
    attributes.pop("forward", None)
    if own is not None:
        attributes["forward"] = own
