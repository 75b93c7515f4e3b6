"""Keeping other threads out of compiled code that communicates.

A compiled function runs no Python that could refuse them. So the owner thread, which joins a job, gets its
own entries in JAX's caches. Any other must trace the function again, and distcore's calls in it then raise.
XLA's own collectives show only in the compiled program.
"""

import functools
import re
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend.core.primitives import jit_p

from distcore.backend import acts_for_owner, require_owner_thread
from distcore_jax import _private

_COLLECTIVE = re.compile(r" (all-(gather|reduce|to-all)|collective-\w+|reduce-scatter)(-start)?\(")
_communicates: weakref.WeakKeyDictionary[Any, dict[Any, bool]] = weakref.WeakKeyDictionary()
"""For each program that another thread has called, by the layouts of the call."""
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


def check_call(arguments: Sequence[Any], params: Mapping[str, Any]) -> None:
    """Refuse another thread's call of a jitted function or an eager operation, if it would communicate."""
    if acts_for_owner() or not any(map(_is_split, arguments)) or _private.is_own_function(params["jaxpr"]):
        return
    known = _communicates.setdefault(params["jaxpr"], {})
    layouts = (*(getattr(each, "sharding", None) for each in arguments), *params["out_shardings"])
    if layouts not in known:
        compiled = jax.jit(functools.partial(jit_p.bind, **params)).lower(*arguments).compile()
        known[layouts] = bool(_COLLECTIVE.search(compiled.as_text()))
    if known[layouts]:
        require_owner_thread("An operation that JAX runs across processes")


def check_executable(compiled: Any, arguments: Any) -> None:
    """Do the same for what was compiled ahead of time."""
    if acts_for_owner() or not any(map(_is_split, jax.tree.leaves(arguments))):
        return
    if _COLLECTIVE.search(compiled.as_text()):
        require_owner_thread("An executable that runs across processes")


def _is_split(value: Any) -> bool:
    return isinstance(value, jax.Array) and not (value.is_fully_addressable or value.is_fully_replicated)
