"""TensorFlow's tensors and variables, and Keras's variables, as the core's tensors."""

import contextlib
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from distcore import ArgumentError
from distcore.backend import Entries, LocalDevices, is_user_code
from distcore.tensors import ITEM_SIZES, HostKernel, Shape, ShapeRule, StateCell, Tensor, TensorOps
from distcore_keras import Variable, storage
from distcore_tensorflow import _private
from distcore_tensorflow.rows import tags
from distcore_tensorflow.rows.comm import all_rows
from distcore_tensorflow.sharded.layouts import is_dtensor, layout_of, mesh_of, noted
from distcore_tensorflow.transport import memory
from distcore_tensorflow.transport.failures import passing_errors_out
from distcore_tensorflow.transport.ordering import Sequencer

VARIABLES = (tf.Variable, Variable)
_TENSORS = (tf.Tensor, *VARIABLES, tf.IndexedSlices)
_DTYPES = frozenset(map(tf.as_dtype, ITEM_SIZES))


def dense(value: Any) -> tf.Tensor:
    """Return the value of a variable or of sparse slices as a plain tensor."""
    if isinstance(value, tf.Tensor):
        return value
    if isinstance(value, tf.IndexedSlices):
        _check_dense_shape(value)
        return tf.math.unsorted_segment_sum(value.values, value.indices, value.dense_shape[0])
    value = storage(value)
    layout = getattr(value, "layout", None)
    return tf.convert_to_tensor(value) if layout is None else noted(tf.convert_to_tensor(value), layout)


def creating_now() -> contextlib.AbstractContextManager[Any]:
    """Return a scope in which a variable has its value at once, and not after `tf.function` has traced."""

    def create_now(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        with tf.init_scope():
            return create(**options)

    return tf.variable_creator_scope(create_now)


def _check_dense_shape(slices: tf.IndexedSlices) -> None:
    if slices.dense_shape is None:
        raise ArgumentError("An IndexedSlices without a dense_shape has no dense value. Give it one.")


class _VariableCell(StateCell):
    def __init__(self, like: tf.Tensor) -> None:
        with tf.init_scope():
            super().__init__(tf.Variable(tf.zeros(like.shape, like.dtype), trainable=False))

    def read(self) -> tf.Tensor:
        return self._tensor.read_value()

    def write(self, tensor: tf.Tensor) -> None:
        self._tensor.assign(tensor, read_value=False)


def linear_map(
    forward: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor], tensor: Tensor
) -> Tensor:
    """See `TensorOps.linear`."""
    with _private.stop_recording():
        result = forward(tensor)
    if not tensor.dtype.is_floating:
        return result

    def backward(cotangent: Tensor) -> Tensor:
        return linear_map(adjoint, forward, dense(cotangent))

    mesh, source = mesh_of(result), mesh_of(tensor)
    crosses = mesh is not None and source is not None and mesh != source
    # A custom gradient passes input and result through one op, which DTensor would have to compile in eager
    # code, and which cannot span two meshes.
    if mesh is not None and result is not tensor and (crosses or tf.executing_eagerly()):
        _private.record_operation([result], [tensor], lambda cotangent: [backward(cotangent)])
        return result
    return noted(tf.custom_gradient(lambda _: (result, backward))(tensor), layout_of(result), mesh)


