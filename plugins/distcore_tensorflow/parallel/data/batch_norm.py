"""Batch normalization over the real rows of all processes, where each has its own."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from distcore_keras.batch_norm import global_moments, replacing_moments
from distcore_tensorflow.rows.comm import BatchComm, size_of
from distcore_tensorflow.rows.tags import Mark, Padded, Rows, plain, retagged, seen_tag


def sharing_statistics(
    comm: BatchComm, is_replica: Callable[[Any], bool]
) -> contextlib.AbstractContextManager[None]:
    """Give the global batch's statistics to layers that get its rows, or whose variables are replicas."""

    def moments(
        original: Callable[..., Any], inputs: tf.Tensor, mask: Any, dims: list[int], mean: Any
    ) -> Any:
        tag = seen_tag(inputs)
        if isinstance(tag, Padded) and 0 in dims:
            real = np.repeat(tag.real, inputs.shape[0] // len(tag.real))
            real = real.reshape(-1, *[1] * (inputs.shape.rank - 2))
            return original(inputs, real if mask is None else tf.cast(mask, tf.bool) & real)
        rows = tag if isinstance(tag, Rows) else None
        if rows.dim not in dims if rows else tag is Mark.TOTAL or not is_replica(mean):
            return original(inputs, mask)
        with plain():
            counted = None if mask is None else tf.expand_dims(tf.cast(_own(comm, mask, rows), tf.bool), -1)
            if rows and rows.real is not None:
                real = _real_rows(inputs, rows)
                counted = real if counted is None else counted & real
            return [
                retagged(each, rows and Mark.TOTAL)
                for each in global_moments(comm.total, inputs, counted, dims)
            ]

    return replacing_moments(moments)


def _own(comm: BatchComm, mask: Any, rows: Rows | None) -> Any:
    return mask if rows is None else comm.cut(tf.convert_to_tensor(mask), rows)


def _real_rows(inputs: tf.Tensor, rows: Any) -> tf.Tensor:
    size = size_of(inputs, rows.dim)
    real = tf.range(size) < size * rows.real.numerator // rows.real.denominator
    return tf.reshape(real, [-1 if dim == rows.dim else 1 for dim in range(inputs.shape.rank)])
