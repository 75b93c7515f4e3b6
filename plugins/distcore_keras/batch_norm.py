"""Batch normalization with the statistics of all ranks' rows."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from keras import ops

from distcore_keras import _private, patches


def replacing_moments(moments: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Have layers get their statistics from ``moments(original, inputs, mask, dims, moving_mean)``.

    `original` takes inputs and a mask, and `dims` are the dimensions to reduce.
    """

    def around(original: Callable[..., Any], layer: Any, inputs: Any, mask: Any) -> Any:
        dims = _private.reduction_dims(layer)
        return moments(functools.partial(original, layer), inputs, mask, dims, layer.moving_mean)

    return patches.MOMENTS.wrapping(around)


def global_moments(total: Callable[[Any], Any], inputs: Any, counted: Any, dims: list[int]) -> list[Any]:
    """Return the mean and the variance of the elements that are `counted`. `total` sums over the ranks."""

    def add_up(values: Any) -> Any:
        values = values if counted is None else ops.where(counted, values, ops.zeros_like(values))
        return ops.sum(values, dims, keepdims=True)

    sums, count = ops.unstack(total(ops.stack([add_up(inputs), add_up(ops.ones_like(inputs))])), 2)
    mean = ops.divide_no_nan(sums, count)
    # A second pass, since the mean of the squares loses a small variance to rounding.
    squares = total(add_up(ops.square(inputs - mean)))
    return [ops.squeeze(mean, dims), ops.squeeze(ops.divide_no_nan(squares, count), dims)]
