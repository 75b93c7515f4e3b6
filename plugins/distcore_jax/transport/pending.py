"""Waiting for programs that have been called and have not ended, since other ranks need them to."""

import atexit
import contextlib
import functools
import os
import time

import jax
import numpy as np

_EXIT_SECONDS = 3.0
_POLL_SECONDS = 0.01

_increment = jax.jit(lambda x: x + 1)


def finish() -> None:
    """Wait for all running programs. Their errors belong to whoever reads the results."""
    for wait in [*(array.block_until_ready for array in jax.live_arrays()), _wait_for_dropped]:
        with contextlib.suppress(RuntimeError, ValueError):
            wait()


@functools.cache
def drain_at_exit() -> None:
    """Wait briefly for them at exit, since a callback aborts the process once Python is shutting down."""
    atexit.register(_drain, os.getpid())


def _next_program() -> jax.Array:
    """Start a program that ends after all earlier ones, since XLA runs a thread's programs in order."""
    with jax.disable_jit(False):
        return _increment(np.int32(0))


def _wait_for_dropped() -> None:
    _next_program().block_until_ready()


def _drain(process: int) -> None:
    if process != os.getpid():  # A forked child has none of XLA's threads.
        return
    with contextlib.suppress(RuntimeError, ValueError):
        last, deadline = _next_program(), time.monotonic() + _EXIT_SECONDS
        while not last.is_ready() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
