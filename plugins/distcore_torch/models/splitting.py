"""Modules whose parameters are stored as DTensors, and whose code runs on ordinary tensors."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from distcore import callers
from distcore.errors import UnsupportedError
from distcore.plans import Layout
from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.models import wrapping
from distcore_torch.models.split import Split, map_outputs, ordinary
from distcore_torch.models.stored import Stored
from distcore_torch.sharding import TorchSharding


class _Calls(threading.local):
    depth = 0
    """How many calls of sharded modules this thread is inside."""


_calls = _Calls()


class _Table(dict[str, Any]):
    """A module's parameters. Read as attributes by a running model, they come in the form for computing."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        super().__init__(parameters)
        self.stored: dict[str, Stored] = {}

    def __getitem__(self, name: str) -> Any:
        current = super().__getitem__(name)
        if name in self.stored and (_calls.depth or _is_recomputing()):
            return self.stored[name].for_use(current)
        return current

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UnsupportedError("A sharded model cannot be copied or pickled. Use its state_dict().")


def install(
    roots: Sequence[nn.Module], stored: Sequence[Stored], layout: Layout, sharding: TorchSharding
) -> None:
    """Make modules run with parameters that have been converted to DTensors."""
    for each in stored:
        for module, name in each.held.homes:
            if not isinstance(table := _private.parameter_table(module), _Table):
                table = _Table(table)
                _private.set_parameter_table(module, table)
                module.register_load_state_dict_pre_hook(_shard_loaded)
            table.stored[name] = each
    units: set[nn.Module] = set()
    if any(each.batch_cuts for each in stored):
        from distcore_torch.models.fsdp import shard_blocks  # Slow to import.

        units = set(shard_blocks(roots, stored, layout, sharding))
    for module in dict.fromkeys(module for root in roots for module in root.modules()):
        wrapping.wrap(module, functools.partial(_call, module in units))


def stored_in(roots: Sequence[nn.Module]) -> list[Stored]:
    """Return the parameters that `install` has been given, each once."""
    tables = [_private.parameter_table(module) for root in roots for module in root.modules()]
    return list(dict.fromkeys(s for t in tables if isinstance(t, _Table) for s in t.stored.values()))


@untraced
def _call(is_unit: bool, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    callers.require_home("A model under a plan that splits")
    _calls.depth += 1
    try:
        output = forward(*args, **kwargs)
    finally:
        _calls.depth -= 1
    if is_unit:
        return map_outputs(_independent, output)
    # A recomputation must take the path that the forward pass took, inside the model.
    return output if _calls.depth or _is_recomputing() else map_outputs(ordinary, output)


def _independent(tensor: torch.Tensor) -> torch.Tensor:
    """FSDP2 is about to free the parameters, and loses track of a view that is later changed in place."""
    if isinstance(tensor, Split):
        return ordinary(tensor)
    return tensor.clone() if isinstance(tensor, nn.Parameter) or _private.is_view(tensor) else tensor


def _is_recomputing() -> bool:
    return _private.backward_id() >= 0 and torch.is_grad_enabled()


def _shard_loaded(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let `load_state_dict` take whole tensors, which all ranks have alike."""
    for name, stored in _private.parameter_table(module).stored.items():
        if type(value := state.get(prefix + name)) in (torch.Tensor, nn.Parameter):
            state[prefix + name] = stored.place(value)
