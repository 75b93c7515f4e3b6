"""Data parallelism: modules take sharded batches, and the backward pass averages gradients in buckets."""

import functools

from torch import nn

from distcore_torch.models.structure import differentiable, is_scattered
from distcore_torch.parallel.model import TorchModel
from distcore_torch.rows import batch_norm
from distcore_torch.rows.modules import ModelCalls
from distcore_torch.rows.streams import drops_out


def apply(model: TorchModel) -> None:
    """Have those gradients averaged that no reduce-scatter averages, and modules compute as one device."""
    models, layout = model.models, model.layout
    averaged = [each for each in model.new_parameters if differentiable(each) and not is_scattered(each)]
    models.reducers.along(layout).add(averaged, model.reduction)
    if models.world.size == 1:
        return
    group = models.batches.group(None if layout.is_data_parallel else (layout.mesh, layout.batch_axes))
    calls = ModelCalls(group, models.batches, any(map(drops_out, model.modules)), bool(layout.axes("tensor")))
    for module in model.modules:
        if batch_norm.is_layer(module) and (group.size > 1 or type(module) is nn.SyncBatchNorm):
            model.wrappers[module].append(functools.partial(batch_norm.over_global_batch, group.total))
        model.wrappers[module].append(calls)
