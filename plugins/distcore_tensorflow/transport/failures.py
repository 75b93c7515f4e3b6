"""Where a failure of a collective surfaces, and what it becomes."""

import collections
import contextlib
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from distcore import CommunicationError, DistcoreError
from distcore_tensorflow import patches

_raised: collections.deque[DistcoreError] = collections.deque(maxlen=8)
_LOST = (tf.errors.DeadlineExceededError, tf.errors.UnavailableError, tf.errors.AbortedError)


def failure_behind(error: BaseException, action: str = "A collective") -> CommunicationError | None:
    """See `Backend.failure_behind`."""
    if not isinstance(error, tf.errors.OpError):
        return None
    # distcore's own errors reach traced code through `tf.py_function`, as text.
    if not isinstance(error, _LOST) and not re.search(r"Communication(Timeout)?Error", error.message):
        return None
    return CommunicationError(f"{action} failed. TensorFlow reports: {cause_of(error)}")


def cause_of(error: tf.errors.OpError) -> str:
    """Return the part of an error's message that is meant for people."""
    return re.sub(r"\{\{.*?\}\} ?", "", error.message.partition("=== Source Location")[0]).strip()


@contextlib.contextmanager
def passing_errors_out() -> Iterator[None]:
    """Return the scope of Python code that a graph runs, of whose errors TensorFlow keeps only the text."""
    try:
        yield
    except DistcoreError as error:
        _raised.append(error)
        raise


def _recover(leave: Any, scope: Any, kind: Any, failure: BaseException | None, trace: Any) -> bool:
    """Raise distcore's own error again where TensorFlow reports only its text."""
    for error in reversed(_raised.copy()) if isinstance(failure, tf.errors.OpError) else ():
        if f"{type(error).__name__}: {error}"[:200] in str(failure):
            _raised.remove(error)
            raise error from None
    return bool(leave(scope, kind, failure, trace))


patches.LEAVING_A_FUNCTION.install(lambda leave: lambda *arguments: _recover(leave, *arguments))
