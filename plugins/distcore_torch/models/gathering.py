"""The form in which a running model gets its sharded parameters.

Gathering is a step of autograd's graph, whose backward is the reduce-scatter. The graph does not keep what
was gathered: it notes which weight it needs, and has it gathered again in the backward pass. Nothing is ever
freed under a tensor that the program or the graph still has.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.models.sharded_tensor import Sharded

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
