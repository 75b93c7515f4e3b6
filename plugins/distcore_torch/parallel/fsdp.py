"""Fully sharded data parallelism: gathering the parameters that a batch axis splits, block by block.

A block is gathered when it is called, and again when the backward pass reaches one of its results or needs
one of its weights. So a loss that it keeps on itself, or a second derivative, finds the weights too.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from distcore.backend import Layout
from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.models import gathering
from distcore_torch.models.endings import follow_backward
from distcore_torch.models.exchange import Exchange, part_shape
from distcore_torch.models.gathering import Gathered
from distcore_torch.models.shards import Sharded
from distcore_torch.models.split import map_outputs, ordinary
from distcore_torch.models.stored import Stored
from distcore_torch.models.structure import callable_in
from distcore_torch.parallel.model import TorchModel
from distcore_torch.sharding import TorchSharding

_SEQUENCES = (nn.Sequential, nn.ModuleList)


def apply(model: TorchModel) -> None:
    """Divide the model into units, each of which is gathered when its module is called."""
    model.units = _find_units(model.model.modules(), model.layout, model.models.sharding)


class Unit:
    """The parameters that are gathered together: a block's, or those of a model that are in no block."""

    def __init__(
        self, members: Sequence[Sharded], exchange: Exchange, shelf: dict[int, torch.Tensor]
    ) -> None:
        self.members = members
        self.lent: dict[int, Gathered] = {}
        """While the module runs, by the parameter's id."""
        self.is_used = False
        """Whether the running call has read a member."""
        self._exchange = exchange
        self._shelf = shelf
        """The parts that a backward pass has gathered. A model's blocks take turns on one shelf."""

    @untraced
    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the module's forward function with the members gathered."""
        if self.lent:
            return forward(*args, **kwargs)
        with gathering.recording():
            anchor, *parts = _Gathering.apply(self, *self.members)
        self.lent, self.is_used = dict(zip(map(id, self.members), parts, strict=True)), False
        try:
            with gathering.saving_no_weights():
                output = map_outputs(ordinary, forward(*args, **kwargs))
        finally:
            self.lent = {}
        for part in parts:
            part.write_back()
        if not torch.is_grad_enabled():
            return output
        reached = functools.partial(self._reached, set())
        return map_outputs(functools.partial(_follow, reached, None if self.is_used else anchor), output)

    def take(self, member: Sharded) -> Gathered | None:
        """Return a member's part, if the module is running and autograd would get from it to the member."""
        if (part := self.lent.get(id(member))) is not None and torch.is_grad_enabled():
            if part.requires_grad != member.requires_grad:
                return None
            self.is_used = (
                self.is_used or part.requires_grad or not any(m.requires_grad for m in self.members)
            )
        return part

    def fetch_one(self, member: Sharded) -> torch.Tensor:
        """Return a member's part for a use outside the module's call. This gathers no other."""
        if (part := self.lent.get(id(member))) is not None:
            return part.detach()
        part = self._shelf.get(id(member))
        return member.stored.part(member.shard) if part is None else part

    def fetch(self, member: Sharded) -> torch.Tensor:
        """Return a member's part for the backward pass of a call."""
        if not self.lent and _private.backward_id() >= 0:
            self.gather()
        return self.fetch_one(member)

    def gather(self) -> list[torch.Tensor]:
        """Return the members' parts. A backward pass keeps them until it has moved on."""
        if _private.backward_id() < 0:
            return self._exchange.gather(self.members)
        if id(self.members[0]) not in self._shelf:
            self._shelf.clear()
            self._shelf.update(zip(map(id, self.members), self._exchange.gather(self.members), strict=True))
            follow_backward(self._shelf.clear, self._shelf.clear)
        return [self._shelf[id(member)] for member in self.members]

    def scatter(self, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """Return the members' gradients. One that no rank has stays None."""
        if id(self.members[0]) in self._shelf:
            self._shelf.clear()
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
    """The first result is a zero, through which a call that uses no weight still leads here."""

    @staticmethod
    def forward(ctx: Any, unit: Unit, *members: Sharded) -> tuple[torch.Tensor, ...]:
        ctx.unit = unit
        ctx.set_materialize_grads(False)
        parts = [gathering.hand_out(m, p, unit.fetch) for m, p in zip(members, unit.gather(), strict=True)]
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


def _find_units(roots: Sequence[nn.Module], layout: Layout, sharding: TorchSharding) -> dict[nn.Module, Unit]:
    """Return the modules at whose calls parameters are gathered. Any other is gathered at each use."""
    roots = callable_in(roots)
    fitting = {
        id(p): p for root in roots for p in root.parameters() if type(p) is Sharded and _axis_of(p.stored)
    }
    if not fitting:
        return {}
    axis: Any = Counter(_axis_of(p.stored) for p in fitting.values()).most_common(1)[0][0]
    along = functools.partial(sharding.network.along, layout.mesh)
    exchange = Exchange(
        along(layout.batch_axes), along(axis), along([a for a in layout.batch_axes if a != axis])
    )
    models = Counter(id(parameter) for root in roots for parameter in root.parameters())
    free = {key for key, p in fitting.items() if _axis_of(p.stored) == axis and models[key] == 1}
    units = {}
    for root in roots:
        homes = Counter(map(id, _uses(root)))
        shelf: dict[int, torch.Tensor] = {}
        for module in dict.fromkeys((*_blocks(root, _size(root)), root)):
            inside = Counter(map(id, _uses(module)))
            if keys := [key for key, count in inside.items() if key in free and count == homes[key]]:
                units[module] = Unit(
                    [fitting[key] for key in keys], exchange, {} if module is root else shelf
                )
                free -= set(keys)
    return units


def _uses(root: nn.Module) -> Iterator[torch.Tensor]:
    """Yield a parameter once for each module that has it."""
    return (parameter for module in root.modules() for parameter in module.parameters(recurse=False))


def _axis_of(stored: Stored) -> str | None:
    """Return the batch axis that splits a parameter, if there is just one and it has the dimension alone."""
    if len(stored.batch_cuts) != 1 or any(cut.leaves_out_a_peer for cut in stored.model_cuts.values()):
        return None
    axes = stored.axes[next(iter(stored.batch_cuts))]
    return axes[0] if len(axes) == 1 else None


def _blocks(module: nn.Module, whole: int) -> Iterator[nn.Module]:
    """Yield the outermost members of sequences. Those within may be experts, which not every rank runs."""
    for child in module.children():
        is_member = isinstance(module, _SEQUENCES) and type(child).forward is not nn.Module.forward
        opens = not is_member or isinstance(child, _SEQUENCES) or 2 * _size(child) > whole
        inner = list(_blocks(child, whole)) if opens else []
        yield from inner or ([child] if is_member else [])


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
