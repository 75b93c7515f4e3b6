"""The hooks that a plugin implements. Its entry-point module imports no framework."""

import logging
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import pluggy

from distcore.errors import BackendError

logger = logging.getLogger("distcore")

PROJECT = "distcore"
"""The pluggy project, and the entry-point group in which plugins are found."""

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)

Offer = TypeVar("Offer")


@hookspec
def distcore_backends() -> Any:
    """Return a list of `BackendInfo`, one for each backend that this plugin provides."""


@hookspec
def distcore_algorithms() -> Any:
    """Return a dict from algorithm names to functions from a shard count to an `AllReduceAlgorithm`."""


@hookspec
def distcore_placers() -> Any:
    """Return a dict from the names of placement strategies to functions from a `Cluster` to a placer."""


def collect(
    hook: str, by_name: Callable[[Any], Mapping[str, Offer]], taken: Collection[str] = ()
) -> tuple[dict[str, Offer], dict[str, str]]:
    """Return what the plugins offer through a hook, by name, and why each broken plugin failed.

    `by_name` checks and indexes one plugin's answer. A plugin that fails, or that offers a name which is
    `taken` or another plugin's, is reported and leaves the others usable.
    """
    from importlib import metadata  # Slow to import, and only needed here.

    offers: dict[str, Offer] = {}
    failures: dict[str, str] = {}
    for entry in sorted(metadata.entry_points(group=PROJECT), key=lambda entry: entry.name):
        try:
            offered = {k: v for answer in _call(entry.load(), hook) for k, v in by_name(answer).items()}
            for name, offer in offered.items():
                if name in taken or offers.get(name, offer) != offer:
                    raise BackendError(f"another plugin already provides {name!r}")
            offers |= offered
        except (Exception, SystemExit) as error:
            failures[entry.name] = f"{type(error).__name__}: {error}"
            logger.warning(
                "The distcore plugin %r is broken and left out: %s", entry.name, failures[entry.name]
            )
    return offers, failures


def factories(answer: Any) -> Mapping[str, Callable[..., Any]]:
    """Check the answer of a hook that returns a dict from names to functions."""
    if not isinstance(answer, Mapping) or not all(
        isinstance(name, str) and callable(factory) for name, factory in answer.items()
    ):
        raise TypeError("the hook must return a dict from names to functions")
    return answer


def _call(plugin: object, hook: str) -> list[Any]:
    # A manager for each plugin, so that the error for a failing or misspelt hook names its plugin.
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(sys.modules[__name__])
    manager.register(plugin)
    manager.check_pending()
    return getattr(manager.hook, hook)()
