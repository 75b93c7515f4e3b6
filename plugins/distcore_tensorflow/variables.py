"""`VarWrapper`: the storage of TensorFlow's, DTensor's and Keras's variables."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.experimental import dtensor

from distcore import ArgumentError
from distcore.backend import Storage, Write
from distcore.tensors import Tensor
from distcore_keras import Variable, set_storage, storage
from distcore_tensorflow import patches
from distcore_tensorflow.sharded.layouts import layout_of, mesh_of, noted
from distcore_tensorflow.sharded.placing import Placer
from distcore_tensorflow.tensors import dense

_METHODS = {"assign": "assign", "add": "assign_add", "subtract": "assign_sub"}


def make_variable(value: Tensor, trainable: bool, name: str | None = None) -> tf.Variable:
    """Return a `DVariable` for a DTensor, and else a plain variable."""
    kind = tf.Variable if layout_of(value) is None else dtensor.DVariable
    return kind(value, trainable=trainable, name=name)


def retire(variable: tf.Variable) -> None:
    """Have the functions that hold a variable's present storage raise an error, instead of going stale."""
    variable.handle.distcore_retired = variable.name


def refusing_retired_storage() -> contextlib.AbstractContextManager[None]:
    """Return the scope in which they do."""

    def run(original: Callable[..., Any], function: Any, /, *inputs: tf.Tensor) -> Any:
        for name in filter(None, (getattr(each, "distcore_retired", None) for each in inputs)):
            raise ArgumentError(
                f"This tf.function holds the storage that {name!r} had before it was sharded, resharded or "
                "moved. Make the function anew. After a VarWrapper's reshard, use the wrapper or its raw_var."
            )
        return original(function, *inputs)

    return patches.RUNNING_A_FUNCTION.wrapping(run)


class VariableStorage(Storage):
    def __init__(self, raw: Any, placer: Placer) -> None:
        super().__init__(raw)
        self._placer = placer

    def read(self) -> Tensor:
        return dense(self.raw)

    def write(self, value: Tensor, how: Write) -> Any:
        variable, value = storage(self.raw), dense(value)
        if (layout := getattr(variable, "layout", None)) is not None:
            value = self._placer.lay_out(
                value, self._placer.grid_of(layout.mesh), self._placer.spec_of(layout)
            )
        write = getattr(variable, _METHODS[how.update])
        return write(value, use_locking=how.use_locking, name=how.name, read_value=False)

    def replace(self, value: Tensor) -> None:
        old = storage(self.raw)
        new = make_variable(value, old.trainable, old.name.partition(":")[0])
        retire(old)
        if isinstance(self.raw, Variable) and new.shape == old.shape:
            set_storage(self.raw, new)
        else:
            self.raw = new

    def after(self, results: Sequence[Any], value: Tensor) -> Tensor:
        if tf.executing_eagerly():
            return value
        graph = tf.compat.v1.get_default_graph()
        writes = [r for r in results if tf.is_symbolic_tensor(r) or isinstance(r, tf.Operation)]

        def wait(tensor: Tensor) -> Tensor:
            return noted(tf.identity(tensor := dense(tensor)), layout_of(tensor), mesh_of(tensor))

        with tf.control_dependencies([write for write in writes if write.graph is graph]):
            return tf.nest.map_structure(wait, value)
