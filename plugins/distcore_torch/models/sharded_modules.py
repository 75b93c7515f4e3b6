"""Making modules with sharded parameters run: their code gets each parameter gathered, as a plain tensor."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from distcore.backend import require_owner_thread
from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.models import gathering, wrapping
from distcore_torch.models.sharded_parameter import ParameterLayout
from distcore_torch.models.sharded_tensor import Sharded, keep_as_parameter
from distcore_torch.rows.objects import map_outputs, ordinary

Unit = Any
"""An fsdp unit. Its package builds on this module."""
OnUse = Sequence[Callable[[torch.Tensor, ParameterLayout], torch.Tensor]]


class _Calls(threading.local):
    depth = 0
    """How many calls of sharded modules this thread is inside."""
    last: gathering.Gathered | None = None
    """What was last gathered for one use. The model may be changing it."""

    def write_back(self) -> None:
        if (last := self.last) is not None:
            self.last = None
            last.write_back()


_calls = _Calls()


class _Table(dict[str, Any]):
    """A module's parameters. Read as attributes by a running model, they come in the form for computing."""

    def __init__(self, parameters: Mapping[str, Any], units: Mapping[int, Unit], on_use: OnUse) -> None:
        super().__init__(parameters.items())
        self._units, self._on_use = units, on_use

    def __getitem__(self, name: str) -> Any:
        current = super().__getitem__(name)
        if type(current) is Sharded and (_calls.depth or _is_recomputing()):
            return _for_use(current, self._units.get(id(current)), self._on_use)
        return current

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy of the module computes with its parameters as any other code does."""
        return dict, (), None, None, iter(self.items())


def install(modules: Sequence[nn.Module], units: Mapping[nn.Module, Unit], on_use: OnUse) -> None:
    """Make modules run with parameters that have been converted to DTensors."""
    by_member = {id(member): unit for unit in units.values() for member in unit.members}
    for module in modules:
        table = _private.parameter_table(module)
        if any(type(parameter) is Sharded for parameter in table.values()):
            _private.set_parameter_table(module, _Table(table, by_member, on_use))
            if not _private.has_load_hook(module, _shard_loaded):
                module.register_load_state_dict_pre_hook(_shard_loaded)
        wrapping.wrap(module, functools.partial(_call, units.get(module)))


@untraced
def _call(
    unit: Unit | None, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    require_owner_thread("A model under a plan that splits")
    _calls.depth += 1
    try:
        output = forward(*args, **kwargs) if unit is None else unit.run(forward, *args, **kwargs)
    finally:
        _calls.depth -= 1
        _calls.write_back()
    # A recomputation must take the path that the forward pass took, inside the model.
    return output if _calls.depth or _is_recomputing() else map_outputs(ordinary, output)


@untraced
def _for_use(parameter: Sharded, unit: Unit | None, on_use: OnUse) -> torch.Tensor:
    """Return what model code computes with: the parameter, gathered along the batch axes."""
    parameter.check_source()
    stored = parameter.stored
    current: Any = unit and unit.take(parameter)
    if current is None:
        _calls.write_back()
        current = gathering.gather(parameter, unit.fetch_one if unit else _fetch)
        _calls.last = current if stored.batch_cuts and _calls.depth else None
    for transform in on_use:
        current = transform(current, stored)
    return current


def _fetch(parameter: Sharded) -> torch.Tensor:
    return parameter.stored.part(parameter.shard)


def _is_recomputing() -> bool:
    return _private.backward_id() >= 0 and torch.is_grad_enabled()


def _shard_loaded(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let `load_state_dict` take whole tensors, which all ranks have alike, without communicating."""
    for name, parameter in _private.parameter_table(module).items():
        value: Any = state.get(prefix + name)
        is_whole = type(value) in (torch.Tensor, nn.Parameter)
        if type(parameter) is Sharded and is_whole and value.shape == parameter.shape:
            state[prefix + name] = placed = parameter.like(value)
            keep_as_parameter(placed.shard)
