"""An FSDP unit: parameters that are gathered together, and whose gradients are reduce-scattered together.

A unit is gathered when its module is called, and again when the backward pass reaches one of the results or
needs one of the weights. So a loss that a block keeps on itself, or a second derivative, finds them too.
Without `reshard_after_forward`, the backward pass takes what the unit's last call has gathered.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.models import gathering
from distcore_torch.models.gathering import Gathered
from distcore_torch.models.hooks import follow_backward
from distcore_torch.models.sharded_tensor import Sharded
from distcore_torch.parallel.fsdp.exchange import Exchange
from distcore_torch.parallel.fsdp.prefetch import Prefetch
from distcore_torch.rows.objects import map_outputs, ordinary


class Unit:
    """The parameters that are gathered together: a block's, or those of a model that are in no block."""

    def __init__(
        self,
        members: Sequence[Sharded],
        exchange: Exchange,
        prefetch: Prefetch,
        cache: dict[int, torch.Tensor],
        reshards: bool,
    ) -> None:
        self.members = members
        self.in_use: dict[int, Gathered] = {}
        """The gathered parameters while the module runs, by the parameter's id."""
        self.is_used = False
        """Whether the running call has read a member."""
        self.exchange, self.prefetch = exchange, prefetch
        self._cache = cache
        """The parts that a backward pass has gathered. Blocks share it, so it holds one at a time."""
        self._reshards = reshards
        self._kept: dict[tuple[int, ...], list[torch.Tensor]] = {}
        """The parts of the last call, by the members' versions, until a backward pass takes them."""

    @untraced
    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the module's forward function with the members gathered."""
        if self.in_use:
            return forward(*args, **kwargs)
        if is_forward_pass := _private.backward_id() < 0:
            self._kept = {}
        with gathering.recording():
            anchor, *parts = self._gather_for_call()
        self.in_use, self.is_used = dict(zip(map(id, self.members), parts, strict=True)), False
        try:
            with gathering.saving_no_weights():
                output = map_outputs(ordinary, forward(*args, **kwargs))
        finally:
            self.in_use = {}
        for part in parts:
            part.write_back()
        if not torch.is_grad_enabled():
            return output
        if is_forward_pass and not self._reshards:
            self._kept = {self._versions(): [part.detach() for part in parts]}
        reached = functools.partial(self._reached, set())
        return map_outputs(functools.partial(_follow, reached, None if self.is_used else anchor), output)

    def take(self, member: Sharded) -> Gathered | None:
        """Return a member's part, if the module is running and autograd would get from it to the member."""
        if (part := self.in_use.get(id(member))) is not None and torch.is_grad_enabled():
            if part.requires_grad != member.requires_grad:
                return None
            self.is_used = (
                self.is_used or part.requires_grad or not any(m.requires_grad for m in self.members)
            )
        return part

    def fetch_one(self, member: Sharded) -> torch.Tensor:
        """Return a member's part for a use outside the module's call. This gathers no other."""
        if (part := self.in_use.get(id(member))) is not None:
            return part.detach()
        part = self._cache.get(id(member))
        return member.stored.part(member.shard) if part is None else part

    def fetch(self, member: Sharded) -> torch.Tensor:
        """Return a member's part for the backward pass of a call."""
        if not self.in_use and _private.backward_id() >= 0:
            self.gather()
        return self.fetch_one(member)

    def gather(self) -> list[torch.Tensor]:
        """Return the members' parts. A backward pass keeps them until it has moved on."""
        if (number := _private.backward_id()) < 0:
            return _parts_of(self)
        if id(self.members[0]) not in self._cache:
            self._cache.clear()
            kept, self._kept = self._kept.get(self._versions()), {}
            parts = kept or self.prefetch.take(self, _parts_of, number)
            self._cache.update(zip(map(id, self.members), parts, strict=True))
            follow_backward(self._cache.clear, self._cache.clear)
            if not kept:
                self.prefetch.start_next()
        return [self._cache[id(member)] for member in self.members]

    def release(self) -> None:
        """Drop the parts that a backward pass has gathered."""
        if id(self.members[0]) in self._cache:
            self._cache.clear()

    def _versions(self) -> tuple[int, ...]:
        return tuple(map(_private.version, self.members))

    def _gather_for_call(self) -> Any:
        if _private.backward_id() >= 0:
            return _Finishing.apply(*_start(self))
        stamp = gathering.calls_and_writes(), torch.is_grad_enabled()
        transfer, token = self.prefetch.take(self, _start, stamp)
        if transfer.trainable != _trainable(self):
            transfer, token = _start(self)
        results = _Finishing.apply(transfer, token)
        self.prefetch.start_next()
        return results

    @untraced
    def _reached(self, passes: set[int], gradient: Any) -> None:
        """All ranks gather here, even one whose rows went through no layer of the block."""
        if (number := _private.backward_id()) not in passes:
            passes.add(number)
            self.gather()


