"""The order of the techniques, and resolving a plan's settings to a layout in that order."""

import functools
from collections import Counter
from collections.abc import Sequence

import attrs

from distcore.errors import PlanError
from distcore.parallel import data
from distcore.parallel.fsdp import FullySharded
from distcore.parallel.keys import AxisNames, Settings
from distcore.parallel.layout import Layout
from distcore.parallel.technique import Technique
from distcore.parallel.tensor import TensorParallel
from distcore.parameters import Parameter
from distcore.sharding import Mesh, ShardingSpec

TECHNIQUES: tuple[Technique, ...] = (TensorParallel(), FullySharded(), data.DataParallel())
"""fsdp shards what tensor parallelism leaves whole, and data parallelism reduces what fsdp does not."""


def batch_axes(settings: Settings, axes: AxisNames) -> AxisNames:
    """Return those of a mesh's axes that split the rows of a batch."""
    reserved = {axis for technique in TECHNIQUES for axis in technique.reserved_axes(settings)}
    return data.batch_axes(settings, axes, reserved)


def resolve(settings: Settings, parameters: Sequence[Parameter], mesh: Mesh) -> Layout:
    """Return where each parameter is stored, and what each axis is for."""
    for path, count in Counter(parameter.path for parameter in parameters).items():
        if count > 1:
            raise PlanError(f"{count} parameters have the path {path!r}. Give their layers distinct names.")
    whole = functools.cache(functools.partial(ShardingSpec.replicated, mesh))
    specs = {parameter.path: whole(len(parameter.shape)) for parameter in parameters}
    layout = Layout(mesh, batch_axes(settings, mesh.axis_names), specs, settings=settings)
    for technique in TECHNIQUES:
        layout = technique.lay_out(parameters, layout)
    return attrs.evolve(layout, roles={axis: each.name for each in TECHNIQUES for axis in each.axes(layout)})
