"""What one device needs to train a model under a plan, leaving out activations."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import attrs

from distcore.parallel import Layout
from distcore.parameters import Parameter
from distcore.plans.plan import Plan
from distcore.sharding import ShardingSpec
from distcore.sharding.extents import shard_size

OPTIMIZER_SLOTS = {"adam": 2, "momentum": 1, "sgd": 0}
"""How many tensors like each trainable parameter an optimizer keeps."""


@attrs.frozen
class MemoryEstimate:
    """Bytes on the fullest device, with padding."""

    parameters: int
    gradients: int
    optimizer: int
    gathered: Mapping[str, int] = attrs.field(hash=False)
    """By `layer_of`: what the parameters that are gathered for use take meanwhile, with their gradients."""
    kept: int = 0
    """The other layers' gathered parameters, if the plan keeps them for the backward pass."""

    @property
    def stored(self) -> int:
        return self.parameters + self.gradients + self.optimizer

    @property
    def total(self) -> int:
        """With one layer in use at a time."""
        return self.stored + self.kept + max(self.gathered.values(), default=0)


def memory_of(plan: Plan, parameters: Sequence[Parameter], layout: Layout, optimizer: str) -> MemoryEstimate:
    """Return the memory of ``layout``, which is ``plan`` applied to ``parameters``."""
    ruled = layout
    if plan.fsdp is not None and plan.fsdp not in layout.batch_axes:
        # The splits that fsdp adds are gathered, but not those that rules make over the same axis.
        ruled = Plan(plan.mesh, plan.rules, batch=layout.batch_axes).apply(parameters, layout.mesh.size)
    stored = gradients = 0
    gathered: Counter[str] = Counter()
    kept: Counter[str] = Counter()
    for parameter in parameters:
        shard = _bytes(parameter, layout.specs[parameter.path])
        in_use = _bytes(parameter, ruled.specs[parameter.path], whole_along=layout.batch_axes)
        stored += shard
        gradients += shard * parameter.trainable
        if in_use > shard:
            gathered[layer_of(parameter)] += in_use * (1 + parameter.trainable)
            kept[layer_of(parameter)] += 0 if layout.reshard_after_forward else in_use
    others = sum(kept[layer] for layer, _ in gathered.most_common()[1:])
    return MemoryEstimate(stored, gradients, gradients * OPTIMIZER_SLOTS[optimizer], gathered, others)


def layer_of(parameter: Parameter) -> str:
    """Return the name of the layer that owns a parameter, or its own if none does."""
    return parameter.uses[0].layer or parameter.path


def _bytes(parameter: Parameter, spec: ShardingSpec, whole_along: Sequence[str] = ()) -> int:
    count = 1
    for dim, size in enumerate(parameter.shape):
        parts = math.prod(spec.mesh.axes[axis] for axis in spec.axes_of(dim) if axis not in whole_along)
        count *= shard_size(size, parts)
    # Every number type has its width in its name, also the narrow ones that NumPy lacks.
    bits = re.search(r"\d+", parameter.dtype)
    return -(-count * (int(bits[0]) if bits else 8) // 8)
