"""Noting the numbers that the program reads from global arrays, which it must not sum over ranks."""

import functools
import os
import sys
from collections.abc import Callable, Collection
from typing import Any

from distcore.backend import is_user_code
from distcore.tensors import totals
from distcore_jax import patches

_GUARDS = os.path.dirname(__file__)
_is_user_code = functools.cache(is_user_code)


def watch(parameter_shapes: Callable[[], Collection[tuple[int, ...]]]) -> None:
    """Start noting, for the rest of the process."""

    def note_rows(array: Any, _: Any) -> None:
        shape = array.aval.shape
        if shape[:1] != array.sharding.shard_shape(shape)[:1] and shape not in parameter_shapes():
            totals.note_count()

    for patch in patches.READ_VALUES:
        patch.install(lambda method: _noting(method, lambda _, value: totals.note_read(value)))
    patches.READ_LENGTH.install(lambda method: _noting(method, note_rows))
    patches.READ_SHAPE.install(lambda shape: property(_noting(shape.fget, note_rows)))


def _noting(method: Callable[..., Any], note: Callable[[Any, Any], None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def read(array: Any, *args: Any, **kwargs: Any) -> Any:
        value = method(array, *args, **kwargs)
        if not array.is_fully_addressable and _is_read_by_program():
            note(array, value)
        return value

    return read


def _is_read_by_program() -> bool:
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_GUARDS) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_name == "_device_get" or _is_user_code(frame.f_code.co_filename)
