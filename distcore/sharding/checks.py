"""Checks of the integers, dimensions and shapes that users pass in."""

import operator
from collections.abc import Iterable
from typing import Any

from distcore.errors import ShardingError
from distcore.reading import brief

MAX_DIMS = 64
"""The most dimensions that a tensor may have, as in NumPy."""


def as_int(value: Any, what: str, minimum: int | None = None) -> int:
    """Return ``value`` as a Python integer. Floats and bools are refused."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise ShardingError(f"{what} must be an integer, not {brief(value)}.")
    if minimum is not None and number < minimum:
        raise ShardingError(f"{what} must be at least {minimum}, not {number}.")
    return number


def as_ints(values: Any, what: str, minimum: int | None = None) -> tuple[int, ...]:
    """Return a sequence of integers as a tuple of Python integers."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise ShardingError(f"{what} must be a sequence of integers, not {brief(values)}.")
    label = f"Each entry of {what[0].lower()}{what[1:]}"
    return tuple(as_int(value, label, minimum) for value in values)


def as_shape(shape: Any) -> tuple[int, ...]:
    """Return a fully known shape as a tuple."""
    return as_ints(shape, "A shape", 0)


def as_ndim(ndim: Any) -> int:
    """Return a number of dimensions."""
    count = as_int(ndim, "A number of dimensions", 0)
    if count > MAX_DIMS:
        raise ShardingError(f"A tensor has at most {MAX_DIMS} dimensions, not {count}.")
    return count


def as_dim(dim: Any, ndim: int, owner: str) -> int:
    """Return the position of ``dim``, which may count from the end, among ``ndim`` dimensions."""
    position = as_int(dim, "A dimension")
    if not -ndim <= position < ndim:
        remedy = f" Use {-ndim} to {ndim - 1}." if ndim else ""
        raise ShardingError(f"There is no dimension {position}: {owner} has {ndim} dimensions.{remedy}")
    return position % ndim
