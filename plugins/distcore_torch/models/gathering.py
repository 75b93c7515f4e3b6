"""The form in which a running model gets its sharded parameters.

Gathering is a step of autograd's graph, whose backward is the reduce-scatter. The graph does not keep what
was gathered: it notes which weight it needs, and has it gathered again in the backward pass. Nothing is ever
freed under a tensor that the program or the graph still has.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from distcore.backend import require_owner_thread
from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.models import wrapping
from distcore_torch.models.sharded_parameter import ParameterLayout
from distcore_torch.models.sharded_tensor import Sharded, keep_as_parameter
from distcore_torch.rows.objects import map_outputs, ordinary
from distcore_torch.rows.scope import now

Fetch = Callable[[Sharded], torch.Tensor]
"""Returns a parameter's part, outside autograd."""


class Gathered(torch.Tensor):
    """An ordinary tensor with a parameter's part, which notices the changes that autograd does not."""

    __torch_function__ = _private.NO_TORCH_FUNCTION
    parameter: Sharded
    fetch: Fetch
    seen: int
    """The version that the shard has. -1 once the model has had access to `data`."""

    @property
    def data(self) -> Any:
        self.seen = -1
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.data.copy_(value.view(self.shape))

    def write_back(self) -> None:
        """Keep what the model has changed."""
        if self.seen != (version := _private.version(self)):
            self.seen, parameter = version, self.parameter
            if parameter.stored.batch_cuts:  # Otherwise this is the shard's own memory.
                parameter.shard.copy_(parameter.stored.shard_of_part(self.detach()))


def as_gathered(parameter: Sharded, part: torch.Tensor, fetch: Fetch) -> Gathered:
    """Return a part for the model's use, outside autograd."""
    tensor = _private.as_subclass(Gathered, part)
    tensor.parameter, tensor.fetch, tensor.seen = parameter, fetch, _private.version(tensor)
    return tensor


def recording() -> contextlib.AbstractContextManager[Any]:
    """Return a scope in which new tensors have versions, even in inference mode."""
    scopes = contextlib.ExitStack()
    if torch.is_inference_mode_enabled():
        scopes.enter_context(torch.inference_mode(False))
        scopes.enter_context(torch.no_grad())
    return scopes


def gather(parameter: Sharded, fetch: Fetch) -> Gathered:
    """Return one parameter's part, differentiably."""
    if not torch.is_inference_mode_enabled():
        return _Gathering.apply(parameter, fetch)
    with recording():
        return _Gathering.apply(parameter, fetch)


def scatter(parameter: Sharded, gradient: torch.Tensor) -> torch.Tensor:
    """Return a parameter's gradient, given that of its part."""
    stored = parameter.stored

    def forward(value: torch.Tensor) -> Sharded:
        return Sharded.of(stored, stored.reduced(value))

    def adjoint(second: torch.Tensor) -> torch.Tensor:
        return stored.part(_private.shard_of(parameter.settle(second))).clone()

    return (
        stored.batch.ops.linear(forward, adjoint, gradient) if torch.is_grad_enabled() else forward(gradient)
    )


class _Gathering(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Sharded, fetch: Fetch) -> Gathered:
        ctx.parameter = parameter
        return as_gathered(parameter, fetch(parameter), fetch)

    @staticmethod
    @untraced
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return ctx.parameter.passed_on(scatter(ctx.parameter, gradient)), None


# What the graph saves


class _Weight(NamedTuple):
    parameter: Sharded
    fetch: Fetch
    version: int
    geometry: tuple[Sequence[int], Sequence[int], int]


def saving_no_weights() -> contextlib.AbstractContextManager[Any]:
    """Return a scope in which the graph does not keep gathered weights. Other hooks get all the rest."""
    outer = _private.saved_tensor_hooks()
    if not (torch.is_grad_enabled() and _private.may_hook_saved_tensors()):
        return contextlib.nullcontext()
    if outer and getattr(outer[0], "func", None) is _pack:
        return contextlib.nullcontext()
    pack, unpack = outer or (_keep, _take)
    return torch.autograd.graph.saved_tensors_hooks(
        functools.partial(_pack, pack), functools.partial(_unpack, unpack)
    )


@untraced
def _pack(otherwise: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
    base = _private.viewed(tensor)
    if type(base) is not Gathered or not (parameter := base.parameter).stored.batch_cuts:
        return otherwise(tensor)
    if tensor.dtype != base.dtype or tensor.is_conj() or tensor.is_neg():
        return otherwise(tensor)
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
    return _Weight(parameter, base.fetch, _private.version(parameter), geometry)


@untraced
def _unpack(otherwise: Callable[[Any], torch.Tensor], saved: Any) -> torch.Tensor:
    if type(saved) is not _Weight:
        return otherwise(saved)
    if _private.version(saved.parameter) != saved.version:
        raise _changed(saved.parameter.stored.path)
    return saved.fetch(saved.parameter).as_strided(*saved.geometry)


def _keep(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Autograd leaves its check of versions to the hooks. A node must not hold its own output."""
    return tensor.detach() if tensor.requires_grad else tensor, _private.version(tensor)


def _take(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    tensor, version = saved
    if _private.version(tensor) != version:
        raise _changed(f"a tensor of shape {tuple(tensor.shape)}")
    return tensor


def _changed(name: str) -> RuntimeError:
    return RuntimeError(
        "One of the variables needed for gradient computation has been modified by an inplace operation: "
        f"{name}."
    )


# Modules whose code gets each parameter gathered, as a plain tensor

Unit = Any
"""An fsdp unit. Its package builds on this module."""
OnUse = Sequence[Callable[[torch.Tensor, ParameterLayout], torch.Tensor]]


class _Calls(threading.local):
    outermost = 0
    """How many calls have begun outside any other."""
    depth = 0
    """How many calls of sharded modules this thread is inside."""
    last: Gathered | None = None
    """What was last gathered for one use. The model may be changing it."""

    def write_back(self) -> None:
        if (last := self.last) is not None:
            self.last = None
            last.write_back()
            Sharded.writes += 1  # On all ranks, also if only one has looked at its `data`.


_calls = _Calls()


def calls_and_writes() -> tuple[int, int]:
    """Return what stays the same within one call of a model, as long as no sharded tensor changes."""
    return _calls.outermost, Sharded.writes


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
    _calls.write_back()
    _calls.outermost += not _calls.depth
    _calls.depth += 1
    try:
        output = forward(*args, **kwargs) if unit is None else unit.run(forward, *args, **kwargs)
    finally:
        _calls.depth -= 1
        if not _calls.depth:
            now.last_shared = ()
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
        current = gather(parameter, unit.fetch_one if unit else _fetch)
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
