"""Finding backends through entry points, and choosing one."""

import functools
import importlib.util
import pkgutil
import sys
from collections.abc import Iterable, Mapping

import attrs

from distcore import hooks
from distcore.backend.contract import Backend
from distcore.cluster.environment import BACKEND
from distcore.errors import BackendError, offer


@attrs.frozen(kw_only=True)
class BackendInfo:
    """What distcore knows of a backend before it imports the framework."""

    name: str
    factory: str
    """``module:name`` of the `Backend` subclass."""
    requires: str | None = None
    """The module of the framework. A backend without one is chosen only when no framework is installed."""
    install: str = ""
    """What to give ``pip install`` to get the framework."""
    also_imports: tuple[str, ...] = ()
    """Other frameworks that importing this one may load, which then say nothing of the user's choice."""


@attrs.frozen
class Registry:
    """The backends that plugins provide, and why each broken plugin failed."""

    backends: Mapping[str, BackendInfo]
    failures: Mapping[str, str]

    def find(self, name: str) -> BackendInfo:
        """Return the backend of that name, if its framework is installed."""
        if name in self.failures and name not in self.backends:
            raise BackendError(f"The plugin {name!r} is broken: {self.failures[name]}. Reinstall it.")
        if name not in self.backends:
            raise BackendError(f"Unknown backend {name!r}. {offer(name, self.backends)}")
        info = self.backends[name]
        if not is_installed(info):
            raise BackendError(
                f"The {name} backend needs {info.requires}. Install it: {install_command(info)}"
            )
        return info

    def choose(self) -> BackendInfo:
        """Return the backend of the framework already imported, or else of the only one installed."""
        frameworks = [info for info in self.backends.values() if info.requires]
        imported = [info for info in frameworks if sys.modules.get(info.requires or "")]
        incidental = {module for info in imported for module in info.also_imports}
        for found, state in (
            ([info for info in imported if info.requires not in incidental], "imported"),
            ([info for info in frameworks if is_installed(info)], "installed"),
            ([info for info in self.backends.values() if not info.requires], "available"),
        ):
            if len(found) == 1:
                return found[0]
            if found:
                raise BackendError(
                    f"Several backends are {state}: {', '.join(info.name for info in found)}. "
                    f"Name one, as in dc.init({found[0].name!r}), or set {BACKEND}."
                )
        raise BackendError(
            "No backend is registered. Install distcore with pip, so that its entry points exist."
        )


@functools.cache
def discover() -> Registry:
    """Load every plugin. One that fails is reported and leaves the others usable."""
    return Registry(*hooks.collect("distcore_backends", _by_name))


def _by_name(offered: Iterable[BackendInfo]) -> dict[str, BackendInfo]:
    offered = list(offered)
    if not all(isinstance(info, BackendInfo) for info in offered):
        raise TypeError("distcore_backends must return a list of BackendInfo")
    return {info.name: info for info in offered}


def is_installed(info: BackendInfo) -> bool:
    """Whether the backend's framework can be found, without importing it."""
    if info.requires is None:
        return True
    try:
        spec = importlib.util.find_spec(info.requires)
    except (ImportError, ValueError):
        return False
    # A plain folder of that name, next to the user's script, is not the framework.
    return spec is not None and spec.origin is not None


def install_command(info: BackendInfo) -> str:
    """Return the command that installs the backend's framework."""
    return f"pip install {info.install or info.requires}"


def load(info: BackendInfo) -> type[Backend]:
    """Import the backend and its framework."""
    try:
        factory: type[Backend] = pkgutil.resolve_name(info.factory)
    except Exception as error:
        remedy = f" Check the framework's installation: {install_command(info)}" if info.requires else ""
        raise BackendError(
            f"The {info.name} backend failed to import ({type(error).__name__}: {error}).{remedy}"
        ) from error
    return factory
