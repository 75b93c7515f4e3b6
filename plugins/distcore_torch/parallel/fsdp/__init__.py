"""Fully sharded data parallelism (FSDP, ZeRO-3): dividing a model into units that are gathered in turn."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from distcore.backend import Heap, Layout
from distcore_torch.models.sharded_parameter import ParameterLayout
from distcore_torch.models.sharded_tensor import Sharded
from distcore_torch.models.structure import callable_in
from distcore_torch.parallel.fsdp.exchange import Exchange
from distcore_torch.parallel.fsdp.prefetch import Prefetch
from distcore_torch.parallel.fsdp.units import Unit
from distcore_torch.parallel.model import TorchModel
from distcore_torch.sharding import TorchSharding

_SEQUENCES = (nn.Sequential, nn.ModuleList)


def apply(model: TorchModel) -> None:
    """Divide the model into units, each of which is gathered when its module is called."""
    model.units = _find_units(model.model.modules(), model.layout, model.models.sharding)


def _find_units(roots: Sequence[nn.Module], layout: Layout, sharding: TorchSharding) -> dict[nn.Module, Unit]:
    """Return the modules at whose calls parameters are gathered. Any other is gathered at each use."""
    roots = callable_in(roots)
    fitting = {
        id(p): p for root in roots for p in root.parameters() if type(p) is Sharded and _axis_of(p.stored)
    }
    if not fitting:
        return {}
    axis: Any = Counter(_axis_of(p.stored) for p in fitting.values()).most_common(1)[0][0]
    along = functools.partial(sharding.network.along, layout.mesh)
    groups = along(layout.batch_axes), along(axis), along([a for a in layout.batch_axes if a != axis])
    exchange = Exchange(*groups, Heap() if layout.reshard_after_forward else None)
    prefetch = Prefetch(next(iter(fitting.values())).shard.device)
    models = Counter(id(parameter) for root in roots for parameter in root.parameters())
    free = {key for key, p in fitting.items() if _axis_of(p.stored) == axis and models[key] == 1}
    units = {}
    for root in roots:
        everywhere = Counter(map(id, _uses(root)))
        cache: dict[int, torch.Tensor] = {}
        for module in dict.fromkeys((*_blocks(root, _size(root)), root)):
            inside = Counter(map(id, _uses(module)))
            if keys := [key for key, count in inside.items() if key in free and count == everywhere[key]]:
                members, own_cache = [fitting[key] for key in keys], {} if module is root else cache
                units[module] = Unit(members, exchange, prefetch, own_cache, layout.reshard_after_forward)
                free -= set(keys)
    return units


def _uses(root: nn.Module) -> Iterator[torch.Tensor]:
    """Yield a parameter once for each module that has it."""
    return (parameter for module in root.modules() for parameter in module.parameters(recurse=False))


def _axis_of(stored: ParameterLayout) -> str | None:
    """Return the batch axis that splits a parameter, if there is just one and it has the dimension alone."""
    if len(stored.batch_cuts) != 1 or any(cut.leaves_out_a_peer for cut in stored.model_cuts.values()):
        return None
    axes = stored.axes[next(iter(stored.batch_cuts))]
    return axes[0] if len(axes) == 1 else None


def _blocks(module: nn.Module, whole: int) -> Iterator[nn.Module]:
    """Yield the outermost members of sequences. Those within may be experts, which not every rank runs."""
    for child in module.children():
        is_member = isinstance(module, _SEQUENCES) and type(child).forward is not nn.Module.forward
        opens = not is_member or isinstance(child, _SEQUENCES) or 2 * _size(child) > whole
        inner = list(_blocks(child, whole)) if opens else []
        yield from inner or ([child] if is_member else [])


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
