"""Turning failures of XLA's collectives into distcore's errors."""

import contextlib
import contextvars
import re
from collections.abc import Iterator

import jax

from distcore import CommunicationError, CommunicationTimeoutError
from distcore.backend import Job

_ENGINES = re.compile(r"Gloo|gloo/transport|NCCL|GetKeyValue|Communication(Timeout)?Error")
"""The last is distcore's own, from a callback in a compiled program."""
_LATE = re.compile(r"timed out|read timeout|CommunicationTimeoutError", re.IGNORECASE)

_waiting = contextvars.ContextVar("waiting", default=True)


@contextlib.contextmanager
def reporting(action: str) -> Iterator[None]:
    """Return a scope that turns a failure of XLA's collectives into distcore's error."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not is_engine_error(error):
            raise _failure(action, error) from error
        raise Job.explain(_failure(action, error)) from error


def failure_behind(error: BaseException) -> CommunicationError | None:
    """See `Backend.failure_behind`."""
    return _failure("A collective", error) if is_engine_error(error) else None


def is_engine_error(error: BaseException) -> bool:
    """Whether XLA raised this because a peer is gone. It has one error type, so only the text tells."""
    return isinstance(error, jax.errors.JaxRuntimeError | ValueError) and bool(_ENGINES.search(str(error)))


def _failure(action: str, error: BaseException) -> CommunicationError:
    return (CommunicationTimeoutError if _LATE.search(str(error)) else CommunicationError)(
        f"{action} failed on rank {jax.process_index()}. Check that every rank is alive and makes the "
        f"same calls. XLA says: {error}"
    )


@contextlib.contextmanager
def unwaited() -> Iterator[None]:
    """See `Backend.unwaited`."""
    previous = _waiting.set(False)
    try:
        yield
    finally:
        _waiting.reset(previous)


def settle(result: jax.Array) -> jax.Array:
    """Wait for a collective's result, so that a failure surfaces in the call that met it."""
    return result.block_until_ready() if _waiting.get() else result
