"""A tensor that looks whole to a model, while each rank holds a part of one dimension.

An operation with a rule in `RULES` runs on the parts. Any other reaches `__torch_dispatch__`, which gathers
the values once and runs it on the whole. That is below autograd, so views, in-place changes and custom
functions behave as on an ordinary tensor.
"""

from collections.abc import Callable
from typing import Any

import torch

from distcore import UnsupportedError
from distcore_torch import _private
from distcore_torch._private import outline_of
from distcore_torch.models.sharded_dim import ShardedDim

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

    def __init__(self, part: torch.Tensor, dim: int, cut: ShardedDim, parameter: str | None) -> None:
        self._gather = lambda: cut.joined(part, dim)
        self._whole: torch.Tensor | None = None
        self.parameter = parameter
        self.in_parts = True
        """False once the whole has been gathered: code may have changed it, and not the parts."""

    def whole(self) -> torch.Tensor:
        if self._whole is None:
            self._whole, self.in_parts = self._gather(), False
        return self._whole


class SplitTensor(torch.Tensor):
    """An activation or weight under tensor parallelism. Its gradient flows on to this rank's `part`."""

    memory: _Memory
    part: Any = None
    cut_dim: int
    cut: ShardedDim

    @staticmethod
    def of(part: torch.Tensor, dim: int, cut: ShardedDim, parameter: str | None = None) -> "SplitTensor":
        """Return the tensor of which each peer has a part. If it is a parameter, give its path."""
        shape = (*part.shape[:dim], cut.size, *part.shape[dim + 1 :])

        def wrap(value: torch.Tensor) -> SplitTensor:
            outline = torch.empty(shape, dtype=value.dtype, device="meta")
            return _around(_Memory(value.detach(), dim, cut, parameter), outline, value.device)

        return _Whole.apply(part, wrap, dim, cut).holding(part, dim, cut)

    def holding(self, part: torch.Tensor, dim: int, cut: ShardedDim) -> "SplitTensor":
        """Note which part of this tensor this rank has."""
        self.part, self.cut_dim, self.cut = part, dim, cut
        return self

    def gathered(self) -> torch.Tensor:
        """Return the values as an ordinary tensor, differentiably."""
        return self.cut.gather(self.part, self.cut_dim) if in_parts(self) else self.clone()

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
        if isinstance(first, SplitTensor):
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
        args, kwargs = _private.map_only(SplitTensor, _values, (args, kwargs))
        return func(*args, **kwargs)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, part: torch.Tensor, wrap: Callable[..., SplitTensor], dim: int, cut: ShardedDim
    ) -> SplitTensor:
        ctx.place = dim, cut
        return wrap(part)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        dim, cut = ctx.place
        return cut.take(gradient, dim), None, None, None


def in_parts(value: Any) -> bool:
    """Whether this is a split tensor on whose part a rule may compute."""
    if not isinstance(value, SplitTensor) or value.part is None or not value.memory.in_parts:
        return False
    return bool(value.part.requires_grad == value.requires_grad or not torch.is_grad_enabled())


def _around(memory: _Memory, outline: torch.Tensor, device: torch.device) -> SplitTensor:
    tensor = _private.without_memory(SplitTensor, outline, device)
    tensor.memory = memory
    return tensor


def _values(tensor: SplitTensor) -> torch.Tensor:
    return tensor.memory.whole().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
