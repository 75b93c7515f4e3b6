"""Wrapping functions and methods. A Keras object's class, and so its saved form, stays the same."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import tensorflow as tf


class _Layer:
    """One replacement of an attribute, made from whatever the attribute was."""

    def __init__(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._make = owner, name, make

    def put_on(self) -> None:
        self._original, self._was_own = getattr(self._owner, self._name), self._name in vars(self._owner)
        setattr(self._owner, self._name, self._make(self._original))

    def take_off(self) -> None:
        if self._was_own:
            setattr(self._owner, self._name, self._original)
        else:
            delattr(self._owner, self._name)


_layers: dict[tuple[Any, str], list[_Layer]] = {}


@contextlib.contextmanager
def replacing(owner: Any, name: str, make: Callable[[Any], Any]) -> Iterator[None]:
    """Give an attribute of a class or a module the value ``make(original)`` for a while.

    Such scopes may end in any order, as the runtimes that hold them may close.
    """
    layer, layers = _Layer(owner, name, make), _layers.setdefault((owner, name), [])
    layer.put_on()
    layers.append(layer)
    try:
        yield
    finally:
        later = layers[layers.index(layer) + 1 :]
        layers.remove(layer)
        layer.take_off()
        for each in later:
            each.put_on()


def wrapping(kind: type, name: str, around: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Make ``instance.name(...)`` call ``around(original, instance, ...)`` for all instances of a class."""
    return replacing(kind, name, lambda original: _wrapped(original, around))


def routing(
    module: ModuleType, name: str, around: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Make ``module.name(...)`` call ``around(original, ...)``."""
    return replacing(module, name, lambda original: functools.partial(around, original))


def _wrapped(original: Callable[..., Any], around: Callable[..., Any]) -> Any:
    @tf.autograph.experimental.do_not_convert
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return method


class Patches:
    """Wrapped methods of single objects that can be put back. It keeps no object alive."""

    def __init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[Any, dict[str, bool]] = weakref.WeakKeyDictionary()

    def __contains__(self, owner: Any) -> bool:
        return owner in self._names

    def owners(self) -> list[Any]:
        """Return the objects that have a wrapped method."""
        return list(self._names)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Make ``owner.name(...)`` call ``around(original, ...)``."""
        original = getattr(owner, name)
        self._names.setdefault(owner, {})[name] = name in vars(owner)
        vars(owner)[name] = _wrapped(original, around)
        vars(owner)[name].distcore_original = original

    def restore(self, owner: Any) -> None:
        """Put back an object's methods."""
        for name, was_own in self._names.pop(owner, {}).items():
            method = vars(owner).pop(name, None)
            if was_own and method is not None:
                vars(owner)[name] = method.distcore_original

    def close(self) -> None:
        """Put back all methods."""
        for owner in self.owners():
            self.restore(owner)
