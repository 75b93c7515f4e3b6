"""Element types. The core names them as NumPy does, on every backend."""

from typing import Any

import numpy as np

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
ITEM_SIZES = {"bool": 1, "bfloat16": 2} | {
    name: np.dtype(name).itemsize for name in (*INTEGERS, "float16", *FLOATS[2:])
}
"""Every dtype that distcore moves, with its size in bytes."""


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return the NumPy dtype of that name."""
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def accumulator(name: str) -> str:
    """Return the float type in which values of this type are averaged."""
    return "float64" if ITEM_SIZES.get(name) == 8 else "float32"
