"""The private APIs of TensorFlow that parameter servers need."""

from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import handle_data_util


def named_handle(name: str, like: tf.Variable) -> Any:
    """Return a handle to the variable of that name on the current device, which every client shares.

    In eager code `tf.Variable` makes anonymous ones, that only their maker can reach.
    """
    handle = tf.raw_ops.VarHandleOp(
        dtype=like.dtype, shape=like.shape, container="distcore", shared_name=name
    )
    handle_data_util.copy_handle_data(like.handle, handle)
    return handle


def set_handle(variable: tf.Variable, handle: Any) -> None:
    """Give a variable other storage, and leave the old as it is for those who share it."""
    variable._handle = handle


def disconnect(job: str) -> None:
    """Drop a job from this client's cluster. Otherwise every new function would still be sent there."""
    definition = tf.train.ServerDef()
    definition.CopyFrom(context.get_server_def())
    jobs = definition.cluster.job
    del jobs[[each.name for each in jobs].index(job)]
    context.update_server_def(definition)
