"""Taking a thread's scopes along to code that runs later, or on another thread."""

import contextlib
from collections.abc import Callable, Iterator

from distcore.backend.sharding import RUNNING
from distcore.sharding import scopes
from distcore.tensors import examples


def capture_scopes() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return a function that gives any thread this one's present scopes, such as `default_mesh`, for a while.

    A framework needs it if its backward pass runs the program's code again.
    """
    settings, per_rank, manual = scopes.settings(), examples.is_per_rank(), RUNNING.scope

    @contextlib.contextmanager
    def resume() -> Iterator[None]:
        outer, RUNNING.scope = RUNNING.scope, manual
        try:
            with scopes.restored(settings), examples.per_rank(per_rank):
                yield
        finally:
            RUNNING.scope = outer

    return resume
