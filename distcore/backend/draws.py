"""The global random generators of a job's ranks.

Draws for a whole step, such as a mixup weight, must agree. So the generators are *shared*: ranks keep them in
one state. Draws for rows must differ between ranks, so input code runs on other states, which are swapped in.
"""

import array
import collections
import contextlib
import functools
import json
import numbers
import operator
import queue
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash

from distcore import activity
from distcore.control import threads
from distcore.control.checks import CollectiveChecker
from distcore.tensors import examples

_READING = frozenset({"put", "append", "next", "random"})
"""Names that the code of a thread which prepares batches is likely to use."""
_DRAWS = {
    "python": [name for name in random.__all__ if name.islower() and "state" not in name],
    "numpy": [
        name for name in np.random.__all__ if hasattr(np.random.RandomState, name) and "state" not in name
    ],
}
"""The functions of each module that use its generator."""


class _Swapped(threading.local):
    streams: tuple["ShareStream | None", ...] = ()
    """An entry for each scope in which this thread runs input code on other states, innermost last."""


_swapped = _Swapped()
_STAND_INS: dict[str, Callable[[int], Any]] = {"python": random.Random, "numpy": np.random.RandomState}
_redirected = {key: contextlib.ExitStack() for key in _DRAWS}
"""Closing one gives its module the ordinary functions back."""


class Generator(NamedTuple):
    """A generator that unseeded calls draw from."""

    get: Callable[[], bytes]
    put: Callable[[bytes], Any]
    seed: Callable[[int], Any]
    module: Any = None
    """Where the program finds the next two."""
    seeder: str = ""
    shuffles: tuple[str, ...] = ()
    """The functions that put their first argument, or that many numbers, in a random order."""

    @staticmethod
    def of_host() -> "Generators":
        """Return Python's and NumPy's, by name."""
        return HOST

    @staticmethod
    def derive_seed(*parts: Any) -> int:
        """Return a 32-bit seed that depends on some numbers, strings or states."""
        return xxhash.xxh32_intdigest(repr(parts).encode())

    @staticmethod
    def shuffle_alike(key: str, shuffle: Callable[[int], Any], length: int) -> Any:
        """Call a function that shuffles so many examples. In a per-process source all ranks get one order."""
        stream = _swapped.streams[-1] if _swapped.streams else None
        return stream.shuffle(key, shuffle, length) if stream else shuffle(length)

    @staticmethod
    @contextlib.contextmanager
    def seeded(generators: "Generators", seeds: Mapping[str, int], *place: Any) -> Iterator[None]:
        """Return a scope whose draws depend only on the seeds and a place, and which leaves no trace."""
        outer = {key: generator.get() for key, generator in generators.items() if key in seeds}
        _swapped.streams += (None,)
        try:
            for key in outer:
                generators[key].seed(Generator.derive_seed(seeds[key], key, *place))
            yield
        finally:
            _swapped.streams = _swapped.streams[:-1]
            for key, state in outer.items():
                generators[key].put(state)


Generators: TypeAlias = Mapping[str, Generator]


def _python_state() -> bytes:
    version, words, gauss = random.getstate()
    return json.dumps([version, gauss]).encode() + b"\n" + array.array("I", words).tobytes()


def _put_python_state(state: bytes) -> None:
    head, _, words = state.partition(b"\n")
    version, gauss = json.loads(head)
    random.setstate((version, tuple(array.array("I", words)), gauss))


def _numpy_state() -> bytes:
    state: Any = np.random.get_state(legacy=False)
    key = state["state"].pop("key").tobytes() if state["bit_generator"] == "MT19937" else b""
    return json.dumps(state, default=np.ndarray.tolist).encode() + b"\n" + key


def _put_numpy_state(state: bytes) -> None:
    head, _, key = state.partition(b"\n")
    parts = json.loads(head)
    if key:
        parts["state"]["key"] = np.frombuffer(key, np.uint32)
    np.random.set_state(parts)


HOST: Generators = {
    "python": Generator(_python_state, _put_python_state, random.seed, random, "seed", ("shuffle",)),
    "numpy": Generator(
        _numpy_state, _put_numpy_state, np.random.seed, np.random, "seed", ("shuffle", "permutation")
    ),
}


