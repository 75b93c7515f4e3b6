"""Callbacks for the end of the running backward pass, whether it succeeds or fails."""

from collections.abc import Callable

from distcore_torch import _private
from distcore_torch._private import untraced


class _Ending:
    """Autograd calls it after a success, and drops it uncalled after a failure."""

    def __init__(self, failed: Callable[[], None], succeeded: Callable[[], None]) -> None:
        self._failed = failed
        self._succeeded = succeeded
        self._called = False

    @untraced
    def __call__(self) -> None:
        self._called = True
        self._succeeded()

    @untraced
    def __del__(self) -> None:
        if not self._called:
            self._failed()


def follow_backward(failed: Callable[[], None], succeeded: Callable[[], None] = lambda: None) -> None:
    """Call one of two functions when the running backward pass ends."""
    _private.after_backward(_Ending(failed, succeeded))
