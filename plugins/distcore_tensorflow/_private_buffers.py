"""Changing how NumPy reads an eager tensor, through the private layout of its type."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from distcore import BackendError
from distcore_tensorflow import patches
from distcore_tensorflow._private import EagerTensor

_GetBuffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_BUFFER_SLOT = 20 * ctypes.sizeof(ctypes.c_void_p)
"""Where a type object points to its functions for the buffer protocol."""
_kept: list[Any] = []


@contextlib.contextmanager
def withholding_buffers(is_withheld: Callable[[tf.Tensor], bool]) -> Iterator[None]:
    """Have NumPy ask some eager tensors for their values, instead of reading their memory.

    A type that is written in C offers no way to do that from Python, so its slot is replaced.
    """
    patches.TENSOR_BUFFER.find()
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
        ("PyType_GetSlot", ctypes.pythonapi)
    )
    getter, releaser = get_slot(EagerTensor, 1), get_slot(EagerTensor, 2)
    slot = ctypes.c_void_p.from_address(id(EagerTensor) + _BUFFER_SLOT)
    before = slot.value
    if getter is None:
        yield
        return
    if before is None or ctypes.c_void_p.from_address(before).value != getter:
        raise BackendError("distcore does not know this Python's type objects. Use a release that it lists.")
    original = _GetBuffer(getter)

    def get(tensor: tf.Tensor, view: int, flags: int) -> int:
        try:
            return -1 if is_withheld(tensor) else original(tensor, view, flags)
        except Exception:  # No exception can leave a callback, and NumPy goes on to `__array__`.
            return -1

    callback = _GetBuffer(get)
    functions = (ctypes.c_void_p * 2)(ctypes.cast(callback, ctypes.c_void_p), releaser)
    _kept.append((callback, functions))  # Another thread may be inside when the scope ends.
    slot.value = ctypes.addressof(functions)
    try:
        yield
    finally:
        slot.value = before