class Alignment:
    """The small exchange in which ranks compare their input, and take rank 0's generators if need be."""

    def __init__(self, checker: CollectiveChecker | None, generators: Callable[[], Generators]) -> None:
        self._checker = checker
        self._generators = generators
        self._redirections = 0
        self._input_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def note_input_thread(self) -> None:
        """Remember that this thread shards batches, and so may draw at any time for as long as it lives."""
        self._input_threads.add(threading.current_thread())

    def poll(self, name: str, value: Any = None) -> list[Any] | None:
        """Return every rank's JSON value, or None if they are equal. Only the owner thread may call this."""
        if self._checker is None:
            return None
        for undo in _redirected.values():
            undo.close()
        generators = self._generators()
        states = {key: generator.get() for key, generator in generators.items()}
        marks = {key: xxhash.xxh3_64_intdigest(state) for key, state in states.items()}
        if (said := self._checker.poll(name, [value, marks], self._draws_elsewhere)) is None:
            return None
        values = [each[0][0] for each in said]
        apart = [key for key in said[0][0][1] if len({each[0][1].get(key) for each in said}) > 1]
        if any(each[1] for each in said):
            # Such a thread is at another draw on each rank, and would lose its place.
            for key in HOST.keys() & apart:
                apart.remove(key)
                self._redirect(key, said[0][0][1][key])
        if apart:
            is_first = self._checker.lanes.rank == 0
            sent = self._checker.poll(name, {key: states[key].hex() for key in apart} if is_first else None)
            for key, state in sent[0][0].items() if sent else ():
                if key in generators:
                    generators[key].put(bytes.fromhex(state))
        return values if any(each != values[0] for each in values) else None

    def _redirect(self, key: str, mark: int) -> None:
        """Until the next poll, have the loop draw from a stand-in that all ranks seed alike."""
        self._redirections += 1
        stand_in = _STAND_INS[key](Generator.derive_seed(mark, self._redirections))
        for namespace, alias, name, function in _names_of_draws(key, len(sys.modules)):
            if namespace.get(alias) is not function:  # The program has assigned to it since.
                continue
            namespace[alias] = functools.partial(_draw, function, getattr(stand_in, name), name == "seed")
            _redirected[key].callback(namespace.__setitem__, alias, function)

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


@functools.lru_cache(len(_DRAWS))
def _names_of_draws(key: str, modules: int) -> list[tuple[dict[str, Any], str, str, Any]]:
    """Return the global variables that hold a generator's functions, as ``from random import random`` makes.

    The number of `modules` renews the answer after an import.
    """
    names = {id(getattr(HOST[key].module, name)): name for name in _DRAWS[key]}
    namespaces = [vars(each) for each in list(sys.modules.values()) if type(each) is ModuleType]
    return [
        (each, alias, names[id(value)], value)
        for each in namespaces
        for alias, value in list(each.items())
        if id(value) in names
    ]


def _draw(original: Any, stand_in: Any, is_seeding: bool, /, *args: Any, **kwargs: Any) -> Any:
    is_loop = threads.is_owner_thread() and not (_swapped.streams or examples.is_per_rank())
    if is_loop and is_seeding:
        original(*args, **kwargs)
    return (stand_in if is_loop else original)(*args, **kwargs)


class ShareStream:
    """The draws of one pass over one share of the input.

    They differ between shares, except for shuffles: a source may shuffle all examples and then take its
    share of them, which needs one order on all ranks. A source that seeds a generator gets what it asked for.
    """

    def __init__(self, generators: Generators, seeds: Mapping[str, int], share: int) -> None:
        self._generators = {key: generator for key, generator in generators.items() if key in seeds}
        self._seeds = seeds
        self._shuffled: collections.Counter[tuple[str, int]] = collections.Counter()
        self._reseeded: set[str] = set()
        with Generator.seeded(self._generators, seeds, "share", share):
            self._states = {key: generator.get() for key, generator in self._generators.items()}

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Return a scope that goes on where the last one ended."""
        with contextlib.ExitStack() as undo:
            self._swap()
            undo.callback(self._swap)
            undo.callback(setattr, _swapped, "streams", _swapped.streams)
            _swapped.streams += (self,)
            for key, generator in self._generators.items():
                wrappers = dict.fromkeys(generator.shuffles, self.shuffle) | {generator.seeder: self._reseed}
                for name, wrapper in wrappers.items() if generator.module else ():
                    original = getattr(generator.module, name)
                    setattr(generator.module, name, functools.partial(wrapper, key, original))
                    undo.callback(setattr, generator.module, name, original)
            yield

    def _swap(self) -> None:
        for key, generator in self._generators.items():
            state, self._states[key] = self._states[key], generator.get()
            generator.put(state)

    def _reseed(self, key: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._reseeded.add(key)
        return original(*args, **kwargs)

    def shuffle(self, key: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that shuffles its first argument, on draws that all shares have in common."""
        if key in self._reseeded or not args:
            return original(*args, **kwargs)
        # Counted by length, since shares may also shuffle within rows, and have different numbers of those.
        length = int(args[0]) if isinstance(args[0], numbers.Integral) else operator.length_hint(args[0])
        self._shuffled[key, length] += 1
        with Generator.seeded({key: self._generators[key]}, self._seeds, length, self._shuffled[key, length]):
            return original(*args, **kwargs)
