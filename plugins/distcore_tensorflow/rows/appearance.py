"""What a tagged tensor shows to Python: the shape and the values that one device would have."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from distcore.backend import is_user_code
from distcore.tensors import totals
from distcore_tensorflow import _private, patches
from distcore_tensorflow.rows import draws, step
from distcore_tensorflow.rows.comm import BatchComm
from distcore_tensorflow.rows.shaping import whole_sizes
from distcore_tensorflow.rows.tags import Mark, Mode, Rows, begin_step, plain, seen_tag, state, tagged
from distcore_tensorflow.sharded.layouts import outside_graphs

Method = Callable[..., Any]


def _cut(tensor: tf.Tensor) -> Rows | None:
    tag = tensor.distcore_tag
    return tag if type(tag) is Rows and state.mode is Mode.GLOBAL and tensor.dtype != tf.variant else None


@contextlib.contextmanager
def looking_whole(comm: Callable[[], BatchComm]) -> Iterator[None]:
    """Change the methods of tensors that do not go through an op."""

    def as_read(tensor: tf.Tensor) -> tf.Tensor:
        tag = seen_tag(tensor)
        is_choice = tag is Mark.CHOICE and comm().has_batches and tensor.shape.num_elements() == 1
        if not (isinstance(tag, Rows) or is_choice):
            return tensor if tag is None else draws.as_seeded(tensor)
        with plain(), outside_graphs(), _private.stop_recording():
            return comm().whole(tensor, asked=True)

    def values(original: Method) -> Method:
        def read(tensor: tf.Tensor) -> Any:
            if tensor.distcore_tag is None:
                return original(tensor)
            value = original(as_read(tensor))
            if (tag := seen_tag(tensor)) is Mark.TOTAL or isinstance(tag, Rows):
                totals.note_read(value)
            return value

        return read

    def iteration(original: Method) -> Method:
        def iterate(tensor: tf.Tensor) -> Any:
            if (rows := _cut(tensor)) and rows.dim == 0 and tf.executing_eagerly():
                with plain():
                    tensor = comm().whole(tensor)  # Once, and not for each row.
            return original(tensor)

        return iterate

    def length(original: Method) -> Method:
        def count(tensor: tf.Tensor) -> int:
            if not (_cut(tensor) and is_user_code(sys._getframe(1).f_code.co_filename)):
                return original(tensor)
            if not state.step.has_sent_rows:
                totals.note_count()
                return original(tensor)
            if state.step.has_summed:
                begin_step()
                comm().refuse(step.AMBIGUOUS, step.REMEDY)
            comm().log_once(step.NOTICE, step.REMEDY)
            totals.note_per_rank_code()
            state.mode, state.step.is_per_rank = Mode.PER_RANK, True
            return original(tensor)

        return count

    methods = {
        "shape": _shape,
        "_shape_tuple": _shape_tuple,
        "_numpy": values,
        "_copy": _copy,
        "__array__": _array,
        "__len__": length,
        "__iter__": iteration,
        "__repr__": _text,
        "__str__": _text,
    }
    with contextlib.ExitStack() as stack:
        for name, make in methods.items():
            stack.enter_context(patches.EAGER_TENSOR[name].installed(make))
        stack.enter_context(patches.TRACED_SHAPE.installed(_shape))
        stack.enter_context(patches.SETTING_A_SHAPE.installed(_set_shape))
        stack.enter_context(patches.TAKING_A_SHAPE.installed(_taking_a_shape))
        stack.enter_context(_private.withholding_buffers(lambda t: seen_tag(t) not in (None, Mark.TOTAL)))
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


def _shape_tuple(original: Method) -> Method:
    return lambda tensor: tuple(tensor.shape) if _cut(tensor) else original(tensor)


def _set_shape(original: Method) -> Method:
    def set_shape(tensor: tf.Tensor, shape: Any) -> None:
        rows = _cut(tensor)
        original(tensor, rows.own_shape(tensor.shape.merge_with(shape)) if rows else shape)

    return set_shape


def _copy(original: Method) -> Method:
    def copy(tensor: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
        if (tag := seen_tag(tensor)) is None:
            return original(tensor, *args, **kwargs)
        with plain():
            return tagged(original(draws.as_seeded(tensor), *args, **kwargs), tag)

    return copy


def _array(original: Method) -> Method:
    def array(tensor: tf.Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(original(tensor), dtype)

    return array


def _text(original: Method) -> Method:
    """Printing shows this rank's rows, so that one rank alone can do it."""

    def text(tensor: tf.Tensor) -> str:
        if not _cut(tensor):
            with plain():
                return original(tensor)
        shape = tensor.shape
        with plain():
            return f"This rank's rows of a tensor of shape {shape}: {original(tensor)}"

    return text


def _taking_a_shape(original: Method) -> Method:
    def shape(input: Any, name: Any = None, optimize: bool = True, out_type: Any = None) -> tf.Tensor:
        if not (isinstance(input, tf.Tensor) and _cut(input) and input.shape.rank is not None):
            return original(input, name, optimize, out_type)
        with plain():
            return whole_sizes(input, out_type)

    return shape
