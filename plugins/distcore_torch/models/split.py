"""A tensor that looks whole to a model, while each rank holds a part of one dimension.

An operation with a rule in `RULES` runs on the parts. Any other reaches `__torch_dispatch__`, which gathers
the values once and runs it on the whole. That is below autograd, so views, in-place changes and custom
functions behave as on an ordinary tensor.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from distcore import UnsupportedError
from distcore_torch import _private
from distcore_torch._private import outline_of
from distcore_torch.models.cuts import Cut
from distcore_torch.rows.tensor import Rows

RULES: dict[Any, Callable[..., Any]] = {}
"""By PyTorch function. A rule takes the function and its arguments, and returns None if it does not apply.

Whether it applies must follow from what all peers have in common, never from the size of a part.
"""

_READS_MEMORY = {
    getattr(torch.Tensor, name)
    for name in (
        *("__array__", "__deepcopy__", "__dlpack__", "__reduce_ex__", "__repr__"),
        *("data_ptr", "numpy", "tolist", "untyped_storage"),
    )
}
_aten = torch.ops.aten
_STRIDED_VIEWS = {
    *(_aten.alias.default, _aten.detach.default, _aten.expand.default, _aten.permute.default),
    *(_aten.select.int, _aten.slice.Tensor, _aten.t.default, _aten.transpose.int),
    *(_aten.unsqueeze.default, _aten.view.default),
}
"""These need no values, so they gather nothing."""
_WATCHES_GRADIENT = {
    getattr(torch.Tensor, name) for name in ("detach_", "register_hook", "requires_grad_", "retain_grad")
}


class _Memory:
    """The values of a split tensor, shared with its views."""

    def __init__(self, part: torch.Tensor, dim: int, cut: Cut, parameter: str | None) -> None:
        self._gather = lambda: cut.joined(part, dim)
        self._whole: torch.Tensor | None = None
        self.parameter = parameter
        self.in_parts = True
        """Whether the parts still stand for the tensor. Whoever has seen the whole may have changed it."""

    def whole(self) -> torch.Tensor:
        if self._whole is None:
            self._whole, self.in_parts = self._gather(), False
        return self._whole


class Split(torch.Tensor):
    """See the module. `part` has its own autograd history, to which this tensor's leads."""

    memory: _Memory
    part: Any = None
    cut_dim: int
    cut: Cut

    @staticmethod
    def of(part: torch.Tensor, dim: int, cut: Cut, parameter: str | None = None) -> "Split":
        """Return the tensor of which each peer has a part. If it is a parameter, give its path."""
        shape = (*part.shape[:dim], cut.size, *part.shape[dim + 1 :])

        def wrap(value: torch.Tensor) -> Split:
            outline = torch.empty(shape, dtype=value.dtype, device="meta")
            return _around(_Memory(value.detach(), dim, cut, parameter), outline, value.device)

        return _Whole.apply(part, wrap, dim, cut).holding(part, dim, cut)

    def holding(self, part: torch.Tensor, dim: int, cut: Cut) -> "Split":
        """Note which part of this tensor this rank has."""
        self.part, self.cut_dim, self.cut = part, dim, cut
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _private.without_torch_function():
            if func in RULES and "out" not in kwargs:
                if (result := RULES[func](func, *args, **kwargs)) is not None:
                    return result
            elif func in _READS_MEMORY:
                return func(_values(args[0]).detach(), *args[1:], **kwargs)
            elif func in _WATCHES_GRADIENT:
                args[0].memory.in_parts = False
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, Split):
            if torch.Tag.inplace_view in func.tags:
                first.memory.in_parts = False
                return _private.without_torch_dispatch(func, *args, **kwargs)
            if func in _STRIDED_VIEWS:
                return _around(first.memory, func(outline_of(first), *args[1:], **kwargs), first.device)
            if first.memory.parameter and any(
                x is first for x in _private.written_arguments(func, args, kwargs)
            ):
                raise UnsupportedError(
                    f"The model changes {first.memory.parameter} while it runs, with {func}, but the plan "
                    "splits that parameter. Leave it unsplit, or change it outside the model."
                )
        args, kwargs = _private.map_only(Split, _values, (args, kwargs))
        return func(*args, **kwargs)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, wrap: Callable[..., Split], dim: int, cut: Cut) -> Split:
        ctx.place = dim, cut
        return wrap(part)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        dim, cut = ctx.place
        return cut.take(gradient, dim), None, None, None


def in_parts(value: Any) -> bool:
    """Whether this is a split tensor on whose part a rule may compute."""
    if not isinstance(value, Split) or value.part is None or not value.memory.in_parts:
        return False
    return bool(value.part.requires_grad == value.requires_grad or not torch.is_grad_enabled())


def ordinary(value: Any) -> Any:
    """Return a split tensor's values as an ordinary tensor, differentiably, and anything else as it is."""
    if type(value) is Rows:
        return value.like(ordinary(value.part))
    if in_parts(value):
        return value.cut.gather(value.part, value.cut_dim)
    return value.clone() if isinstance(value, Split) else value


def map_outputs(function: Callable[[torch.Tensor], torch.Tensor], output: Any) -> Any:
    """Apply a function to the tensors that a module returned. If it changes none, return the same object."""
    leaves, rebuild = _private.flatten(output)
    mapped = []
    for leaf in leaves:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            for field in dataclasses.fields(leaf):
                object.__setattr__(leaf, field.name, map_outputs(function, getattr(leaf, field.name, None)))
        mapped.append(function(leaf) if isinstance(leaf, torch.Tensor) else leaf)
    return output if all(new is old for new, old in zip(mapped, leaves, strict=True)) else rebuild(mapped)


def _around(memory: _Memory, outline: torch.Tensor, device: torch.device) -> Split:
    tensor = _private.without_memory(Split, outline, device)
    tensor.memory = memory
    return tensor


def _values(tensor: Split) -> torch.Tensor:
    return tensor.memory.whole().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
