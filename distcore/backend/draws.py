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
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash

__all__ = ["HOST", "Generator", "derive_seed", "host_generator", "seeded", "shuffle_alike"]


class _Swapped(threading.local):
    streams: tuple["ShareStream | None", ...] = ()
    """An entry for each scope in which this thread runs input code on other states, innermost last."""


_swapped = _Swapped()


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
    watch: Callable[[Callable[[str], None]], contextlib.AbstractContextManager[Any]] | None = None
    """Returns a scope in which its argument gets the name of each function by which this thread draws."""


Generators: TypeAlias = Mapping[str, Generator]


def derive_seed(*parts: Any) -> int:
    """Return a 32-bit seed that depends on some numbers, strings or states."""
    return xxhash.xxh32_intdigest(repr(parts).encode())


@contextlib.contextmanager
def seeded(generators: Generators, seeds: Mapping[str, int], *place: Any) -> Iterator[None]:
    """Return a scope whose draws depend only on the seeds and a place, and which leaves no trace."""
    outer = {key: generator.get() for key, generator in generators.items() if key in seeds}
    _swapped.streams += (None,)
    try:
        for key in outer:
            generators[key].seed(derive_seed(seeds[key], key, *place))
        yield
    finally:
        _swapped.streams = _swapped.streams[:-1]
        for key, state in outer.items():
            generators[key].put(state)


def shuffle_alike(key: str, shuffle: Callable[[int], Any], length: int) -> Any:
    """Call a function that shuffles so many examples. In a per-process source all ranks get one order."""
    stream = _swapped.streams[-1] if _swapped.streams else None
    return stream.shuffle(key, shuffle, length) if stream else shuffle(length)


def is_swapped() -> bool:
    """Whether this thread is running input code on other states than the loop's."""
    return bool(_swapped.streams)


def host_generator(source: Any) -> Generator:
    """Describe a generator of Python or NumPy, or the module `random` or `numpy.random`."""
    if source is random or isinstance(source, random.Random):
        return Generator(
            lambda: _python_bytes(source.getstate()),
            lambda state: source.setstate(_python_state(state)),
            source.seed,
        )
    if isinstance(source, np.random.Generator):
        bits = source.bit_generator
        return Generator(
            lambda: _numpy_bytes(bits.state),
            lambda state: setattr(bits, "state", _numpy_state(state)),
            lambda seed: setattr(bits, "state", type(bits)(seed).state),
        )
    return Generator(
        lambda: _numpy_bytes(source.get_state(legacy=False)),
        lambda state: source.set_state(_numpy_state(state)),
        source.seed,
    )


def _python_bytes(state: Any) -> bytes:
    version, words, gauss = state
    return json.dumps([version, gauss]).encode() + b"\n" + array.array("I", words).tobytes()


def _python_state(data: bytes) -> Any:
    head, _, words = data.partition(b"\n")
    version, gauss = json.loads(head)
    return version, tuple(array.array("I", words)), gauss


def _numpy_bytes(state: Any) -> bytes:
    key = state["state"].pop("key").tobytes() if state["bit_generator"] == "MT19937" else b""
    return json.dumps(state, default=np.ndarray.tolist).encode() + b"\n" + key


def _numpy_state(data: bytes) -> Any:
    head, _, key = data.partition(b"\n")
    state = json.loads(head)
    if key:
        state["state"]["key"] = np.frombuffer(key, np.uint32)
    return state


HOST: Generators = {
    "python": host_generator(random)._replace(module=random, seeder="seed", shuffles=("shuffle",)),
    "numpy": host_generator(np.random)._replace(
        module=np.random, seeder="seed", shuffles=("shuffle", "permutation")
    ),
}
"""Python's and NumPy's generators, by name."""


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
        with seeded(self._generators, seeds, "share", share):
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
        with seeded({key: self._generators[key]}, self._seeds, length, self._shuffled[key, length]):
            return original(*args, **kwargs)
