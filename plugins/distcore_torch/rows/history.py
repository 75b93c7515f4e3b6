"""A checksum of the operations that led to a batch or a total, which ranks compare when they exchange it.

It shows a branch or a loop that went another way on one rank. What a rank computes only for its log leads to
no exchange, and so does not count. Inside a model it stands still, since one rank may run a module on whole
batches and another on ordinary tensors, except in modules that have a generator of their own.
"""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import xxhash

from distcore.backend import is_user_code
from distcore_torch.rows.scope import now

_KEEPING_VALUES = frozenset(
    """to cuda cpu pin_memory contiguous clone detach detach_ requires_grad_ as_tensor asarray new_tensor
    numpy tolist __array__ __reduce_ex__""".split()  # noqa: SIM905
)
"""Ranks may differ in whether they call these, and in the number of the device that they give them."""
_FORWARDING = {"torch.overrides", "torch._tensor", "torch.functional", "torch.nn.functional"} | {
    f"distcore_torch.rows.{name}" for name in ("tensor", "total", "mode", "streams", "batches")
}
_is_user_code = functools.cache(is_user_code)


def is_step(func: Any) -> bool:
    """Whether all ranks must make this call with the same integers. distcore's own pick a rank's part."""
    if getattr(func, "__name__", "") in _KEEPING_VALUES:
        return False
    if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
        return False
    frame = sys._getframe(1)
    while (module := frame.f_globals.get("__name__", "")) in _FORWARDING and frame.f_back:
        frame = frame.f_back
    return not module.startswith(("distcore.", "distcore_torch.")) or _is_user_code(frame.f_code.co_filename)


def is_moving() -> bool:
    """Whether operations add to the history at the moment."""
    return not now.in_model or now.has_generator


def after(code: Any, inputs: Iterable[Any]) -> int:
    """Return the history of the result of a function or a class, given its batches, totals and strings."""
    known = (_of_text(each) if type(each) is str else each.history for each in inputs)
    return hash((_of_text(getattr(code, "__name__", "")), *known))


def of_first(inputs: Iterable[Any]) -> int:
    """Return that of a call which is no step."""
    return next((each.history for each in inputs if type(each) is not str), 0)


@functools.lru_cache(4096)
def _of_text(text: str) -> int:
    """Python's own hash of a string differs between processes."""
    return xxhash.xxh32_intdigest(text.encode(errors="replace"))
