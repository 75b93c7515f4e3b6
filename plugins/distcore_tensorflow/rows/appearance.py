"""What a tagged tensor shows to Python: the shape and the values that one device would have."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from distcore.backend import Patch, is_user_code
from distcore.tensors import totals
from distcore_tensorflow import _private, _private_buffers, patches
from distcore_tensorflow.rows import draws
from distcore_tensorflow.rows.comm import current
from distcore_tensorflow.rows.shaping import whole_sizes
from distcore_tensorflow.rows.tags import Mark, Mode, Rows, is_collective, plain, seen_tag, state, tagged
from distcore_tensorflow.sharded.layouts import outside_graphs

Method = Callable[..., Any]


def _cut(tensor: tf.Tensor) -> Rows | None:
    tag = tensor.distcore_tag
    return tag if type(tag) is Rows and state.mode is Mode.GLOBAL and tensor.dtype != tf.variant else None


@contextlib.contextmanager
def looking_whole() -> Iterator[None]:
    """Change the methods of tensors that do not go through an op."""
    arounds: dict[Patch, Any] = {patches.EAGER_TENSOR[name]: around for name, around in _METHODS.items()}
    with (
        patches.wrapping(
            arounds | {patches.SETTING_A_SHAPE: _set_shape, patches.TAKING_A_SHAPE: _take_shape}
        ),
        patches.EAGER_TENSOR["shape"].installed(_shape),
        patches.TRACED_SHAPE.installed(_shape),
        _private_buffers.withholding_buffers(lambda tensor: seen_tag(tensor) not in (None, Mark.TOTAL)),
    ):
        yield


def _shape(original: Any) -> property:
    get = original.__get__

    def shape(tensor: tf.Tensor) -> tf.TensorShape:
        if tensor.distcore_tag is None or (rows := _cut(tensor)) is None:
            return get(tensor)
        if is_user_code(sys._getframe(1).f_code.co_filename):
            totals.note_count()
        with plain():
            return rows.whole_shape(get(tensor))

    return property(shape)


def _shape_tuple(original: Method, tensor: tf.Tensor) -> Any:
    return tuple(tensor.shape) if _cut(tensor) else original(tensor)


def _set_shape(original: Method, tensor: tf.Tensor, shape: Any) -> None:
    rows = _cut(tensor)
    original(tensor, rows.own_shape(tensor.shape.merge_with(shape)) if rows else shape)


def _take_shape(
    original: Method, input: Any, name: Any = None, optimize: bool = True, out_type: Any = None
) -> tf.Tensor:
    if not (isinstance(input, tf.Tensor) and _cut(input) and input.shape.rank is not None):
        return original(input, name, optimize, out_type)
    with plain():
        return whole_sizes(input, out_type)


def _length(original: Method, tensor: tf.Tensor) -> int:
    # The caller is beyond this function and the patch's wrapper.
    if _cut(tensor) and is_user_code(sys._getframe(2).f_code.co_filename):
        totals.note_count()
    return original(tensor)


def _values(original: Method, tensor: tf.Tensor) -> Any:
    if (tag := seen_tag(tensor)) is None:
        return original(tensor)
    is_choice = tag is Mark.CHOICE and current().has_batches and tensor.shape.num_elements() == 1
    if isinstance(tag, Rows) or is_choice:
        with plain(), outside_graphs(), _private.stop_recording():
            value = original(current().whole(tensor, asked=True))
    else:
        value = original(draws.as_seeded(tensor))
    if is_collective(tag):
        totals.note_read(value)
    return value


def _iterate(original: Method, tensor: tf.Tensor) -> Any:
    if (rows := _cut(tensor)) and rows.dim == 0 and tf.executing_eagerly():
        with plain():
            tensor = current().whole(tensor)  # Once, and not for each row.
    return original(tensor)


def _copy(original: Method, tensor: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
    if (tag := seen_tag(tensor)) is None:
        return original(tensor, *args, **kwargs)
    with plain():
        return tagged(original(draws.as_seeded(tensor), *args, **kwargs), tag)


def _array(original: Method, tensor: tf.Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.array(original(tensor), dtype)


def _text(original: Method, tensor: tf.Tensor) -> str:
    """Printing shows this rank's rows, so that one rank alone can do it."""
    heading = f"This rank's rows of a tensor of shape {tensor.shape}: " if _cut(tensor) else ""
    with plain():
        return heading + original(tensor)


_METHODS = {
    "_shape_tuple": _shape_tuple,
    "_numpy": _values,
    "_copy": _copy,
    "__array__": _array,
    "__len__": _length,
    "__iter__": _iterate,
    "__repr__": _text,
    "__str__": _text,
}
