"""Fully sharded data parallelism, also known as ZeRO stage 3, or as HSDP beside a second batch axis.

A parameter that a batch axis splits is gathered for use, and its gradient is reduce-scattered. That is so
whether the key ``fsdp`` or a rule has split it.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import attrs

from distcore.errors import PlanError
from distcore.parallel.keys import Key, PlanContext
from distcore.parallel.layout import Layout
from distcore.parallel.technique import Technique
from distcore.parameters import Parameter
from distcore.reading import brief
from distcore.sharding import ShardingSpec

FSDP_MIN_ELEMENTS = 1024
"""Smaller parameters save too little to be worth a gather."""


def _read(value: Any, context: PlanContext) -> str:
    if isinstance(value, list | tuple):
        raise PlanError(f"Name one axis, not {brief(value)}. Use one of: {', '.join(context.axes)}.")
    return context.read_axes(value)[0]


def _read_reshard(value: Any, context: PlanContext) -> bool | None:
    if not isinstance(value, bool):
        raise PlanError(f"Give true or false, not {brief(value)}.")
    return None if value else False


class FullySharded(Technique):
    name = "fsdp"
    keys = (Key("fsdp", _read, splits_model=True), Key("reshard_after_forward", _read_reshard))

    def lay_out(self, parameters: Sequence[Parameter], layout: Layout) -> Layout:
        if (axis := layout.settings.get("fsdp")) is None:
            return layout
        shard = functools.cache(functools.partial(_shard, axis))
        return attrs.evolve(layout, specs={p.path: shard(layout.specs[p.path], p.shape) for p in parameters})

    def axes(self, layout: Layout) -> Collection[str]:
        return layout.split_axes & set(layout.batch_axes)

    def is_used(self, layout: Layout) -> bool:
        return bool(layout.axes(self.name))


def _shard(axis: str, spec: ShardingSpec, shape: tuple[int, ...]) -> ShardingSpec:
    """Split the first unsplit dimension that divides or, if none does, the longest."""
    free = [dim for dim in range(len(shape)) if not spec.axes_of(dim)]
    if not free or math.prod(shape) < FSDP_MIN_ELEMENTS or axis in spec.used_axes:
        return spec
    even = [dim for dim in free if shape[dim] % spec.mesh.axes[axis] == 0]
    chosen = even[0] if even else max(free, key=shape.__getitem__)
    return spec.remove_dim(chosen).insert_dim(chosen, axis)
