"""Keeping the global random generators of all ranks in one state, even while other threads draw from them.

Python and NumPy have one generator for all threads. To tell the threads' draws apart, the functions of
`random` and `numpy.random` are intercepted, but only for as long as that is needed.
"""

import collections
import contextlib
import functools
import queue
import random
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
import xxhash

from distcore import activity
from distcore.backend.draws import HOST, Generators, derive_seed, is_swapped
from distcore.backend.drift import LastSteps, find_drift
from distcore.backend.patching import Patch
from distcore.control import threads
from distcore.control.checks import CollectiveChecker
from distcore.errors import DriftError, UnsupportedError
from distcore.tensors import examples

_READING = frozenset({"put", "append", "next", "random"})
"""Names that the code of a thread which prepares batches is likely to use."""
_KINDS: dict[str, Any] = {"python": random.Random, "numpy": np.random.RandomState}

_lock = threading.RLock()  # The garbage collector may end a scope at any time.
_interceptions: collections.Counter[str] = collections.Counter()
_originals = {key: contextlib.ExitStack() for key in HOST}
"""Closing one gives its module the ordinary functions back."""
_stand_ins: dict[str, Any] = {}
"""The generators from which the loop draws, while the global ones are left to another thread."""
_redirection = contextlib.ExitStack()
"""Closing it gives the loop the global generators back."""
_watched: dict[threading.Thread, Callable[[str], None]] = {}
"""What to tell when a thread draws."""
_THREAD_START = Patch("threading:Thread.start", "Only a thread itself can see its draws from PyTorch.")


class _Source(threading.local):
    watches: tuple[Callable[..., Any], ...] = ()
    """While this thread runs a source's code, the `Generator.watch`es for the threads that it starts."""
    starters: tuple[threading.Thread, ...] = ()
    """The threads that led to this one, if a source has started it."""


_source = _Source()


class Alignment:
    """The small exchange in which ranks compare their input, and take rank 0's generators if need be."""

    stand_ins_made: ClassVar[int] = 0
    """It goes into the next one's seed, so checkpoints hold it."""

    def __init__(
        self, checker: CollectiveChecker | None, generators: Callable[[], Generators], last_steps: LastSteps
    ) -> None:
        self._checker = checker
        self._last_steps = last_steps
        self._generators = generators
        self._input_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.polls = self.repairs = 0
        """How many exchanges there have been, and in how many the generators differed."""

    def note_input_thread(self) -> None:
        """Remember that this thread shards batches, and so may draw at any time for as long as it lives."""
        self._input_threads.add(threading.current_thread())

    def poll(self, name: str, value: Any = None) -> list[Any] | None:
        """Return every rank's JSON value, or None if they are equal. Only the owner thread may call this."""
        if self._checker is None:
            return None
        self.polls += 1
        _redirection.close()
        generators = self._generators()
        states = {key: generator.get() for key, generator in generators.items()}
        mine = {key: xxhash.xxh3_64_intdigest(state) for key, state in states.items()}
        own = [value, mine, Alignment.stand_ins_made, self._last_steps.take_recent()]
        said = self._checker.poll(name, own, self._draws_elsewhere)
        if said is None:
            return None
        values, digests, counts, recent = zip(*(each[0] for each in said), strict=True)
        if problem := find_drift(dict(enumerate(recent)), "since the batch before this one"):
            raise DriftError(problem)
        Alignment.stand_ins_made = counts[0]
        apart = [key for key in digests[0] if len({each.get(key) for each in digests}) > 1]
        self.repairs += bool(apart)
        if any(each[1] for each in said):
            # Such a thread is at another draw on each rank, and would lose its place.
            for key in sorted(HOST.keys() & apart):
                apart.remove(key)
                _redirect(key, digests[0][key])
        if apart:
            is_first = self._checker.lanes.rank == 0
            sent = self._checker.poll(name, {key: states[key].hex() for key in apart} if is_first else None)
            for key, state in sent[0][0].items() if sent else ():
                if key in generators:
                    generators[key].put(bytes.fromhex(state))
        return list(values) if any(each != values[0] for each in values) else None

    def _draws_elsewhere(self) -> bool:
        """Whether another thread seems to be reading ahead."""
        frames = sys._current_frames()
        for thread in threading.enumerate():
            frame = None if thread is threading.current_thread() else frames.get(thread.ident or 0)
            if thread in self._input_threads:
                return True
            while frame is not None:
                code, frame = frame.f_code, frame.f_back
                if code is queue.Queue.put.__code__ or (
                    not _READING.isdisjoint(code.co_names) and activity.is_user_code(code.co_filename)
                ):
                    return True
        return False


