"""Changing a framework where it has no hook, and refusing a release in which that might go wrong."""

import contextlib
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import attrs

from distcore.errors import BackendError
from distcore.imports import after_import


@attrs.frozen
class Patch:
    """One attribute of a framework that a plugin replaces or changes, with what the plugin expects of it."""

    target: str
    """As ``module:attribute`` or ``module:Class.attribute``."""
    why: str
    parameters: str | None = attrs.field(default=None, kw_only=True)
    """For a Python function, the names of its first parameters, separated by spaces."""
    used_by: str | None = attrs.field(default=None, kw_only=True)
    """A function, named like `target`, that must go on using the target for the patch to have its effect."""

    def find(self) -> Any:
        """Return the target, or raise `BackendError` if it is not what the plugin was written for."""
        return getattr(*_checked(self))

    def install(self, make: Callable[[Any], Any]) -> None:
        """Replace the target by ``make(original)`` for the rest of the process."""
        self._push(make)

    def install_after_import(self, make: Callable[[Any], Any]) -> None:
        """Do the same once the program has imported the target's module."""
        after_import(self.target.partition(":")[0], lambda _: self.install(make))

    @contextlib.contextmanager
    def installed(self, make: Callable[[Any], Any]) -> Iterator[None]:
        """Replace it for a while. Such scopes may end in any order, as the runtimes that hold them may."""
        layer, layers = self._push(make)
        try:
            yield
        finally:
            later = layers[layers.index(layer) + 1 :]
            layers.remove(layer)
            layer.take_off()
            for each in later:
                each.put_on()

    def wrapping(self, around: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
        """Return a scope in which a function or a method calls ``around(original, ...)`` instead."""
        return self.installed(lambda original: self.wrapper(original, around))

    @staticmethod
    def wrapper(original: Callable[..., Any], around: Callable[..., Any]) -> Any:
        """Return a function that has the name of `original`, and calls ``around(original, ...)``."""

        # It keeps its own module, by which tools that rewrite the program's code know to skip it.
        @functools.wraps(original, assigned=("__name__", "__qualname__", "__doc__"))
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        return wrapper

    def _push(self, make: Callable[[Any], Any]) -> tuple["_Layer", list["_Layer"]]:
        owner, name = _checked(self)
        layer, layers = _Layer(owner, name, make), _layers.setdefault((owner, name), [])
        layer.put_on()
        layers.append(layer)
        return layer, layers


@attrs.define(eq=False)
class _Layer:
    """One replacement of an attribute, made from whatever the attribute was."""

    owner: Any
    name: str
    make: Callable[[Any], Any]
    _replaced: tuple[Any, ...] = ()
    """The owner's own attribute, unless it had only an inherited one."""

    def put_on(self) -> None:
        self._replaced = (vars(self.owner)[self.name],) if self.name in vars(self.owner) else ()
        setattr(self.owner, self.name, self.make(getattr(self.owner, self.name)))

    def take_off(self) -> None:
        if self._replaced:
            setattr(self.owner, self.name, *self._replaced)
        else:
            delattr(self.owner, self.name)


_layers: dict[tuple[Any, str], list[_Layer]] = {}


@functools.cache
def _checked(patch: Patch) -> tuple[Any, str]:
    """Return the target's owner and its name there."""
    module, _, path = patch.target.partition(":")
    outer, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{outer}")
        target = getattr(owner, name)
        user = patch.used_by and pkgutil.resolve_name(patch.used_by)
    except (ImportError, AttributeError) as error:
        raise _unexpected(patch, f"is not where it was ({error})") from None
    if patch.parameters is not None:
        expected, found = patch.parameters.split(), list(inspect.signature(target).parameters)
        if found[: len(expected)] != expected:
            raise _unexpected(patch, f"takes ({', '.join(found)}), not ({', '.join(expected)})")
    code = getattr(inspect.unwrap(user), "__code__", None) if user else None
    if user and (code is None or name not in _names_in(code)):
        raise _unexpected(patch, f"is no longer used by {patch.used_by}")
    return owner, name


def _names_in(code: CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _unexpected(patch: Patch, difference: str) -> BackendError:
    package = patch.target.replace(":", ".").partition(".")[0]
    version = getattr(sys.modules.get(package), "__version__", "")
    return BackendError(
        f"distcore does not work with this release of {package} {version}".rstrip()
        + f": {patch.target} {difference}. distcore patches it for this reason: {patch.why} Upgrade "
        "distcore, or install a release that its manual lists as tested."
    )
