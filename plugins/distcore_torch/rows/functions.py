"""The program's code that a backward pass runs: custom functions, checkpoints and modules' hooks."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.patches import SINCE_2_14
from distcore_torch.rows import history, leaves
from distcore_torch.rows.guards import is_bookkeeping
from distcore_torch.rows.mode import in_this_scope
from distcore_torch.rows.rules.gradients import Place, carried, place_of, shown
from distcore_torch.rows.scope import mixes_rows, now
from distcore_torch.rows.tensor import Rows, part_of, rows_in
from distcore_torch.rows.total import as_total


@_private.uncompiled
def apply_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for ``function.apply``."""
    apply = _private.FUNCTION_APPLY.__get__(None, function)
    if Rows not in map(type, args):
        return apply(*args, **kwargs)
    return _apply_to_batches(apply, function, args, kwargs)


@untraced
def _apply_to_batches(apply: Callable[..., Any], function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if SINCE_2_14 and _private.has_setup_context(function):  # Earlier releases fill in the defaults first.
        (bound := inspect.signature(function.forward).bind(*args, **kwargs)).apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    given = tuple(map(part_of, args))
    if now.local:
        return apply(*given, **kwargs)
    if is_bookkeeping(function) and function is not CheckpointFunction:
        places = [place_of(arg) for arg in args if isinstance(arg, Tensor)]  # It returns its tensors.
        result = _placed(apply(*given, **kwargs), places)
        for new, old in zip(rows_in([result]), (arg for arg in args if type(arg) is Rows), strict=False):
            new.history = old.history
        return result
    mixes_rows()
    call = _Call(function, args, kwargs)
    for arg in args:
        if isinstance(arg, Tensor) and type(arg) is not Rows:
            leaves.adopt(arg, call.group)
    past = history.after(function, rows_in(args))
    result = _placed(_OnBatches.apply(call, *given), call.outputs)
    for rows in rows_in([result]):
        rows.history = past
    return result


def _placed(result: Any, places: list[Place]) -> Any:
    if not isinstance(result, tuple):
        return _placed((result,), places)[0]
    return tuple(
        each if place is None else Rows.of(each, *place) for each, place in zip(result, places, strict=True)
    )


class _Call:
    """One call of a custom function, and the context that its code sees."""

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.arguments = function, (args, kwargs)
        self.inputs = list(map(place_of, args))
        self.outputs: list[Place] = []
        self.group = next(filter(None, self.inputs))[1].group
        self.backward = in_this_scope(function.backward)
        self.context = _Context()


class _Context:
    _native: Any = None
    """Autograd's own, while a pass runs. It refers to this one."""
    _saved: tuple[Place, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self._saved = tuple(map(place_of, tensors))
        self._native.save_for_backward(*map(part_of, tensors))

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return _placed(self._native.saved_tensors, list(self._saved))

    @property
    def needs_input_grad(self) -> tuple[bool, ...]:
        return self._native.needs_input_grad[1:]

    def mark_dirty(self, *tensors: Any) -> None:
        self._native.mark_dirty(*map(part_of, tensors))

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self._native.mark_non_differentiable(*map(part_of, tensors))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)


class _OnBatches(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *parts: Any) -> Any:
        (args, kwargs), call.arguments = call.arguments, ((), {})
        ctx.call, call.context._native = call, ctx
        try:
            if _private.has_setup_context(call.function):
                result = call.function.forward(*args, **kwargs)
                call.function.setup_context(call.context, args, result)
            else:
                result = call.function.forward(call.context, *args, **kwargs)
        finally:
            call.context._native = None
        call.outputs = list(map(place_of, result if isinstance(result, tuple) else (result,)))
        return tuple(map(part_of, result)) if isinstance(result, tuple) else part_of(result)

    @staticmethod
    @untraced
    def backward(ctx: Any, *gradients: Any) -> Any:
        call = ctx.call
        true = [
            as_total(call.group.mean(gradient))
            if gradient is not None and place is None
            else shown(gradient, place)
            for gradient, place in zip(gradients, call.outputs, strict=True)
        ]
        call.context._native = ctx
        try:
            results = call.backward(call.context, *true)
        finally:
            call.context._native = None
        results = results if isinstance(results, tuple) else (results,)
        return None, *map(carried, results, call.inputs)


def start_checkpoint(native: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Have a non-reentrant checkpoint save this rank's rows, and recompute its function on whole batches."""
    # The function's arguments come as one tuple or, before PyTorch 2.14, after the checkpoint's settings.
    places = list(map(place_of, args[0] if SINCE_2_14 else args[native.__code__.co_argcount - 1 :]))
    given = (tuple(map(part_of, args[0])), *args[1:]) if SINCE_2_14 else map(part_of, args)

    @_private.uncompiled
    def run(*saved: Any, **kwargs: Any) -> Any:
        return function(*_placed(saved, places), **kwargs)

    return native(in_this_scope(run), *given, **kwargs)


def start_reentrant_checkpoint(native: Any, context: Any, function: Callable[..., Any], /, *args: Any) -> Any:
    """Have a reentrant checkpoint recompute its function in the scopes of this call."""
    return native(context, in_this_scope(function), *args)


def apply_hooks(runner: Any, native: Any, register: Any, values: tuple[Any, ...]) -> Any:
    """Note where a call's inputs and then its outputs have their rows, for its module's backward hooks."""
    if not now.local:
        places = runner.__dict__.setdefault("places", [])
        places.append(list(map(place_of, values)))
        if len(places) == 2 and any(any(each) for each in places):
            runner.user_hooks = [_on_batches(hook, *places) for hook in runner.user_hooks]
            runner.user_pre_hooks = [_on_batches(hook, places[1]) for hook in runner.user_pre_hooks]
    return native(runner, register, values)


def _on_batches(hook: Callable[..., Any], *places: list[Place]) -> Callable[..., Any]:
    def run(module: Any, *gradients: tuple[Any, ...]) -> Any:
        result = hook(module, *(tuple(map(shown, *pair)) for pair in zip(gradients, places, strict=True)))
        return None if result is None else tuple(map(carried, result, places[0]))

    return run
