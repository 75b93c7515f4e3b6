"""Which collectives this process is in, for the watchdog and the timeline."""

import contextlib
import functools
import os
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import TypeAlias

LANES = 3

Site: TypeAlias = tuple[CodeType, int] | str | None
"""A source line, or a code object and an instruction's offset, whose source line is computed on demand."""

Listener: TypeAlias = Callable[["Span"], None]

_USER, _LIBRARY, _OWN = range(3)
_PACKAGE = os.path.join(os.path.dirname(__file__), "")
_LIBRARIES = {"site-packages", "dist-packages"}
_PYTHON = os.path.join(sysconfig.get_path("stdlib"), "")
_GENERATED = ("<frozen", "<attrs")

_latest: list["Span | None"] = [None] * LANES
_awaited: list[int] = []
_lent: list[Site] = []
_origins: dict[str, int] = {}
_listener: Listener | None = None


class Span:
    """One collective, recorded by ``with Span(...)``. A span inside another on its lane is not recorded.

    Attributes:
        nbytes: What this rank contributes.
        ranks: The ranks that take part. Empty means all.
        start, end: By `time.monotonic`. The end is None while it runs.
        waited: The seconds until the last rank arrived, or None while that is not known.
    """

    __slots__ = ("algorithm", "end", "lane", "name", "nbytes", "ranks", "site", "start", "waited")

    def __init__(
        self,
        lane: int,
        name: str,
        nbytes: int = 0,
        algorithm: str = "",
        ranks: Sequence[int] = (),
        site: Site = None,
    ) -> None:
        self.lane = lane
        self.name = name
        self.nbytes = nbytes
        self.algorithm = algorithm
        self.ranks = ranks
        self.site = site or calling_site()
        self.start = time.monotonic()
        self.end: float | None = None
        self.waited: float | None = None

    @property
    def line(self) -> str:
        """The source line that made the call, as ``file:number``. Empty on a thread of distcore's own."""
        return line_of(self.site)

    def __enter__(self) -> None:
        before = _latest[self.lane]
        if before is None or before.end is not None:
            _latest[self.lane] = self
            if _listener:
                _listener(self)

    def __exit__(self, *exception: object) -> None:
        self.end = time.monotonic()
        if _listener and _latest[self.lane] is self:
            _listener(self)


def latest() -> list[Span | None]:
    """Return each lane's running span, or else its last one. Any thread may call this."""
    return _latest.copy()


def listen(listener: Listener | None) -> None:
    """Have each span reported as it begins and as it ends, on the thread that runs it."""
    global _listener
    _listener = listener


@contextlib.contextmanager
def awaiting(lane: int) -> Iterator[None]:
    """Return a scope in which the program does nothing but wait for another thread's work on a lane."""
    _awaited.append(lane)
    try:
        yield
    finally:
        _awaited.remove(lane)


def is_awaited(lane: int) -> bool:
    """Whether the program is in `awaiting` for a lane."""
    return lane in _awaited


def calling_site(frame: FrameType | None = None) -> Site:
    """Return the nearest caller in the program, or failing that, in an installed package."""
    frame = frame or sys._getframe(1)
    fallback = None
    while frame is not None:
        code = frame.f_code
        origin = _origins.get(code.co_filename)
        if origin is None:
            origin = _origins[code.co_filename] = _origin(code.co_filename)
        if origin == _USER:
            return code, frame.f_lasti
        if origin == _LIBRARY and fallback is None:
            fallback = code, frame.f_lasti
        frame = frame.f_back
    return _lent[-1] if _lent else fallback


@contextlib.contextmanager
def lending_line() -> Iterator[None]:
    """Return a scope in which a framework's threads, which work for this call, have its `calling_line`."""
    _lent.append(calling_site())
    try:
        yield
    finally:
        _lent.pop()


@functools.lru_cache(maxsize=1024)
def _line_number(code: CodeType, offset: int) -> int | None:
    return next((line for start, end, line in code.co_lines() if start <= offset < end), None)


def line_of(site: Site) -> str:
    """Return a site as ``file:number``."""
    return f"{site[0].co_filename}:{_line_number(*site)}" if isinstance(site, tuple) else site or ""


def calling_line() -> str:
    """Return the line of the user's program that led to this call, as ``file:number``."""
    return line_of(calling_site())


def is_user_code(path: str) -> bool:
    """Whether a source file is the user's own."""
    return _origin(path) == _USER


def _origin(path: str) -> int:
    folders = path.split(os.sep)[:-1]
    in_plugin = any(name.startswith("distcore_") and name in sys.modules for name in folders[-3:])
    if in_plugin or path.startswith(_GENERATED):
        return _OWN
    if path.startswith(_PACKAGE):
        return _USER if path.startswith(os.path.join(_PACKAGE, "testing", "checks")) else _OWN
    if _LIBRARIES.intersection(folders):
        return _LIBRARY
    return _OWN if path.startswith(_PYTHON) else _USER
