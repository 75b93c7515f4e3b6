"""Tensors that the shared-memory kernel can fill.

A tensor over a NumPy array would do, but freeing it takes the GIL. TensorFlow frees tensors on its own
threads, and DTensor waits for those while it holds the GIL. So TensorFlow is given a C function to
release this memory.
"""

import ctypes
import math
import struct
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from distcore.backend import Heap

_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_Bytes: Any = ctypes.c_char * (sys.maxsize // 2)
_NAME = b"dltensor"
_HEADER = struct.Struct("PiiiBBHPPQPP")
"""DLPack's DLManagedTensor: data, device, rank, dtype, shape, strides, offset, context and deleter."""
_CPU = 1
_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "b": 6}
"""By NumPy's kind, which is V for bfloat16."""


def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> tuple[tf.Tensor, np.ndarray]:
    """Return a new tensor, and a writable array over it that is valid for as long as the tensor is."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return tf.zeros(shape, dtype), np.empty(shape, dtype)
    boundary, front = Heap.alignment(size), _HEADER.size + 8 * len(shape)
    block, release = Heap.allocate(front + boundary + size)
    offset = front + -(block + front) % boundary
    memory = _Bytes.from_address(block)
    kind = _CODES[dtype.kind], 8 * dtype.itemsize, 1
    _HEADER.pack_into(
        memory, 0, block + offset, _CPU, 0, len(shape), *kind, block + _HEADER.size, 0, 0, 0, release
    )
    struct.pack_into(f"{len(shape)}q", memory, _HEADER.size, *shape)
    tensor = tf.experimental.dlpack.from_dlpack(_capsule(block, _NAME, None))
    return tensor, np.ndarray(shape, dtype, memory, offset)
