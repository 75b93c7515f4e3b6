"""Variables that keep their identity, and so their ties and owners, while their storage changes."""

from typing import Any, NoReturn, Self

import tensorflow as tf

from distcore import ArgumentError, UnsupportedError
from distcore.backend import Update
from distcore_tensorflow import _private, _private_variables
from distcore_tensorflow.tensors import dense
from distcore_tensorflow.variables import retire


class Redirected(_private_variables.RedirectedVariable):
    """Every read goes through `read`, and every write through `write`."""

    def write(self, update: Update, value: tf.Tensor) -> None:
        """Change the value, with a tensor of the variable's shape and dtype."""
        raise NotImplementedError

    def value(self) -> tf.Tensor:
        return self.read()

    def read_value(self) -> tf.Tensor:
        return self.read()

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.gather(self.read(), indices, name=name)

    def gather_nd(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.gather_nd(self.read(), indices, name=name)

    def assign(self, value: Any, *args: Any, **kwargs: Any) -> Self:
        return self._update("assign", value)

    def assign_add(self, delta: Any, *args: Any, **kwargs: Any) -> Self:
        return self._update("add", delta)

    def assign_sub(self, delta: Any, *args: Any, **kwargs: Any) -> Self:
        return self._update("subtract", delta)

    def scatter_add(self, sparse_delta: tf.IndexedSlices, *args: Any, **kwargs: Any) -> Self:
        slices = tf.IndexedSlices(sparse_delta.values, sparse_delta.indices, self.shape)
        return self._update("add", dense(slices))

    def scatter_sub(self, sparse_delta: tf.IndexedSlices, *args: Any, **kwargs: Any) -> Self:
        return self.scatter_add(-sparse_delta)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"{self.name!r} is sharded, and cannot be changed in part. Use assign.")

    scatter_update = scatter_mul = scatter_div = scatter_min = scatter_max = batch_scatter_update = _refuse
    scatter_nd_update = scatter_nd_add = scatter_nd_sub = scatter_nd_min = scatter_nd_max = _refuse

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} shape={self.shape} dtype={self.dtype.name}>"

    def _update(self, update: Update, value: Any) -> Self:
        value = tf.convert_to_tensor(value, self.dtype)
        if not self.shape.is_compatible_with(value.shape):
            raise ArgumentError(f"{self.name!r} takes values of shape {self.shape}, not {value.shape}.")
        with _private.stop_recording():
            self.write(update, value)
        return self


def transform(variable: tf.Variable, kind: type, handle: Any, shape: Any = None) -> None:
    """Give a variable another class and other storage. Whatever refers to it goes on doing so."""
    if handle is not variable.handle:
        retire(variable)
        if not isinstance(variable, Redirected):  # A function that was traced earlier would keep its memory.
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros(0, variable.dtype))
    variable.__class__ = kind
    _private_variables.set_handle(variable, handle, shape)


def rehouse(variable: tf.Variable, device: str) -> None:
    """Move a variable to one of this process's devices."""
    with tf.device(device):
        backing = tf.Variable(tf.identity(variable))
    transform(variable, type(variable), backing.handle)


def make_ordinary(variable: tf.Variable) -> None:
    """Give a redirected variable its whole value back, in every process."""
    if isinstance(variable, Redirected):
        backing = tf.Variable(variable.numpy(), dtype=variable.dtype)
        transform(variable, type(backing), backing.handle)
