"""The names that a spec string may use: the built-in ones, and those that plugins add."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from distcore import hooks
from distcore.allreduce.algorithm import AllReduceAlgorithm
from distcore.allreduce.algorithms import (
    CopyToDevice,
    HalvingDoubling,
    HierarchicalCopy,
    Ring,
    Shuffle,
    TwoLevel,
)
from distcore.allreduce.algorithms.two_level import COMBINATIONS
from distcore.allreduce.transports import Auto, Native, SharedThenNative
from distcore.errors import ArgumentError, BackendError

Factory: TypeAlias = Callable[[int], AllReduceAlgorithm]
"""From a shard count to an algorithm."""

_NAME = re.compile(r"[\w./-]{1,64}", re.ASCII)


def _collective(shards: int) -> Native:
    if shards > 2:
        raise ArgumentError(f"The algorithm 'collective' has {shards} shards. Use 1 or 2.")
    return Native()


BUILT_IN: dict[str, Factory] = {
    "auto": lambda shards: Auto(),
    "native": lambda shards: Native(),
    "nccl": lambda shards: Native(),
    "collective": _collective,
    "shm/native": lambda shards: SharedThenNative(),
    "xring": Ring,
    "rechd": lambda shards: HalvingDoubling(),
    "psgpu": Shuffle,
    "pscpu": functools.partial(Shuffle, on_cpu=True),
    "copy": lambda shards: CopyToDevice(),
    "hierarchical": lambda shards: HierarchicalCopy(),
    "dgx1": lambda shards: HierarchicalCopy("dgx1"),
    "gcp_v100": lambda shards: HierarchicalCopy("gcp_v100"),
    **{name: functools.partial(TwoLevel, name) for name in COMBINATIONS},
}


def _checked(answer: Any) -> Mapping[str, Factory]:
    offered = hooks.factories(answer)
    for name in offered:
        if not _NAME.fullmatch(name):
            raise ValueError(f"the name {name!r:.100} is not 1 to 64 letters, digits or characters of _./-")
    return offered


@functools.cache
def _from_plugins() -> dict[str, Factory]:
    return hooks.collect("distcore_algorithms", _checked, taken=BUILT_IN)[0]


def all_names() -> list[str]:
    """Return every valid name. This loads the plugins."""
    return [*BUILT_IN, *_from_plugins()]


def is_known(name: str) -> bool:
    """Whether the name is valid. A built-in name loads no plugin."""
    return name in BUILT_IN or name in _from_plugins()


def create(name: str, shards: int) -> AllReduceAlgorithm:
    """Return the algorithm of a valid name."""
    algorithm = (BUILT_IN.get(name) or _from_plugins()[name])(shards)
    if not isinstance(algorithm, AllReduceAlgorithm):
        raise BackendError(
            f"The plugin that provides the algorithm {name!r} returned a {type(algorithm).__name__}. "
            "Its function must return an AllReduceAlgorithm."
        )
    return algorithm
