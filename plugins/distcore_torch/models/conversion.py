"""Replacing a model's parameters by sharded ones."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from distcore import UnsupportedError
from distcore.allreduce import Reduction
from distcore.backend import Heap, Layout
from distcore_torch.memory import byte_span, storage_id
from distcore_torch.models import replicas, shard_rules  # noqa: F401  (It gives `Sharded` its rules.)
from distcore_torch.models.hooks import GradientHooks
from distcore_torch.models.parameters import ParameterRef
from distcore_torch.models.retired import retire
from distcore_torch.models.sharded_init import ShardedInit
from distcore_torch.models.sharded_parameter import ParameterLayout, check_storable
from distcore_torch.models.sharded_tensor import Sharded, keep_as_parameter
from distcore_torch.models.slots import SLOTS
from distcore_torch.sharding import TorchSharding


class Conversion:
    """Making one refuses what cannot be converted, and changes nothing."""

    def __init__(
        self,
        refs: Sequence[ParameterRef],
        buffers: Mapping[str, torch.Tensor],
        layout: Layout,
        sharding: TorchSharding,
        reduction: Reduction,
    ) -> None:
        for each in refs:
            check_storable(each, layout.specs[each.path])
        self._refs = [each for each in refs if each.owners]
        self._twins = _twins({each.path: each.tensor for each in self._refs} | dict(buffers), layout)
        self._stored = [ParameterLayout(each, layout, sharding, reduction) for each in self._refs]
        self._world = sharding.network.world()

    def run(self, init: ShardedInit | None) -> list[ParameterLayout]:
        """Give every rank its shard of rank 0's parameters, one after another."""
        shards: dict[str, torch.Tensor] = {}
        for ref, stored in zip(self._refs, self._stored, strict=True):
            whole = ref.tensor
            if (first := self._twins.get(ref.path, ref.path)) not in shards:
                if init is not None:
                    init.fetch(whole)
                values = whole.detach().to(stored.mesh.device_type)  # NCCL is far quicker than gloo.
                replicas.broadcast_tensors(self._world, [values])
                shards[first] = keep_as_parameter(stored.shard(values))
                del values
            sharded: Any = nn.Parameter(Sharded.of(stored, shards[first]), requires_grad=False)
            vars(sharded).update(vars(whole))
            if whole in SLOTS:
                SLOTS[whole].release()
            GradientHooks(sharded, replaces=whole)
            sharded.requires_grad_(whole.requires_grad)
            for module, name in ref.owners:
                setattr(module, name, sharded)
            Heap.trim_after(whole.nbytes)
            retire(whole, sharded)
        return self._stored


def _twins(tensors: Mapping[str, torch.Tensor], layout: Layout) -> dict[str, str]:
    """Return, for each parameter that has the very memory of an earlier one, that one's path."""
    by_memory = defaultdict(list)
    twins: dict[str, str] = {}
    for path, tensor in tensors.items():
        if (memory := storage_id(tensor)) and tensor.numel():
            by_memory[memory].append(path)
    for paths in by_memory.values():
        for first, second in itertools.combinations(paths, 2):
            a, b = tensors[first], tensors[second]
            if first in layout.specs and _overlap(a, b):
                is_same = _geometry(a) == _geometry(b) and layout.specs[first] == layout.specs.get(second)
                if not is_same:
                    raise UnsupportedError(
                        f"distribute: {first} and {second} share memory, which they cannot do in different "
                        "layouts. Give both modules one nn.Parameter, or give one a clone()."
                    )
                twins.setdefault(second, first)
    return twins


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors over one storage have an element in common."""
    (a_start, a_stop), (b_start, b_stop) = byte_span(a), byte_span(b)
    if a_stop <= b_start or b_stop <= a_start:
        return False
    if a.dtype != b.dtype or (a.is_contiguous() and b.is_contiguous()):
        return True
    marks = torch.zeros(max(a_stop, b_stop) // a.itemsize, dtype=torch.bool, device="cpu")
    marks.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return bool(marks.as_strided(b.shape, b.stride(), b.storage_offset()).any())
