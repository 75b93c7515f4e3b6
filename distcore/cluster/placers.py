"""Choosing a device for each variable."""

import abc
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from distcore.cluster import checks
from distcore.cluster.layout import ClusterLayout
from distcore.errors import ClusterError, offer
from distcore.reading import brief

UNKNOWN_ELEMENTS = 10 << 20
"""The size that is assumed of a variable whose shape is not fully known."""

DEFAULT_STRATEGY = "least_loaded"


class VarPlacer(abc.ABC):
    """Gives variables and operations their devices. A strategy is a subclass with `assign_variable`.

    Every worker has a placer of its own, so a strategy must be deterministic.
    """

    def __init__(self, cluster: ClusterLayout) -> None:
        self.cluster = cluster

    @functools.cached_property
    def local_device(self) -> str:
        """This task's first device."""
        return self.cluster.first_device(self.cluster.job_spec, self.cluster.task)

    @functools.cached_property
    def devices(self) -> tuple[str, ...]:
        """Where variables may go: the servers' devices, task by task, or `local_device` if there are none."""
        table = self.cluster.list_devices(self.cluster.ps)
        return tuple(device for row in table for device in row) or (self.local_device,)

    def place_variable(
        self, shape: Iterable[int | None] | None, itemsize: int, *, name: str = "", device: str = ""
    ) -> str:
        """Return the device for the next variable. One that has a `device` stays there and adds no load.

        Args:
            shape: None, or with a None in it, if it is not known.
            itemsize: The bytes of one element.
            name: The variable's name or path, for strategies that go by it.
        """
        if device:
            return device
        itemsize = checks.as_integer(itemsize)
        checks.check_count("itemsize", itemsize, least=1)
        chosen = self.assign_variable(name, _elements(shape) * itemsize)
        if not isinstance(chosen, str) or not chosen:
            raise ClusterError(
                f"{type(self).__name__}.assign_variable returned {brief(chosen)}. "
                "Return a device string, such as one of self.devices."
            )
        return chosen

    def place_operation(self, *, device: str = "") -> str:
        """Return the device for anything but a variable: its `device` if it has one, else this task's."""
        return device or self.local_device

    @abc.abstractmethod
    def assign_variable(self, name: str, nbytes: int) -> str:
        """Choose the device of a variable that has none."""


class LeastLoadedPlacer(VarPlacer):
    """Puts each variable on the device that holds the fewest bytes so far; of equals, on the earliest."""

    def __init__(self, cluster: ClusterLayout) -> None:
        super().__init__(cluster)
        self._loads = dict.fromkeys(self.devices, 0)

    @property
    def loads(self) -> dict[str, int]:
        """The bytes on each device."""
        return dict(self._loads)

    def assign_variable(self, name: str, nbytes: int) -> str:
        device = min(self._loads, key=self._loads.__getitem__)
        self._loads[device] += nbytes
        return device


class LocalPlacer(VarPlacer):
    """Keeps everything on this task's first device."""

    def assign_variable(self, name: str, nbytes: int) -> str:
        return self.local_device


def make_placer(cluster: ClusterLayout, strategy: str | None) -> VarPlacer:
    """Return a fresh placer. Plugins are loaded only for a strategy that is not built in."""
    if cluster.is_evaluator:
        return LocalPlacer(cluster)
    if strategy in (None, DEFAULT_STRATEGY):
        return LeastLoadedPlacer(cluster)
    offers, failures = _from_plugins()
    if not isinstance(strategy, str) or strategy not in offers:
        broken = "".join(f" The plugin {name!r} is broken: {why}" for name, why in failures.items())
        raise ClusterError(
            f"Unknown placement strategy {brief(strategy)}. "
            f"{offer(strategy, [DEFAULT_STRATEGY, *offers])}{broken}"
        )
    placer = offers[strategy](cluster)
    if not isinstance(placer, VarPlacer):
        raise ClusterError(f"The strategy {strategy!r} made {brief(placer)}. It must return a VarPlacer.")
    return placer


def _from_plugins() -> tuple[Mapping[str, Callable[..., Any]], Mapping[str, str]]:
    from distcore import hooks  # Every process of a job imports this module, and few need pluggy for it.

    return hooks.collect("distcore_placers", hooks.factories, taken=[DEFAULT_STRATEGY])


def _elements(shape: Iterable[int | None] | None) -> int:
    if shape is None:
        return UNKNOWN_ELEMENTS
    sizes = [checks.as_integer(size) for size in shape] if isinstance(shape, Iterable) else [-1]
    if not all(size is None or (type(size) is int and size >= 0) for size in sizes):
        raise ClusterError(f"shape is {brief(shape)}. Give sizes of 0 or more, with None for an unknown one.")
    return UNKNOWN_ELEMENTS if None in sizes else math.prod(sizes)