class TensorFlowOps(TensorOps):
    xp = types.SimpleNamespace(
        abs=tf.abs,
        broadcast_to=tf.broadcast_to,
        ceil=tf.math.ceil,
        clip=tf.clip_by_value,
        isfinite=tf.math.is_finite,
        isnan=tf.math.is_nan,
        log2=lambda tensor: tf.math.log(tensor) / math.log(2),
        max=tf.reduce_max,
        ones_like=tf.ones_like,
        reshape=tf.reshape,
        sum=tf.reduce_sum,
        transpose=tf.transpose,
        where=tf.where,
        zeros_like=tf.zeros_like,
    )

    def __init__(self, device_type: str, devices: LocalDevices, sequencer: Sequencer | None) -> None:
        """A one-process job has no collectives to put in order, and so no sequencer."""
        self._only_cpus = device_type == "cpu"
        self.devices = devices
        self._sequencer = sequencer

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, _TENSORS)

    def is_global(self, tensor: Tensor) -> bool:
        tensor = tensor.values if isinstance(tensor, tf.IndexedSlices) else storage(tensor)
        if isinstance(tensor, tf.Variable):
            return hasattr(tensor, "layout") or is_dtensor(tensor)
        return mesh_of(tensor) is not None

    def is_ragged(self, value: object) -> bool:
        return isinstance(value, tf.RaggedTensor)

    def is_total(self, tensor: Tensor) -> bool:
        return (
            tags.seen_tag(tensor.values if isinstance(tensor, tf.IndexedSlices) else tensor)
            is tags.Mark.TOTAL
        )

    def own_rows(self, tensor: Tensor) -> Tensor:
        own = tags.own_rows(tensor)
        if tags.tag_of(own) is tags.Mark.OWN:
            own.distcore_was_whole = own is not tensor
        return own

    def all_rows(self, tensor: Tensor) -> Tensor:
        return all_rows(tensor)

    def is_traced(self, tensor: Tensor) -> bool:
        return tf.is_symbolic_tensor(tensor)

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def traced_line(self) -> str | None:
        # AutoGraph runs a copy from a temporary file, and maps the stack that it gives an op back.
        frames = (frame for frame in reversed(tf.no_op().traceback) if is_user_code(frame.filename))
        return next((f"{frame.filename}:{frame.lineno}" for frame in frames), None)

    def on_cpu(self, tensor: Tensor) -> bool:
        return self._only_cpus or "CPU:" in (storage(tensor).device or "")

    def dtype(self, tensor: Tensor) -> str:
        return tensor.dtype if isinstance(tensor, Variable) else tensor.dtype.name

    def shape(self, tensor: Tensor) -> Shape:
        sizes = tuple(tensor.shape)
        if None not in sizes:
            return sizes
        actual = tf.shape(tensor)
        return tuple(actual[dim] if size is None else size for dim, size in enumerate(sizes))

    def from_numpy(self, array: np.ndarray, like: Tensor | None = None) -> Tensor:
        # TensorFlow may keep the array's memory, which the caller is free to change.
        array = np.array(array, order="C")
        if self._only_cpus:
            return tf.constant(array)
        with tf.device("GPU:0" if like is None else storage(like).device or "GPU:0"):
            return tf.identity(tf.constant(array))

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        tensor = dense(tensor)
        if self.is_traced(tensor):
            raise ArgumentError("A tensor has no value while tf.function traces. Return it, then convert it.")
        return np.asarray(tensor.numpy())

    def operand(self, tensor: Tensor) -> Tensor:
        tensor = dense(tensor)
        if tensor.distcore_tag is not None:
            tensor = tags.retagged(tensor, None)
        if tf.executing_eagerly():
            return tf.stop_gradient(tensor) if _private.may_record() else tensor
        if tensor.shape.rank is None:
            raise ArgumentError(
                "A collective needs to know how many dimensions a traced tensor has. "
                "Say so in the input_signature, or with tf.ensure_shape; the sizes may be None."
            )
        return tf.stop_gradient(tensor)

    def tracked(self, tensor: Tensor, inplace: bool = False) -> Tensor | None:
        # A function that is traced without a tape may be called under one.
        if (tf.executing_eagerly() and not _private.may_record()) or (
            inplace and isinstance(tensor, VARIABLES)
        ):
            return None
        if not storage(tensor).dtype.is_floating:
            return None
        tensor = dense(tensor) if tags.rows_of(tensor) is None else self.own_rows(tensor)
        if vars(tensor).get("distcore_was_whole") and _private.is_watched([tensor]):
            tags.state.has_sent_rows = True
        return tensor

    def entries(self, tensor: Tensor) -> Entries | None:
        if not isinstance(tensor, tf.IndexedSlices):
            return None
        _check_dense_shape(tensor)
        rows = tf.get_static_value(tensor.dense_shape[0])
        shape = (tensor.dense_shape[0] if rows is None else int(rows), *self.shape(tensor.values)[1:])
        return Entries(tensor.indices[:, None], self.operand(tensor.values), shape)

    def from_entries(self, entries: Entries) -> Tensor:
        return tf.IndexedSlices(entries.values, entries.indices[:, 0], tf.stack(entries.shape))

    def cell(self, like: Tensor) -> StateCell:
        return _VariableCell(like)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tf.cast(dense(tensor), dtype)

    def reshape(self, tensor: Tensor, shape: Sequence[Any]) -> Tensor:
        # Each op costs a millisecond to trace.
        same = isinstance(tensor, tf.Tensor) and all(type(size) is int and size >= 0 for size in shape)
        return tensor if same and tensor.shape == tuple(shape) else super().reshape(tensor, shape)

    def concat(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        return tf.concat(list(tensors), dim)

    def split(self, flat: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        return tf.split(flat, list(sizes))

    def pad(self, tensor: Tensor, dim: int, amount: Any) -> Tensor:
        # tf.pad stops at six dimensions.
        shape = [amount if d == dim else size for d, size in enumerate(self.shape(tensor))]
        return tf.concat([tensor, tf.zeros(shape, tensor.dtype)], dim)

    def linear(
        self, forward: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor], tensor: Tensor
    ) -> Tensor:
        return linear_map(forward, adjoint, dense(tensor))

    def attach(
        self,
        sources: Sequence[Tensor],
        results: Sequence[Tensor],
        adjoint: Callable[[list[Tensor]], list[Tensor]],
    ) -> list[Tensor]:
        def backward(*cotangents: Any) -> list[Tensor]:
            # Ranks fuse alike only if they know the same sizes.
            pairs = zip(cotangents, results, strict=True)
            return adjoint(
                [tf.zeros_like(r) if c is None else tf.ensure_shape(dense(c), r.shape) for c, r in pairs]
            )

        with tags.plain():
            return tf.custom_gradient(lambda *_: (list(results), backward))(*sources)

    def take(self, tensor: Tensor, indices: Tensor, dim: int) -> Tensor:
        return tf.gather(tensor, indices, axis=dim)

    def extreme(self, stacked: Tensor, op: str) -> Tensor:
        return tf.reduce_max(stacked, 0) if op == "max" else tf.reduce_min(stacked, 0)

    def write(self, target: Tensor, value: Tensor) -> Tensor:
        if not isinstance(target, VARIABLES):
            return value
        target.assign(value)
        return target

    def view(self, tensor: Tensor) -> np.ndarray:
        array = _private.alias(tensor)
        array.flags.writeable = False
        return array

    def plain_view(self, value: Any) -> np.ndarray | None:
        plain = isinstance(value, tf.Tensor) and ":CPU:" in value.device and not tf.is_symbolic_tensor(value)
        return self.view(value) if plain and value.dtype in _DTYPES and not self.is_total(value) else None

    def on_views(
        self,
        kernel: HostKernel,
        tensors: Sequence[Tensor],
        views: list[np.ndarray],
        result_shape: ShapeRule = tuple,
        *,
        overwrite: bool = False,
    ) -> list[Tensor]:
        made = [memory.empty(result_shape(view.shape), view.dtype) for view in views]
        kernel(views, [array for _, array in made])
        return [tensor for tensor, _ in made]

    def on_host(
        self,
        kernel: HostKernel,
        tensors: Sequence[Tensor],
        result_shape: ShapeRule = tuple,
        *,
        overwrite: bool = False,
    ) -> list[Tensor]:
        def run(values: Sequence[Tensor]) -> list[Tensor]:
            return self.on_views(kernel, values, list(map(self.view, values)), result_shape)

        if tf.executing_eagerly():
            return run(tensors)

        # The extra result gives a kernel without tensors, the barrier, something to be waited on by.
        def call(*values: Tensor) -> list[Any]:
            with passing_errors_out():
                return [*run(values), True]

        def trace() -> list[Tensor]:
            with tf.device("CPU:0"):
                return tf.py_function(call, tensors, [*(tensor.dtype for tensor in tensors), tf.bool])

        results = self._sequencer.run(trace, tensors, timed=False) if self._sequencer else trace()
        for result, tensor in zip(results, tensors, strict=False):
            result.set_shape(result_shape(tuple(tensor.shape)))
        return results[:-1]
