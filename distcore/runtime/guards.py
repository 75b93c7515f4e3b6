"""When an entry point may be called.

By default it needs an open runtime, the owner thread, and a caller outside `Runtime.manual`. Every public
method of the runtime gets that guard from `parts.RuntimeBase`, and every function that takes a runtime gets
it from `parts.parts_of`. An entry point that is safe in more places says so with `allow`.
"""

import contextlib
import enum
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from distcore.control import threads
from distcore.errors import DistcoreError
from distcore.runtime.sharded.scope import check_automatic

Method = TypeVar("Method", bound=Callable[..., Any])


class Allow(enum.Flag):
    """Where an entry point works beyond the default."""

    NOTHING = 0
    THREADS = enum.auto()
    """On any thread: it does not communicate, or ranks compare the call under the thread's name."""
    MANUAL = enum.auto()
    """Inside `Runtime.manual`."""
    CLOSED = enum.auto()
    """After the runtime has closed."""
    WHILE_OPEN = THREADS | MANUAL
    ALWAYS = THREADS | MANUAL | CLOSED


def guard_for(action: str, allowed: Allow) -> Callable[[Any], None]:
    """Return a function that takes the runtime, and raises unless the action may run here and now."""
    needs_open, needs_owner, needs_automatic = (
        each not in allowed for each in (Allow.CLOSED, Allow.THREADS, Allow.MANUAL)
    )

    def guard(runtime: Any) -> None:
        if needs_open and runtime._closed:
            raise DistcoreError(
                "This runtime is closed. Use it inside its `with` block, or call dc.init again."
            )
        if needs_automatic:
            check_automatic(action)
        if needs_owner:
            threads.require_owner_thread(action)

    return guard


def allow(allowed: Allow) -> Callable[[Method], Method]:
    """Return a decorator that guards a method of the runtime. A context manager is guarded when entered."""

    def decorate(method: Method) -> Method:
        guard = guard_for(method.__name__, allowed)

        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            guard(self)
            return method(self, *args, **kwargs)

        @contextlib.contextmanager
        def scope(self: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
            with call(self, *args, **kwargs) as value:
                yield value

        # Compilers and profilers go by code objects, so each method gets one of its own.
        call.__code__ = call.__code__.replace(co_name=method.__name__)
        is_scope = hasattr(method, "__wrapped__") and inspect.isgeneratorfunction(inspect.unwrap(method))
        guarded = functools.wraps(method)(scope if is_scope else call)
        vars(guarded)["allowed"] = allowed
        return cast(Method, guarded)

    return decorate
