"""Noting the numbers that the program reads from global arrays, which it must not sum over ranks."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from distcore.backend import is_user_code
from distcore.tensors import Totals
from distcore_jax._private import ConcreteArray


@functools.cache
def watch() -> None:
    """Start noting, for the rest of the process."""
    for name in ("__float__", "__int__", "item", "tolist", "__array__"):
        setattr(ConcreteArray, name, _noting(getattr(ConcreteArray, name)))
    length = ConcreteArray.__len__

    def count(array: Any) -> int:
        rows: int = length(array)
        is_split = not (array.is_fully_addressable or array.is_fully_replicated)
        if is_split and _is_read_by_program():
            Totals.note_rows(rows)
        return rows

    ConcreteArray.__len__ = count


def _noting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def read(array: Any, *args: Any, **kwargs: Any) -> Any:
        value = method(array, *args, **kwargs)
        if not array.is_fully_addressable and _is_read_by_program():
            Totals.note_read(value)
        return value

    return read


def _is_read_by_program() -> bool:
    frame = sys._getframe(1)
    while os.path.dirname(frame.f_code.co_filename) == os.path.dirname(__file__) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_name == "_device_get" or is_user_code(frame.f_code.co_filename)