class _Transfer:
    """A unit's tensors on their way between the two nodes below: parts forwards, and gradients backwards."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.trainable = _trainable(unit)
        self.parts: list[torch.Tensor] = []
        self.sent: Sequence[torch.Tensor | None] = ()
        """The gradients that a side stream may still be reading."""
        self.reduced: dict[int, torch.Tensor | None] = {}


def _parts_of(unit: Unit) -> list[torch.Tensor]:
    with unit.prefetch.stream():
        return unit.exchange.gather(unit.members)


def _trainable(unit: Unit) -> list[int]:
    return [i for i, member in enumerate(unit.members) if member.requires_grad]


def _start(unit: Unit) -> tuple[_Transfer, torch.Tensor]:
    transfer = _Transfer(unit)
    return transfer, _Starting.apply(transfer, *unit.members)


class _Starting(torch.autograd.Function):
    """Starts the gather. Backwards, it waits for the reduce-scatter.

    Autograd runs later nodes first. So if this node is made a block early, both collectives overlap with
    that block.
    """

    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, *members: Sharded) -> torch.Tensor:
        ctx.transfer, transfer.parts = transfer, transfer.unit.gather()
        ctx.set_materialize_grads(False)
        return torch.empty(0, dtype=torch.float32, device=members[0].device)

    @staticmethod
    @untraced
    def backward(ctx: Any, _: Any) -> tuple[Any, ...]:
        transfer = ctx.transfer
        transfer.unit.prefetch.scatters.join()
        transfer.sent = ()
        return None, *(transfer.reduced.pop(i, None) for i in range(len(transfer.unit.members)))


class _Finishing(torch.autograd.Function):
    """Hands out the parts, after a zero that keeps it in the graph if a call uses no weight.

    Backwards, it starts the reduce-scatter.
    """

    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, token: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.transfer, unit = transfer, transfer.unit
        ctx.set_materialize_grads(False)
        gathered, transfer.parts = transfer.parts, []
        parts = [gathering.as_gathered(m, p, unit.fetch) for m, p in zip(unit.members, gathered, strict=True)]
        ctx.mark_non_differentiable(*(p for p in parts if not p.parameter.requires_grad))
        return torch.zeros((), dtype=torch.float32, device=token.device), *parts

    @staticmethod
    @untraced
    def backward(ctx: Any, _: Any, *gradients: torch.Tensor | None) -> tuple[None, None]:
        transfer, unit = ctx.transfer, ctx.transfer.unit
        unit.release()
        members = [unit.members[i] for i in transfer.trainable]
        transfer.sent = [gradients[i] for i in transfer.trainable]
        if torch.is_grad_enabled():
            results = unit.exchange.scatter_differentiably(members, transfer.sent)
        else:
            with unit.prefetch.scatters.current():
                shards = unit.exchange.scatter(members, transfer.sent)
            results = [s if s is None else m.holding(s) for m, s in zip(members, shards, strict=True)]
        transfer.reduced = dict(zip(transfer.trainable, results, strict=True))
        return None, None


def _follow(
    reached: Callable[[Any], None], anchor: torch.Tensor | None, output: torch.Tensor
) -> torch.Tensor:
    if output.requires_grad:
        if anchor is not None:
            output = output + anchor.to(output.dtype)
        if not output.is_leaf:
            output.register_hook(reached)
    return output
