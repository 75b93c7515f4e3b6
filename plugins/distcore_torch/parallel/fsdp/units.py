"""An FSDP unit: parameters that are gathered together, and whose gradients are reduce-scattered together.

A unit is gathered when its module is called, and again when the backward pass reaches one of the results or
needs one of the weights. So a loss that a block keeps on itself, or a second derivative, finds them too.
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
from distcore_torch.parallel.fsdp.exchange import Exchange, part_shape
from distcore_torch.rows.objects import map_outputs, ordinary


class Unit:
    """The parameters that are gathered together: a block's, or those of a model that are in no block."""

    def __init__(
        self, members: Sequence[Sharded], exchange: Exchange, cache: dict[int, torch.Tensor]
    ) -> None:
        self.members = members
        self.in_use: dict[int, Gathered] = {}
        """The gathered parameters while the module runs, by the parameter's id."""
        self.is_used = False
        """Whether the running call has read a member."""
        self._exchange = exchange
        self._cache = cache
        """The parts that a backward pass has gathered. Blocks share it, so it holds one at a time."""

    @untraced
    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the module's forward function with the members gathered."""
        if self.in_use:
            return forward(*args, **kwargs)
        with gathering.recording():
            anchor, *parts = _Gathering.apply(self, *self.members)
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
        if _private.backward_id() < 0:
            return self._exchange.gather(self.members)
        if id(self.members[0]) not in self._cache:
            self._cache.clear()
            self._cache.update(zip(map(id, self.members), self._exchange.gather(self.members), strict=True))
            follow_backward(self._cache.clear, self._cache.clear)
        return [self._cache[id(member)] for member in self.members]

    def scatter(self, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """Return the members' gradients. One that no rank has stays None."""
        if id(self.members[0]) in self._cache:
            self._cache.clear()
        here = [gradient is not None for gradient in gradients]
        anywhere = self._exchange.begin("reduce the gradients of", self.members, here)
        members = [member for member, wanted in zip(self.members, anywhere, strict=True) if wanted]
        terms = [
            member.shard.new_zeros(part_shape(member)) if gradient is None else gradient
            for member, gradient, wanted in zip(self.members, gradients, anywhere, strict=True)
            if wanted
        ]
        if torch.is_grad_enabled() or not members:
            results = map(gathering.scatter, members, terms)
        else:
            results = map(Sharded.holding, members, self._exchange.scatter(members, terms))
        return [next(results) if wanted else None for wanted in anywhere]

    @untraced
    def _reached(self, passes: set[int], gradient: Any) -> None:
        """All ranks gather here, even one whose rows went through no layer of the block."""
        if (number := _private.backward_id()) not in passes:
            passes.add(number)
            self.gather()


class _Gathering(torch.autograd.Function):
    """Gathers a unit. Its first result is a zero that keeps it in the graph if a call uses no weight."""

    @staticmethod
    def forward(ctx: Any, unit: Unit, *members: Sharded) -> tuple[torch.Tensor, ...]:
        ctx.unit = unit
        ctx.set_materialize_grads(False)
        parts = [gathering.as_gathered(m, p, unit.fetch) for m, p in zip(members, unit.gather(), strict=True)]
        ctx.mark_non_differentiable(*(p for p in parts if not p.parameter.requires_grad))
        return torch.zeros((), dtype=torch.float32, device=members[0].device), *parts

    @staticmethod
    @untraced
    def backward(ctx: Any, _: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        return None, *ctx.unit.scatter(gradients)


def _follow(
    reached: Callable[[Any], None], anchor: torch.Tensor | None, output: torch.Tensor
) -> torch.Tensor:
    if output.requires_grad:
        if anchor is not None:
            output = output + anchor.to(output.dtype)
        if not output.is_leaf:
            output.register_hook(reached)
    return output
