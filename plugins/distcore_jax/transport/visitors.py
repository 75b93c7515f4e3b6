"""Keeping other threads out of compiled code that communicates.

A compiled function runs no Python that could refuse them. So the thread that joins a job gets entries of its
own in JAX's caches. Any other has to trace the function again, and is refused by distcore's calls in it.
"""

import threading

import jax

_owner = jax.make_user_context()


def keep_out() -> None:
    """Reserve what this thread compiles from now on, in this job and in later ones."""
    if _owner.value is None:
        _owner(threading.get_native_id()).__enter__()
