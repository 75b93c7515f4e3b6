"""Data parallelism: devices take different rows of a batch, and average their gradients."""

from collections.abc import Collection
from typing import Any

from distcore.parallel.keys import AxisNames, Key, PlanContext, Settings, write_axes
from distcore.parallel.layout import Layout
from distcore.parallel.technique import Technique


def _read(value: Any, context: PlanContext) -> AxisNames:
    named = context.read_axes(value)
    return tuple(axis for axis in context.axes if axis in named)


class DataParallel(Technique):
    name = "data"
    keys = (Key("batch", _read, write_axes),)

    def axes(self, layout: Layout) -> Collection[str]:
        return set(layout.batch_axes) - layout.split_axes

    def is_used(self, layout: Layout) -> bool:
        """Always: under every plan, a model has to take sharded batches and give one device's gradients."""
        return True


def batch_axes(settings: Settings, axes: AxisNames, reserved: Collection[str]) -> AxisNames:
    """Return the axes that split the rows of a batch, given those that other techniques reserve."""
    if "batch" in settings:
        return settings["batch"]
    free = tuple(axis for axis in axes if axis not in reserved)
    if "data" not in axes:
        return free
    return tuple(axis for axis in axes if axis == "data" or (axis == settings.get("fsdp") and axis in free))
