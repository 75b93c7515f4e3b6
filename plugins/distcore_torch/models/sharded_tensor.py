"""DTensors that act like ordinary tensors: sharded parameters, and what a program computes from them.

Autograd sees whole tensors, and `shard_rules` runs each operation below it. A gradient that comes back to
one of these is either one of them, or an ordinary whole tensor that is yet to be averaged over the batch.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from distcore import UnsupportedError
from distcore_torch import _private, patches
from distcore_torch._private import untraced
from distcore_torch.models.gradients import mean_gradient
from distcore_torch.models.hooks import GradientHooks
from distcore_torch.models.sharded_parameter import TO_WRITE, ParameterLayout
from distcore_torch.models.slots import GUARDED_GRAD, SLOTS
from distcore_torch.rows.group import RowGroup
from distcore_torch.rows.scope import now
from distcore_torch.rows.total import numbers_for_model

_OWN = ("stored", "shard")


class Sharded(DTensor):
    """A tensor in a parameter's layout."""

    rule_for: ClassVar[Callable[[Any], Callable[..., Any]]]
    """Gives the function that runs an operator. `shard_rules`, which builds on this module, sets it."""
    writes: ClassVar[int] = 0
    """Goes up with each change of any such tensor."""
    stored: ParameterLayout
    shard: torch.Tensor
    """The memory that this rank has. Tensors that are aliases of each other have the same object."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Skip DTensor's constructor, which only disables the compiler and is slow."""

    @staticmethod
    def of(stored: ParameterLayout, shard: torch.Tensor) -> "Sharded":
        """Return the tensor of which this rank has this shard."""
        tensor = Sharded(shard, stored.native(shard.dtype), requires_grad=False)
        tensor.stored, tensor.shard = stored, shard
        return tensor

    @classmethod
    @untraced
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        Sharded.writes += _private.is_mutable(func)
        if torch.is_grad_enabled() and torch.Tag.pointwise in func.tags:
            _note_factors(args, kwargs or {})
        return Sharded.rule_for(func)(func, args, kwargs or {})

    @property
    def __tensor_flatten__(self) -> Any:
        """Hidden, so that `Module.to` assigns to `data`. Swapping the tensor would lose its hooks."""
        raise AttributeError("__tensor_flatten__")

    def values_here(self) -> torch.Tensor:
        """Return the whole, outside autograd. It may be this tensor's own memory."""
        return self.stored.whole(self.shard)

    def like(self, value: torch.Tensor) -> "Sharded":
        """Return a tensor that all ranks have alike in this one's layout, outside autograd."""
        shard = shard_in(self.stored, value)
        return Sharded.of(self.stored, self.stored.shard(values_of(value)) if shard is None else shard)

    # Gradients

    grad = GUARDED_GRAD

    @property
    def is_scattered(self) -> bool:
        """Whether a batch axis splits it, so that `settle` also averages."""
        return type(self) is Sharded and bool(self.stored.batch_cuts)

    @property
    def is_reduced(self) -> bool:
        """Whether the result of `settle` needs no averaging."""
        return self.is_scattered or self.stored.batch.size == 1

    def settle(self, gradient: torch.Tensor) -> torch.Tensor:
        """Return a gradient of this tensor in its layout, differentiably."""
        stored = self.stored
        if type(gradient) is Sharded and gradient.stored is stored:
            return gradient

        def forward(value: torch.Tensor) -> Sharded:
            if (shard := shard_in(stored, value)) is None:
                part = values_of(value)
                for dim, cut in stored.model_cuts.items():
                    part = cut.own(part, dim)
                shard = stored.reduced(part)
            return Sharded.of(stored, shard)

        return stored.batch.ops.linear(forward, lambda second: _copied(forward(second)), gradient)

    def average(self, gradient: torch.Tensor) -> torch.Tensor:
        """Return the mean over the batch of a gradient that `settle` has not reduced, differentiably."""
        stored = self.stored

        def mean(value: torch.Tensor) -> Sharded:
            shard = self.like(value).shard
            return self.holding(mean_gradient(stored.batch, stored.reduction.stateless(), stored.path, shard))

        return stored.batch.ops.linear(mean, mean, gradient)

    def passed_on(self, gradient: torch.Tensor) -> torch.Tensor:
        """Return a gradient in this tensor's layout. It is averaged now, unless a leaf's hook will."""
        gradient = self.settle(gradient)
        return gradient if self.is_leaf or self.is_reduced else self.average(gradient)

    def holding(self, shard: torch.Tensor) -> "Sharded":
        """Return a tensor in the layout that `like` gives."""
        return Sharded.of(self.stored, shard)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        torch.Tensor.requires_grad_(self, requires_grad)
        if requires_grad and self.is_leaf:
            GradientHooks.of(self)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            self.assign(value)
        elif name == "requires_grad":
            self.requires_grad_(value)
        elif name == "grad" and isinstance(value, torch.Tensor) and value.shape == self.shape:
            is_placed = type(value) is Sharded and value.stored is self.stored
            super().__setattr__(name, value if is_placed else self.like(value))
        else:
            super().__setattr__(name, value)

    def assign(self, value: torch.Tensor) -> None:
        """Take other memory, as assigning to `data` does."""
        stored = self.stored
        if value.shape != self.shape:
            raise UnsupportedError(
                f"{stored.path} is sharded, so assigning to .data cannot give it the shape "
                f"{tuple(value.shape)}. Change its size before distribute, or give its module a new "
                "nn.Parameter."
            )
        if (shard := shard_in(stored, value)) is None:
            if isinstance(value, Sharded) and is_parameter_memory(value.shard):
                raise UnsupportedError(
                    f"{stored.path} cannot share the memory of {value.stored.path}, which is laid out "
                    "differently. Give both modules one nn.Parameter before distribute, or use data.copy_()."
                )
            stored.require_all_ranks("assign to")
            shard = stored.shard(stored.from_rank_0([values_of(value)])[0])
            if not isinstance(value, DTensor):
                vars(shard)["source"] = weakref.ref(_private.viewed(value)), _private.version(value)
        if isinstance(self, nn.Parameter):
            keep_as_parameter(shard)
        _private.set_dtensor_data(self, Sharded.of(stored, shard))
        self.shard = shard
        Sharded.writes += 1
        if self in SLOTS:
            SLOTS[self].note_memory(self)

    def check_source(self) -> None:
        """Refuse a change of the tensor that `assign` copied, since one device would share its memory."""
        reference, version = vars(self.shard).get("source", (None, 0))
        if reference and (source := reference()) is not None and _private.version(source) != version:
            raise UnsupportedError(
                f"The tensor that was assigned to the .data of {self.stored.path} has changed since, and a "
                "sharded parameter cannot share its memory. Assign it again after each change."
            )

    # What DTensor would answer from this rank's shard, or not at all

    def full_tensor(self, *, grad_placements: Any = None) -> torch.Tensor:
        """Return the whole as an ordinary tensor. Its gradient is averaged over the batch."""
        return self.stored.batch.ops.linear(_copied, self.passed_on, self)

    def tolist(self) -> Any:
        return self.values_here().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.values_here().detach().requires_grad_(self.requires_grad).numpy(force=force)

    def untyped_storage(self) -> Any:
        """PyTorch would return one with a null pointer, on which `share_memory_` crashes."""
        raise UnsupportedError(
            f"{self.stored.path} is sharded, and has no single block of memory to share or to write. Use its "
            f"full_tensor(). {TO_WRITE}"
        )

    def __dlpack__(self, **options: Any) -> Any:
        return self.values_here().detach().requires_grad_(self.requires_grad).__dlpack__(**options)

    def __repr__(self) -> str:
        return super().__repr__() if self.stored.cuts else repr(self.shard)

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.ndim == 0 else format(str(self), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        whole = _copied(self)
        if isinstance(self, nn.Parameter):
            whole = nn.Parameter(whole, self.requires_grad)
        return whole.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sharded":
        result = memo[id(self)] = self.detach().clone()
        vars(result).update(copy.deepcopy({k: v for k, v in vars(self).items() if k not in _OWN}, memo))
        if isinstance(self, nn.Parameter):
            keep_as_parameter(result.shard)
        elif self.is_leaf and self.grad is not None:
            result.grad = copy.deepcopy(self.grad, memo)
        return result.requires_grad_(self.requires_grad)


class Whole(Sharded):
    """A result that every rank has in full, such as a norm. `stored` is that of a tensor it came from."""

    @staticmethod
    def of(stored: ParameterLayout, shard: torch.Tensor) -> "Whole":
        tensor = _private.as_subclass(Whole, shard)  # With memory, for ``torch.tensor([norm, ...])``.
        tensor.stored, tensor.shard = stored, shard
        return tensor

    @property
    def _spec(self) -> Any:
        mesh = self.stored.mesh
        return _private.dtensor_spec(mesh, (Replicate(),) * mesh.ndim, self)

    @property
    def _local_tensor(self) -> torch.Tensor:
        return self.values_here()

    def values_here(self) -> torch.Tensor:
        return self.shard

    def like(self, value: torch.Tensor) -> "Whole":
        return self.holding(values_of(value).detach())

    def holding(self, shard: torch.Tensor) -> "Whole":
        return Whole.of(self.stored, shard)

    def settle(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient

    def assign(self, value: torch.Tensor) -> None:
        self.shard, self.__class__ = values_of(value).detach(), Whole
        self.__dict__.pop("steps", None)
        _private.set_data(self, self.holding(self.shard))

    def __repr__(self) -> str:
        return repr(self.values_here())


class View(Whole):
    """A view of a `Sharded`, such as a slice. Reading it gathers, and writing to it changes the shards."""

    steps: tuple[Callable[[torch.Tensor], torch.Tensor], ...]

    @staticmethod
    def onto(base: Sharded, step: Callable[[torch.Tensor], torch.Tensor], outline: torch.Tensor) -> "View":
        """Return what a view operation makes of a tensor, given what it makes of a meta tensor."""
        tensor = _private.without_memory(View, outline, base.device)
        tensor.stored, tensor.shard = base.stored, base.shard
        tensor.steps = (*getattr(base, "steps", ()), step)
        return tensor

    def within(self, whole: torch.Tensor) -> torch.Tensor:
        """Return the same view of the gathered base."""
        return functools.reduce(lambda tensor, step: step(tensor), self.steps, whole.detach())

    def values_here(self) -> torch.Tensor:
        return self.within(self.stored.whole(self.shard))

    def __deepcopy__(self, memo: dict[int, Any]) -> Sharded:
        return self.detach().clone().requires_grad_(self.requires_grad)


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return any tensor as an ordinary one, outside autograd."""
    if isinstance(tensor, Sharded):
        return tensor.values_here()
    return _private.arrived(tensor.detach().full_tensor()) if isinstance(tensor, DTensor) else tensor


def shard_in(stored: ParameterLayout, tensor: Any) -> torch.Tensor | None:
    """Return a tensor's shard, if it has this layout."""
    if type(tensor) is Sharded:
        return tensor.shard if tensor.stored is stored or tensor.stored.is_like(stored) else None
    if type(tensor) is not DTensor:
        return None
    layout = tensor.shape, tensor.placements, tensor.device_mesh
    fits = layout == (stored.shape, stored.placements, stored.mesh)
    return _private.arrived(_private.shard_of(tensor)).detach() if fits else None


def keep_as_parameter(shard: torch.Tensor) -> torch.Tensor:
    """Note that this memory is a parameter's."""
    vars(shard)["is_parameter"] = True
    return shard


def is_parameter_memory(shard: torch.Tensor) -> bool:
    """See `keep_as_parameter`."""
    return "is_parameter" in vars(shard)


def _note_factors(args: Any, kwargs: dict[str, Any]) -> None:
    """Have the numbers in a penalty compared. Each shard would get its own rank's, which no result shows."""
    group = RowGroup.latest
    has_gradient = any(isinstance(each, Sharded) and each.requires_grad for each in args)
    if has_gradient and group is not None and not (group.is_closed or now.local):
        group.operands.note_scalars(numbers_for_model(args, kwargs))


def _copied(tensor: Sharded) -> torch.Tensor:
    values = tensor.values_here()
    return values if type(tensor) is Sharded and tensor.stored.cuts else values.clone()


def _may_assign(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Runs before ``target.data = source``, which would give an ordinary target a null pointer."""
    if type(source) in (Sharded, View) and not isinstance(target, Sharded):
        raise UnsupportedError(
            f"An ordinary tensor's .data cannot be set to a tensor that comes from {source.stored.path}, "
            "which is sharded. Assign its full_tensor(), or use data.copy_()."
        )
    return bool(patches.DATA_ASSIGNMENT.find().decompose(target, source))


_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl(patches.DATA_ASSIGNMENT.find(), _may_assign, "PythonTLSSnapshot")
for _patch in patches.FOREACH_TYPES:
    _patch.find().extend((Sharded, Whole))
