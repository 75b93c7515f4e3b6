"""Where a failure of XLA's collectives surfaces, and what it becomes."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

from distcore.errors import CommunicationError, CommunicationTimeoutError

_waiting = contextvars.ContextVar("waiting", default=True)


@contextlib.contextmanager
def reporting(action: str) -> Iterator[None]:
    """Return a scope that turns a failure of XLA's collectives into distcore's error."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        late = "timed out" in str(error).lower()
        raise (CommunicationTimeoutError if late else CommunicationError)(
            f"{action} failed on rank {jax.process_index()}. Check that every rank is alive and makes the "
            f"same calls. XLA says: {error}"
        ) from error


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
