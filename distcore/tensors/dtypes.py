"""Element types. The core names them as NumPy does, on every backend."""

from typing import Any

import numpy as np

from distcore.errors import ArgumentError

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
"""The floating dtypes."""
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


def host_array(value: Any, what: str) -> np.ndarray:
    """Return a host value as an array, in the machine's byte order, of a dtype that distcore moves."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, OverflowError) as error:
        raise ArgumentError(f"{what} is not an array of numbers: {error}") from None
    if array.dtype.name not in ITEM_SIZES:
        raise ArgumentError(f"{what} has dtype {array.dtype}. Use one of: {', '.join(ITEM_SIZES)}.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
