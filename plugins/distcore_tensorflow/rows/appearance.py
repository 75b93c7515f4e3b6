"""What a tagged tensor shows to Python: the shape and the values that one device would have."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from distcore.backend import is_user_code
from distcore.tensors import Totals
from distcore_tensorflow.models.wrapping import replacing
from distcore_tensorflow.rows import _private, draws, idiom
from distcore_tensorflow.rows.moves import Moves
from distcore_tensorflow.rows.shaping import whole_sizes
from distcore_tensorflow.rows.tags import Mark, Mode, Rows, begin_step, plain, seen_tag, state, tagged
from distcore_tensorflow.sharded.layouts import outside_graphs

Method = Callable[..., Any]


def _cut(tensor: tf.Tensor) -> Rows | None:
    tag = tensor.distcore_tag
    return tag if type(tag) is Rows and state.mode is Mode.GLOBAL and tensor.dtype != tf.variant else None


@contextlib.contextmanager
def looking_whole(moves: Callable[[], Moves]) -> Iterator[None]:
    """Change the methods of tensors that do not go through an op."""

    def as_read(tensor: tf.Tensor) -> tf.Tensor:
        tag = seen_tag(tensor)
        is_choice = tag is Mark.CHOICE and moves().has_batches and tensor.shape.num_elements() == 1
        if not (isinstance(tag, Rows) or is_choice):
            return tensor if tag is None else draws.as_seeded(tensor)
        with plain(), outside_graphs(), _private.stop_recording():
            return moves().whole(tensor, asked=True)

    def values(original: Method) -> Method:
        def read(tensor: tf.Tensor) -> Any:
            if tensor.distcore_tag is None:
                return original(tensor)
            value = original(as_read(tensor))
            if seen_tag(tensor) is Mark.TOTAL:
                Totals.note_read(value)
            return value

        return read

    def iteration(original: Method) -> Method:
        def iterate(tensor: tf.Tensor) -> Any:
            if (rows := _cut(tensor)) and rows.dim == 0 and tf.executing_eagerly():
                with plain():
                    tensor = moves().whole(tensor)  # Once, and not for each row.
            return original(tensor)

        return iterate

    def length(original: Method) -> Method:
        def count(tensor: tf.Tensor) -> int:
            if not (_cut(tensor) and is_user_code(sys._getframe(1).f_code.co_filename)):
                return original(tensor)
            if not state.idiom.has_sent_rows:
                Totals.note_rows(original(tensor))
                return original(tensor)
            if state.idiom.has_summed:
                begin_step()
                moves().refuse(idiom.AMBIGUOUS, idiom.REMEDY)
            moves().log_once(idiom.NOTICE, idiom.REMEDY)
            Totals.note_per_rank_code()
            state.mode, state.idiom.is_per_rank = Mode.PER_RANK, True
            return original(tensor)

        return count

    eager, symbolic = _private.EagerTensor, _private.SymbolicTensor
    with contextlib.ExitStack() as stack:
        for owner, name, make in (
            (eager, "shape", _shape),
            (symbolic, "shape", _shape),
            (symbolic, "set_shape", _set_shape),
            (eager, _private.SHAPE_METHOD, _shape_tuple),
            (eager, _private.VALUES_METHOD, values),
            (eager, _private.COPY_METHOD, _copy),
            (eager, "__array__", _array),
            (eager, "__len__", length),
            (eager, "__iter__", iteration),
            (eager, "__repr__", _text),
            (eager, "__str__", _text),
            (*_private.TAKING_A_SHAPE, _taking_a_shape),
        ):
            stack.enter_context(replacing(owner, name, make))
        stack.enter_context(_private.withholding_buffers(lambda t: seen_tag(t) not in (None, Mark.TOTAL)))
        yield


def _shape(original: Any) -> property:
    get = original.__get__

    def shape(tensor: tf.Tensor) -> tf.TensorShape:
        if tensor.distcore_tag is None or (rows := _cut(tensor)) is None:
            return get(tensor)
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
