"""Which share of the input a process reads."""

import contextlib
import numbers
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from distcore.errors import ArgumentError


class InfeedContext(NamedTuple):
    """The input is cut into `num_infeed_hosts` shares. Processes with the same index read the same share."""

    infeed_host_index: int = 0
    num_infeed_hosts: int = 1


_CURRENT: ContextVar[InfeedContext | None] = ContextVar("distcore.infeed", default=None)


@contextlib.contextmanager
def infeed_scope(infeed_host_index: int, num_infeed_hosts: int) -> Iterator[InfeedContext]:
    """Tell input code, however deeply it is called, which share to read. Scopes nest."""
    is_whole = all(isinstance(each, numbers.Integral) for each in (infeed_host_index, num_infeed_hosts))
    if not is_whole or not 0 <= infeed_host_index < num_infeed_hosts:
        raise ArgumentError(
            f"There is no share {infeed_host_index!r} among {num_infeed_hosts!r}. Count from 0."
        )
    token = _CURRENT.set(InfeedContext(infeed_host_index, num_infeed_hosts))
    try:
        yield current_infeed()
    finally:
        _CURRENT.reset(token)


def current_infeed() -> InfeedContext:
    """Return the innermost scope's context, or the whole input outside any."""
    return _CURRENT.get() or InfeedContext()
