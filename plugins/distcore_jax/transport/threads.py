"""Keeping other threads out of compiled code that communicates.

A compiled function runs no Python that could refuse them. So the owner thread, which joins a job, gets its
own entries in JAX's caches. Any other must trace the function again, and distcore's calls in it then raise.
"""

import threading

import jax

_owner = jax.make_user_context()
_latest: threading.Thread | None = None


def claim_caches() -> None:
    """Reserve what this thread compiles from now on, until another thread joins a job."""
    global _latest
    if _latest not in (None, threading.current_thread()):
        jax.clear_caches()  # Only the former owner itself could leave its context.
    _latest = threading.current_thread()
    if _owner.value is None:
        _owner(threading.get_native_id()).__enter__()
