"""Letting distcore's errors out of a `tf.function` as what they are.

Of an exception that Python raises under a graph, TensorFlow keeps only the text.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.atomic_function import InterpolateRuntimeError

from distcore.errors import CommunicationError

_raised: collections.deque[CommunicationError] = collections.deque(maxlen=8)
_interpolate = InterpolateRuntimeError.__exit__


@contextlib.contextmanager
def passing_errors_out() -> Iterator[None]:
    """Return the scope of Python code that a graph runs."""
    try:
        yield
    except CommunicationError as error:
        _raised.append(error)
        raise


def _recover(scope: Any, kind: Any, failure: BaseException | None, trace: Any) -> bool:
    for error in reversed(_raised.copy()) if isinstance(failure, tf.errors.OpError) else ():
        if f"{type(error).__name__}: {error}"[:200] in str(failure):
            _raised.remove(error)
            raise error from None
    return bool(_interpolate(scope, kind, failure, trace))


InterpolateRuntimeError.__exit__ = _recover
