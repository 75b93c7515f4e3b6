"""Working with torch.compile, which gets the modules that run on this rank's rows as ordinary tensors.

Python code that has whole batches runs eagerly around them.
"""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from distcore_torch.rows import _private, objects, streams
from distcore_torch.rows.scope import now
from distcore_torch.rows.tensor import Rows, Total


def has_whole_batches(variables: Iterable[Any]) -> bool:
    """Whether a function with these local variables must run eagerly."""
    if now.local:
        return False
    if now.in_model and streams.mark() == streams.WHOLE_BATCH:
        return True
    return bool(objects.search(list(variables), (Rows, Total)))


@_private.uncompiled
def call(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, is_outermost: bool) -> Any:
    """Call a module's ``forward`` with torch.compile's hook back in place, if there is one."""
    if now.compiler is None:
        return forward(*args, **kwargs)
    is_one_layer = type(module).__module__.startswith("torch.nn.") and not any(
        True for _ in module.children()
    )
    if is_one_layer and not is_outermost:
        return forward(*args, **kwargs)
    entry = _entry_of(type(module).__name__)
    before = _private.set_compiler(now.compiler)
    try:
        return entry(forward, args, kwargs)
    finally:
        _private.set_compiler(before)


def _enter(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@functools.lru_cache(1024)
def _entry_of(kind: str) -> Callable[..., Any]:
    """torch.compile starts in no function of PyTorch's own, and compiles each function only a few times."""
    return types.FunctionType(_enter.__code__.replace(co_name=kind), globals())
