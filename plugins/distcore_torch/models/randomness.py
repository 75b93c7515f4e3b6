"""Random draws inside a model that workers train apart, with parameter servers."""

from collections.abc import Callable
from typing import Any

from torch import nn

from distcore_torch import _private
from distcore_torch.rows import streams


@_private.uncompiled
def in_own_stream(
    worker: int, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run a model on draws that differ from other workers', although all seeded alike."""
    stream = streams.open_stream(streams.OWN_ROWS, worker)
    try:
        return forward(*args, **kwargs)
    finally:
        streams.close_stream(stream)
