"""Working with torch.compile, which gets the modules that run on this rank's rows as ordinary tensors.

Python code that has whole batches runs eagerly around them.
"""

import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from distcore_torch import _private, patches
from distcore_torch.rows import objects, streams
from distcore_torch.rows.scope import now
from distcore_torch.rows.tensor import Rows
from distcore_torch.rows.total import Total

_graph_sizes: list[int] = []
"""The number of nodes at the start of each call that is being traced."""


def install_patch() -> None:
    """Patch the compiler now if it has been imported, and otherwise when the program first compiles."""
    patch = functools.cache(lambda: patches.COMPILE_FRAME.install(_skipping_whole_batches))

    def patch_first(native: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(native)(lambda *args, **kwargs: patch() or native(*args, **kwargs))

    if "torch._dynamo.convert_frame" in sys.modules:
        patch()
    else:
        patches.COMPILE.install(patch_first)


def _skipping_whole_batches(native: Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo import convert_frame

    def convert(self: Any, frame: Any, *args: Any) -> Any:
        if convert_frame.trace_rules.check(frame.f_code) or not _has_whole_batches(frame.f_locals.values()):
            return native(self, frame, *args)
        _private.count_as_compiled()
        return convert_frame.ConvertFrameReturn(apply_to_code=False)

    return convert


def _has_whole_batches(variables: Iterable[Any]) -> bool:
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
    is_one_layer = type(module).__module__.startswith("torch.nn.") and not _private.child_table(module)
    if is_one_layer and not is_outermost:
        return forward(*args, **kwargs)
    entry = _entry_of(type(module).__name__)
    before = _private.set_compiler(now.compiler)
    try:
        return entry(forward, args, kwargs)
    finally:
        _private.set_compiler(before)


def call_unless_it_draws(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Trace a model's call for torch.compile, but break the graph at it if that has added a random draw.

    Python then makes the call, and gives the compiled model a stream of this rank's own.
    """
    from torch._dynamo.comptime import comptime

    comptime(_note_graph_size)
    output = forward(*args, **kwargs)
    comptime(_break_at_draws)
    return output


def _note_graph_size(tracer: Any) -> None:
    _graph_sizes.append(len(tracer.graph().nodes))


def _break_at_draws(tracer: Any) -> None:
    nodes = tracer.graph().nodes
    for node in itertools.islice(reversed(nodes), max(len(nodes) - _graph_sizes.pop(), 0)):
        func = getattr(Tensor, node.target, None) if node.op == "call_method" else node.target
        if func in streams.DRAWS and streams.may_draw(func, node.args, node.kwargs):
            tracer.graph_break("The model draws random numbers, which must differ between the ranks' rows.")


def _enter(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@functools.lru_cache(1024)
def _entry_of(kind: str) -> Callable[..., Any]:
    """Copy `_enter` for a class: torch.compile skips PyTorch's code, and limits recompiles per function."""
    return types.FunctionType(_enter.__code__.replace(co_name=kind), globals())
