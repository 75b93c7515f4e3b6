"""Batch normalisation with the statistics of the global batch, on any device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from distcore_torch import _private
from distcore_torch._private import uncompiled, untraced
from distcore_torch.rows import history, streams
from distcore_torch.rows.scope import mixes_rows, now
from distcore_torch.rows.tensor import rows_in

Total = Callable[[Tensor], Tensor]
"""Adds up, differentiably, what each shard of the batch computed."""


def is_layer(module: nn.Module) -> bool:
    """Whether this is one of PyTorch's batch-norm layers, or of a subclass."""
    return isinstance(module, _private.BatchNorm)


@uncompiled
def over_global_batch(total: Total, module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a batch-norm layer. Only its call of PyTorch's function changes, so subclasses keep working."""
    if not module.training and module.running_mean is not None:
        return forward(*args, **kwargs)
    return _run(total, module, forward, args, kwargs)


@untraced
def _run(total: Total, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
    if type(module) is nn.SyncBatchNorm:  # Its own forward refuses the CPU, and counts copies of rows.
        forward = functools.partial(_private.BatchNorm.forward, module)
    if streams.mark() in (streams.WHOLE_BATCH, streams.COMMON) and not now.local:
        if not rows_in((args, kwargs)):  # Every rank has all rows, as after a gather.
            mixes_rows()
        return forward(*args, **kwargs)
    with _GlobalStatistics(total):
        return forward(*args, **kwargs)


class _GlobalStatistics(TorchFunctionMode):
    def __init__(self, total: Total) -> None:
        super().__init__()
        self._total = total

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm and kwargs["training"] and not rows_in(args):
            return normalize(self._total, None, *args, **kwargs)
        return func(*args, **kwargs or {})


def normalize(
    total: Total,
    real: Tensor | None,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Do what PyTorch's function does in training. Rows that are not `real` stay out of the statistics."""
    dims, shape = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    counted = wide if real is None else wide[real]
    count = counted.numel() // x.shape[1]
    # Squares are taken around each rank's own mean and combined in float64, so nothing cancels.
    own_mean = counted.sum(dims) / max(count, 1)
    squares, own_mean = (counted - own_mean.view(shape)).square().sum(dims).double(), own_mean.double()
    mine = [torch.full_like(own_mean, count), count * own_mean, squares + count * own_mean.square()]
    with history.as_at_the_models_call():
        counts, sums, squares = total(torch.stack(mine))
    counts = counts.detach().clamp(min=1)
    mean = sums / counts
    variance = (squares / counts - mean.square()).clamp(min=0)
    if running_mean is not None and running_var is not None:
        unbiased = variance * counts / (counts - 1).clamp(min=1)
        for running, value in ((running_mean, mean), (running_var, unbiased)):
            running.data.lerp_(value.detach().to(running.dtype), momentum)
    scale = (variance + eps).rsqrt().to(wide.dtype)
    scale = scale if weight is None else scale * weight
    result = (wide - mean.to(wide.dtype).view(shape)) * scale.view(shape)
    return (result if bias is None else result + bias.view(shape)).to(x.dtype)