@contextlib.contextmanager
def refusing_draws(readers: Collection[threading.Thread], generators: Generators) -> Iterator[None]:
    """Return a scope that raises at its end if these threads, which read a share, have drawn in it."""
    drawn: list[str] = []
    with contextlib.ExitStack() as undo:
        for thread in readers:
            _watched[thread] = drawn.append
            undo.callback(_watched.pop, thread, None)
        for key, generator in generators.items() if readers else ():
            if key in HOST:
                undo.enter_context(_intercepting(key))
            elif generator.watch and threading.current_thread() in readers:
                undo.enter_context(generator.watch(drawn.append))
        yield
    if drawn:
        raise UnsupportedError(
            f"shard_batches: a per-process source that is read ahead on a thread called {drawn[0]}. That "
            "uses a global generator, so shares would get the same draws, or take the loop's. Give the "
            "source, and any DataLoader in it, a generator of its own: seeded with rt.seed to draw for rows, "
            "or alike on all ranks to shuffle all examples."
        )


@contextlib.contextmanager
def watching_new_threads(generators: Generators) -> Iterator[None]:
    """Return a scope whose new threads, and theirs, show their framework's draws to `refusing_draws`."""
    before, _source.watches = _source.watches, tuple(each.watch for each in generators.values() if each.watch)
    try:
        if _source.watches:
            _patch_threads()
        yield
    finally:
        _source.watches = before


@functools.cache
def _patch_threads() -> None:
    _THREAD_START.install(lambda native: functools.partialmethod(_start, native))


def _start(thread: threading.Thread, native: Callable[[threading.Thread], None]) -> None:
    watches, starters, run = _source.watches, (*_source.starters, threading.current_thread()), thread.run

    def run_watched() -> None:
        del vars(thread)["run"]
        _source.watches, _source.starters = watches, starters
        with contextlib.ExitStack() as scopes:
            for watch in watches:
                scopes.enter_context(watch(_tell))
            run()

    if watches and thread.ident is None:
        vars(thread)["run"] = run_watched
    native(thread)


def _tell(name: str) -> None:
    for thread in (threading.current_thread(), *_source.starters):
        if tell := _watched.get(thread):
            tell(name)


def _redirect(key: str, digest: int) -> None:
    """Until the next poll, have the loop draw from a stand-in that all ranks seed alike."""
    Alignment.stand_ins_made += 1
    _stand_ins[key] = _KINDS[key](derive_seed(digest, Alignment.stand_ins_made))
    _redirection.callback(_stand_ins.pop, key)
    _redirection.enter_context(_intercepting(key))


@contextlib.contextmanager
def _intercepting(key: str) -> Iterator[None]:
    """Return a scope in which a module's functions go through `_draw`. Threads may overlap their scopes."""
    with _lock:
        _interceptions[key] += 1
        if _interceptions[key] == 1:
            for namespace, alias, name, function in _names_of_draws(key, len(sys.modules)):
                if namespace.get(alias) is function:  # Otherwise the program has assigned to it since.
                    namespace[alias] = functools.partial(_draw, key, name, function)
                    _originals[key].callback(namespace.__setitem__, alias, function)
    try:
        yield
    finally:
        with _lock:
            _interceptions[key] -= 1
            if not _interceptions[key]:
                _originals[key].close()


@functools.lru_cache(len(HOST))
def _names_of_draws(key: str, modules: int) -> list[tuple[dict[str, Any], str, str, Any]]:
    """Return the global variables that hold a generator's functions, as ``from random import random`` makes.

    The number of `modules` renews the answer after an import.
    """
    module = HOST[key].module
    names = {
        id(getattr(module, name)): name
        for name in module.__all__
        if hasattr(_KINDS[key], name) and "state" not in name
    }
    namespaces = [vars(each) for each in list(sys.modules.values()) if type(each) is ModuleType]
    return [
        (each, alias, names[id(value)], value)
        for each in namespaces
        for alias, value in list(each.items())
        if id(value) in names
    ]


def _draw(key: str, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _watched:
        _tell(f"{HOST[key].module.__name__}.{name}")
    if key not in _stand_ins or not threads.is_owner_thread() or is_swapped() or examples.is_per_rank():
        return original(*args, **kwargs)
    if name == "seed":
        original(*args, **kwargs)
    return getattr(_stand_ins[key], name)(*args, **kwargs)
