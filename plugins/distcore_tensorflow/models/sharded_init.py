"""Sharded initialization: running a model's factory without ever holding the whole model.

A plan can place a variable only once the finished model has given it a path. Until then each large variable
is cut evenly between the processes, and gathered whenever the factory reads it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from distcore.allreduce import Peers
from distcore.backend import FSDP_MIN_ELEMENTS, Update, Write
from distcore_tensorflow import _private
from distcore_tensorflow.models.redirected import Redirected, make_ordinary, transform

Create = Callable[..., tf.Variable]


class ShardedInitVariable(Redirected):
    """Stores this process's piece of the flattened value."""

    peers: Peers

    def read(self) -> tf.Tensor:
        piece = self.read_storage()
        with _private.stop_recording():
            pieces = self.peers.fastest([piece]).all_gather(piece)
            return tf.reshape(tf.reshape(pieces, [-1])[: self.shape.num_elements()], self.shape)

    def write(self, update: Update, value: tf.Tensor) -> None:
        piece = _piece(self.peers, self.peers.from_first([value], "value")[0])
        tf.raw_ops.AssignVariableOp(
            resource=self.handle, value=Write(update).apply(self.read_storage(), piece)
        )


class MetaVariable(Redirected):
    """Stores nothing, and reads as zeros."""

    def read(self) -> tf.Tensor:
        return tf.zeros(self.shape, self.dtype)

    def write(self, update: Update, value: tf.Tensor) -> None:
        pass


@contextlib.contextmanager
def sharded_init(peers: Peers) -> Iterator[list[tf.Variable]]:
    """Cut up rank 0's value of each large variable that is made in the scope, and list those variables."""
    created: list[tf.Variable] = []

    def creator(create: Create, **options: Any) -> tf.Variable:
        with tf.init_scope():
            variable = create(**options)
            if peers.size > 1 and _is_large(variable.shape, variable.dtype):
                piece = _piece(peers, peers.from_first([variable.value()], "model")[0])
                backing = create(**options | {"initial_value": piece, "shape": None})
                transform(variable, ShardedInitVariable, backing.handle)
                variable.peers = peers
                created.append(variable)
        return variable

    with tf.variable_creator_scope(creator):
        yield created


def gather_unplaced(variables: list[tf.Variable]) -> None:
    """Make whole again the variables that no plan has placed."""
    for variable in variables:
        if isinstance(variable, ShardedInitVariable):
            make_ordinary(variable)


def meta_init() -> contextlib.AbstractContextManager[None]:
    """Return a scope in which large variables get no memory and, if they can do without, no initial value."""

    def creator(create: Create, **options: Any) -> tf.Variable:
        with tf.init_scope():
            shape, dtype = tf.TensorShape(options.get("shape")), options.get("dtype")
            variable = None
            if dtype is None or not _is_large(shape, tf.as_dtype(dtype)):
                variable = create(**options)
                shape, dtype = variable.shape, variable.dtype
                if not _is_large(shape, dtype):
                    return variable
            variable = create(**options | {"initial_value": tf.zeros((), dtype), "shape": None})
            transform(variable, MetaVariable, variable.handle, shape)
            return variable

    return tf.variable_creator_scope(creator)


def _is_large(shape: tf.TensorShape, dtype: tf.DType) -> bool:
    return dtype.is_floating and (shape.num_elements() or 0) >= FSDP_MIN_ELEMENTS


def _piece(peers: Peers, value: tf.Tensor) -> tf.Tensor:
    flat = tf.reshape(value, [-1])
    size = -(-flat.shape[0] // peers.size)
    # Unlike a slice, a gather never keeps the whole alive. Past the end, any element does as padding.
    return tf.gather(flat, np.minimum(np.arange(size) + peers.index * size, flat.shape[0] - 1))
