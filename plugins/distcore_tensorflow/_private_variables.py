"""Changing where and how a variable is stored, through TensorFlow's private API."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import handle_data_util, resource_variable_ops

from distcore_tensorflow import patches
from distcore_tensorflow._private import stop_recording


def dtype_behind(handle: tf.Tensor) -> tf.DType | None:
    """Return the dtype of the variable that has this eager handle, or None for another kind of resource."""
    known = getattr(handle._handle_data, "shape_and_type", None)
    return tf.as_dtype(known[0].dtype) if known else None


class RedirectedVariable(resource_variable_ops.ResourceVariable):
    """A variable that stores something else than its value. Ordinary ones become this by `transform`."""

    def read(self) -> tf.Tensor:
        """Return the value."""
        raise NotImplementedError

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        return self.read()

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"VARIABLE_VALUE": tf.constant(self.numpy())}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> None:
        self.assign(restored_tensors["VARIABLE_VALUE"])

    def refuse_export(self) -> None:
        """Raise an error if a SavedModel with this variable would be of no use."""

    def _export_to_saved_model_graph(self, *args: Any, **kwargs: Any) -> Any:
        self.refuse_export()
        return super()._export_to_saved_model_graph(*args, **kwargs)

    def read_storage(self) -> tf.Tensor:
        """Return what is stored, and have tapes watch the variable but not record the read."""
        resource_variable_ops.variable_accessed(self)
        with stop_recording():
            return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)


def named_handle(name: str, like: tf.Variable) -> Any:
    """Return a handle to the variable of that name on the current device, which every client shares.

    In eager code `tf.Variable` makes anonymous ones, that only their maker can reach.
    """
    handle = tf.raw_ops.VarHandleOp(
        dtype=like.dtype, shape=like.shape, container="distcore", shared_name=name
    )
    handle_data_util.copy_handle_data(like.handle, handle)
    return handle


def set_handle(variable: tf.Variable, handle: Any, shape: Any = None) -> None:
    """Give a variable other storage, and leave the old as it is for those who share it."""
    patches.READING_A_VARIABLE.find()
    variable._handle = handle
    if shape is not None:
        variable._shape = tf.TensorShape(shape)


@contextlib.contextmanager
def standing_for(variable: tf.Variable, other: tf.Variable) -> Iterator[None]:
    """Give a variable the class and the storage of another for a while."""
    before = variable.__class__, variable._handle
    variable.__class__, variable._handle = type(other), other.handle
    try:
        yield
    finally:
        variable.__class__, variable._handle = before


def shape_behind(handle: tf.Tensor) -> tf.TensorShape:
    """Return the shape of the variable that has this handle."""
    known = handle_data_util.get_handle_data(handle).shape_and_type
    return tf.TensorShape(known[0].shape if known else None)
