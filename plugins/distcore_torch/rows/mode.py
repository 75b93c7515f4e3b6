"""Seeing the calls that have no batch among their arguments, while a module runs on whole batches.

Those are the tensors that it makes with a number of rows, its draws for the whole step, and its branches.
"""

import contextlib
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from distcore.backend import capture_scopes
from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.rows import counts, streams
from distcore_torch.rows.calls import found_in
from distcore_torch.rows.scope import mixes_rows, now
from distcore_torch.rows.tensor import Rows, dispatch

_READS_VALUES = {
    getattr(Tensor, name)
    for name in ("item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__")
} | {torch.equal, Tensor.equal, torch.allclose, Tensor.allclose, Tensor.__contains__, torch.is_nonzero}
"""With these, Python code can branch on a tensor's values."""
_TESTS = {Tensor.all, Tensor.__bool__}


class WholeBatches(TorchFunctionMode):
    @untraced
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (watch := now.watch) and func in _TESTS and not watch.has_positions and _is_test_for_packing():
            now.watch = None
            try:
                return self.__torch_function__(func, types, args, kwargs)
            finally:
                now.watch = watch
        if Rows in types:
            return dispatch(func, args, kwargs)
        if now.local:
            return func(*args, **kwargs)
        if found_in((args, kwargs), (Rows, *counts.KINDS), []):
            return dispatch(func, args, kwargs)
        if func in _READS_VALUES:
            mixes_rows()
        return streams.call_on_whole(func, *args, **kwargs)


def _is_test_for_packing() -> bool:
    """Whether transformers is looking for packed sequences in positions that no batch went into.

    A model that was given none has counted them itself, so any rows give the same answer in every call.
    """
    frames = [
        frame
        for frame, _ in traceback.walk_stack(sys._getframe(1))
        if frame.f_globals.get("__name__") == "transformers.masking_utils"
    ]
    is_test = bool(frames) and frames[0].f_code.co_name == "find_packed_sequence_indices"
    return is_test and type(frames[-1].f_locals.get("position_ids")) is Tensor


def mode_on() -> contextlib.AbstractContextManager[Any]:
    """Return a scope with the mode on."""
    return contextlib.nullcontext() if _is_on() else WholeBatches()


def mode_off() -> contextlib.AbstractContextManager[Any]:
    """Return a scope without the mode. Under another that the program has entered, it stays and idles."""
    return _private.without_mode() if _is_on() else contextlib.nullcontext()


def _is_on() -> bool:
    return isinstance(_private.innermost_mode(), WholeBatches)


def in_this_scope(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that has this thread's present scopes, even when a backward pass calls it."""
    scopes = capture_scopes()
    captured, has_mode = (now.local, now.in_model), now.in_model and streams.mark() == streams.WHOLE_BATCH

    @_private.uncompiled
    def run(*args: Any, **kwargs: Any) -> Any:
        before, (now.local, now.in_model) = (now.local, now.in_model), captured
        try:
            with scopes(), mode_on() if has_mode and not now.local else contextlib.nullcontext():
                return function(*args, **kwargs)
        finally:
            now.local, now.in_model = before

    return run
