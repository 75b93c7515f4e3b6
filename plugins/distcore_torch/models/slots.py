"""Each distributed parameter's entry in the reducer that averages its gradient.

It also follows the parameter's changes, so that replicas that differ are noticed, and guards a gradient that
is not averaged yet.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from distcore import ArgumentError, UnsupportedError
from distcore.allreduce import Reduction
from distcore.backend import Replica
from distcore_torch import _private, patches
from distcore_torch._private import untraced
from distcore_torch.models.gradients import average_sparse, mean_gradient
from distcore_torch.models.hooks import GradientHooks

SLOTS = WeakIdKeyDictionary()
"""The slot of each distributed parameter. A parameter has one, however many runtimes are open."""


class Slot:
    """A parameter's hooks and its place in a reducer. It does not keep the parameter alive."""

    def __init__(
        self, reducer: Any, parameter: torch.Tensor, reduction: Reduction, model: int, index: int
    ) -> None:
        self.reducer = reducer
        self.model = model
        """The number of the call of `distribute` that brought the parameter."""
        self.number = hash((model, index))
        """Stands for the parameter on every rank. Unlike `position`, it never changes."""
        self.name = f"a parameter of shape {tuple(parameter.shape)}"
        self.parameter: Callable[[], torch.Tensor | None] = weakref.ref(parameter, self._summarize)
        self.reduction = reduction
        self.position = -1
        self.changed = False
        """Whether the gradient holds something that is not averaged yet."""
        self.like_gradient: Callable[[], torch.Tensor]
        """Makes a tensor like the last gradient, also once the parameter has been collected."""
        self.hooks: GradientHooks | None = None
        self._delivered: tuple[Callable[[], Any], int] | None = None
        self.writes = 0
        """The changes through `data` and through aliases that are gone. The version misses those."""
        self._aliases: list[tuple[weakref.ref[torch.Tensor], torch.Tensor]] = []
        """What `data` has returned, each with a tensor that shares its version and outlives it."""
        self._seen: tuple[int, int] | None = None
        """The version and the writes at the last gradient."""
        self._usual = 0, 0
        self._memory: torch.Tensor | None = None
        """Shares a trained parameter's memory and version, for `_summarize`."""
        self._last: tuple[int, tuple[float, float]] | None = None
        """The version and the summary of a parameter that the program has dropped."""

    def follow(self, alias: torch.Tensor) -> None:
        """Count the changes through a result of `data`."""
        self._count_writes()
        self._aliases.append((weakref.ref(alias), alias.detach()))

    def has_unusual_change(self) -> bool:
        """Whether this is the first gradient, or the parameter has changed more or less often than before."""
        if (parameter := self.parameter()) is None:
            return False
        before, self._seen = self._seen, (_private.version(parameter), self._count_writes())
        if before is None:
            self.note_memory(parameter)
        if before is None or before == self._seen:
            return before is None
        usual, self._usual = self._usual, (self._seen[0] - before[0], self._seen[1] - before[1])
        return usual != self._usual

    def note_memory(self, parameter: torch.Tensor) -> None:
        """Follow the memory that the parameter has now."""
        self._memory = None if self._seen is None else parameter.detach()

    def replica(self, step: str) -> Replica | None:
        """Return this rank's copy, unless more than an optimizer has changed it since its last gradient."""
        last: tuple[int, Any] | None = self._last
        if (tensor := self._memory) is not None and tensor.layout is torch.strided:
            last = _private.version(tensor), _private.shard_of(tensor)
        if last is None or self._seen is None:
            return None
        changes = last[0] - self._seen[0], self._count_writes() - self._seen[1]
        if any(changes) and changes != self._usual:
            return None
        return Replica(
            f"{step} {self.position} {any(changes)}", self.name[0].upper() + self.name[1:], last[1]
        )

    @untraced
    def _summarize(self, _: Any) -> None:
        """Let a dropped parameter's memory go, and keep enough to compare it. This may run at any time."""
        tensor, self._memory = self._memory, None
        if tensor is not None and tensor.layout is torch.strided:
            # It may also run where the device cannot be read, as in a loader's worker.
            with _private.unseen(), _private.outside_transforms(), contextlib.suppress(RuntimeError):
                summarize, shard = self.reducer.last_steps.summary_of, _private.shard_of(tensor)
                self._last = _private.version(tensor), _private.without_torch_dispatch(summarize, shard)

    def _count_writes(self) -> int:
        aliases, self._aliases = self._aliases, []
        for alias, twin in aliases:
            if alias() is None:
                self.writes += _private.version(twin)
            else:
                self._aliases.append((alias, twin))
        return self.writes + sum(_private.version(twin) for _, twin in self._aliases)

    def deliver(self, gradient: torch.Tensor) -> None:
        """Note that the parameter has been given an averaged gradient."""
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
        _install_patches()
        self.hooks = GradientHooks.of(parameter)
        self.hooks.slot, self._seen, self._usual = self, None, (0, 0)

    def average(self, gradient: torch.Tensor) -> torch.Tensor:
        """Return the mean of an ordinary parameter's gradient now, differentiably."""
        peers, reduction = self.reducer.peers, self.reduction.stateless()
        if gradient.is_sparse:
            return average_sparse(peers, reduction, gradient)
        mean = functools.partial(mean_gradient, peers, reduction, self.name)
        return peers.ops.linear(mean, mean, gradient)

    def release(self) -> None:
        self._memory = None
        if self.hooks is not None:
            self.hooks.leave_slot()
            self.hooks = None
        if (parameter := self.parameter()) is not None and SLOTS.get(parameter) is self:
            del SLOTS[parameter]


@untraced
def _get_data(parameter: torch.Tensor) -> torch.Tensor:
    alias = _private.data_of(parameter)
    if parameter in SLOTS:
        SLOTS[parameter].follow(alias)
    return alias


@untraced
def _set_data(parameter: torch.Tensor, value: torch.Tensor) -> None:
    _private.set_data(parameter, value)
    if parameter in SLOTS:
        SLOTS[parameter].writes += 1
        SLOTS[parameter].note_memory(parameter)


@untraced
def _get_grad(parameter: torch.Tensor) -> torch.Tensor | None:
    gradient = _private.grad_of(parameter)
    if (
        gradient is not None
        and _private.backward_id() >= 0
        and parameter in SLOTS
        and SLOTS[parameter].changed
    ):
        raise UnsupportedError(
            f"The .grad of {SLOTS[parameter].name} is used during backward(), before the ranks have averaged "
            "it. Use it after backward() returns, or in the parameter's register_post_accumulate_grad_hook."
        )
    return gradient


@untraced
def _set_grad(parameter: torch.Tensor, gradient: torch.Tensor | None = None) -> None:
    _get_grad(parameter)
    _private.set_grad(parameter, gradient)


GUARDED_GRAD = property(_get_grad, _set_grad, _set_grad)


@functools.cache
def _install_patches() -> None:
    patches.PARAMETER_DATA.install(lambda _: property(_get_data, _set_data))
    patches.PARAMETER_GRAD.install(lambda _: GUARDED_GRAD)
