"""Batch normalization over the real rows of all processes, where each has its own."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distcore_tensorflow import _private
from distcore_tensorflow.models.wrapping import wrapping
from distcore_tensorflow.rows.moves import Moves, size_of
from distcore_tensorflow.rows.tags import Mark, Padded, Rows, plain, retagged, seen_tag


def sharing_statistics(
    moves: Moves, is_replica: Callable[[Any], bool]
) -> contextlib.AbstractContextManager[None]:
    """Give the global batch's statistics to layers that get its rows, or whose variables are replicas."""

    def moments(original: Callable[..., Any], layer: Any, inputs: tf.Tensor, mask: Any) -> Any:
        tag, dims = seen_tag(inputs), _private.reduction_dims(layer)
        if isinstance(tag, Padded) and 0 in dims:
            real = np.repeat(tag.real, inputs.shape[0] // len(tag.real))
            real = real.reshape(-1, *[1] * (inputs.shape.rank - 2))
            return original(layer, inputs, real if mask is None else tf.cast(mask, tf.bool) & real)
        rows = tag if isinstance(tag, Rows) else None
        if rows.dim not in dims if rows else tag is Mark.TOTAL or not is_replica(layer.moving_mean):
            return original(layer, inputs, mask)
        with plain():
            counted = None if mask is None else tf.expand_dims(tf.cast(_own(moves, mask, rows), tf.bool), -1)
            if rows and rows.real is not None:
                real = _real_rows(inputs, rows)
                counted = real if counted is None else counted & real
            return [retagged(each, rows and Mark.TOTAL) for each in _moments(moves, inputs, counted, dims)]

    return wrapping(keras.layers.BatchNormalization, _private.MOMENTS_METHOD, moments)


def _own(moves: Moves, mask: Any, rows: Rows | None) -> Any:
    return mask if rows is None else moves.cut(tf.convert_to_tensor(mask), rows)


def _real_rows(inputs: tf.Tensor, rows: Any) -> tf.Tensor:
    size = size_of(inputs, rows.dim)
    real = tf.range(size) < size * rows.real.numerator // rows.real.denominator
    return tf.reshape(real, [-1 if dim == rows.dim else 1 for dim in range(inputs.shape.rank)])


def _moments(moves: Moves, inputs: tf.Tensor, counted: Any, dims: list[int]) -> list[tf.Tensor]:
    def add_up(values: tf.Tensor) -> tf.Tensor:
        values = values if counted is None else tf.where(counted, values, tf.zeros_like(values))
        return tf.reduce_sum(values, dims, keepdims=True)

    sums, count = tf.unstack(moves.total(tf.stack([add_up(inputs), add_up(tf.ones_like(inputs))])), 2)
    mean = tf.math.divide_no_nan(sums, count)
    # A second pass, since the mean of the squares loses a small variance to rounding.
    squares = moves.total(add_up(tf.square(inputs - mean)))
    return [tf.squeeze(mean, dims), tf.squeeze(tf.math.divide_no_nan(squares, count), dims)]
