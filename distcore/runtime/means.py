"""Means over values that are spread across processes or devices."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from distcore.allreduce import Reduction
from distcore.backend import Training
from distcore.errors import ArgumentError, ShardingError
from distcore.runtime.sharded.blocks import zero_padding
from distcore.runtime.sharded.scope import ManualScope, current_scope
from distcore.runtime.sharded.sharder import Sharder
from distcore.sharding import ShardingSpec
from distcore.sharding.tiled import Tiling
from distcore.tensors import Tensor
from distcore.tensors.dtypes import numpy_dtype
from distcore.tensors.shapes import stack, static_size

_KEPT_PROGRAMS = 64


class Mean:
    """See `Runtime.mean`."""

    def __init__(self, sharder: Sharder, training: Training) -> None:
        self._sharder = sharder
        self._training = training
        self._ops = sharder.ops
        self._of_sharded = functools.lru_cache(_KEPT_PROGRAMS)(self._build)

    def __call__(self, values: Any, weight: Any) -> Tensor:
        return self._evaluate(values, weight, is_mean=True)

    def totals(self, values: Any, weight: Any) -> Tensor:
        """Return the weighted sum and the sum of the weights, as a vector."""
        return self._evaluate(values, weight, is_mean=False)

    def _evaluate(self, values: Any, weight: Any, *, is_mean: bool) -> Tensor:
        sharder, formula = self._sharder, self._ratio if is_mean else self._totals
        if isinstance(values, list | tuple) and any(map(self._ops.is_tensor, values)):
            raise ArgumentError("mean: the value is a list of tensors. Stack or concatenate them first.")
        add_up, values, weight = self._training.terms_of_mean(values, weight)
        values = sharder.admit(values, "mean: the value")
        weights = [] if weight is None else [self._checked_weight(weight, values)]
        with sharder.exact(values):
            if (scope := current_scope()) is not None:
                if scope.has_padding and not weights:
                    raise ShardingError(
                        "mean: the shards in this rt.manual are padded. Pass a weight that is zero on the "
                        "padding, as any sharded argument is."
                    )
                return formula(self._adder(scope, scope.axes), values, *weights)
            if (tiling := sharder.unpack(values)[1]) is not None:
                function = self._of_sharded(formula, tiling, *(tuple(w.shape) for w in weights))
                with self._routine():
                    result = function(values, *weights)
                return result if tiling.spec.used_axes else self._training.checked_copy(result)
            if is_mean and not weights and (size := self._size_alone(values)):
                return self._ops.sum(self._ops.cast(values, self._dtype(values))) / size
            return formula(add_up, values, *weights)

    def _size_alone(self, values: Any) -> int | None:
        """Return a tensor's size if the job has one device. The mean then launches fewer GPU kernels."""
        is_alone = len(self._training.network.devices) == 1 and self._ops.is_tensor(values)
        return static_size(self._ops, values) if is_alone else None

    def _checked_weight(self, weight: Any, values: Any) -> Any:
        dtype = self._dtype(values)
        weight = self._sharder.admit(weight, "mean: the weight")
        sizes = zip(weight.shape, values.shape, strict=False)
        clash = any(None not in (mine, theirs) and mine not in (1, theirs) for mine, theirs in sizes)
        if clash or len(weight.shape) > len(values.shape):
            raise ArgumentError(
                f"mean: the weight has shape {tuple(weight.shape)} and the values {tuple(values.shape)}. "
                "Give one weight per value, or per row."
            )
        return weight.astype(numpy_dtype(dtype)) if isinstance(weight, np.ndarray) else weight

    def _dtype(self, values: Any) -> str:
        return "float64" if self._sharder.dtype(values) == "float64" else "float32"

    def _ratio(self, *arguments: Any) -> Tensor:
        totals, xp = self._totals(*arguments), self._ops.xp
        total, count = totals[0], totals[1]
        return total / xp.where(count == 0, xp.ones_like(count), count)

    def _totals(
        self, add_up: Callable[[Tensor], Tensor], values: Any, weight: Any = None, real: Tensor | None = None
    ) -> Tensor:
        """`real` is 1 for values, and 0 for padding."""
        ops, xp, dtype = self._ops, self._ops.xp, self._dtype(values)
        values = ops.cast(values if ops.is_tensor(values) else ops.from_numpy(values), dtype)
        weights = xp.ones_like(values) if real is None else ops.cast(real, dtype)
        if weight is not None:
            weight = ops.cast(weight, dtype) if ops.is_tensor(weight) else ops.from_numpy(weight, values)
            trailing = [1] * (len(values.shape) - len(weight.shape))
            weights = weights * ops.reshape(weight, (*ops.shape(weight), *trailing))
            # A value that does not count may be anything, and zero times NaN is NaN.
            values = xp.where(weights == 0, xp.zeros_like(values), values) * weights
        return add_up(stack(ops, [ops.sum(values), ops.sum(weights)]))

    def _routine(self) -> contextlib.AbstractContextManager[None]:
        """Where batches are sharded tensors, each step takes the mean of one."""
        training = self._training
        return training.network.world().routine() if training.global_batches else contextlib.nullcontext()

    def _adder(self, scope: ManualScope, axes: tuple[str, ...]) -> Callable[[Tensor], Tensor]:
        def add_up(partial: Tensor) -> Tensor:
            total = Reduction("sum")(scope.peers(axes), [partial])[0] if axes else partial
            return scope.variation.equal(total, axes) if scope.variation else total

        return add_up

    def _build(
        self, formula: Callable[..., Tensor], tiling: Tiling, *weight_shapes: tuple[int, ...]
    ) -> Callable[..., Any]:
        spec = tiling.spec

        def per_device(values: Tensor, weight: Tensor | None = None) -> Tensor:
            scope: Any = current_scope()
            real = zero_padding(self._ops, scope.region, self._ops.xp.ones_like(values), tiling)
            return formula(self._adder(scope, spec.used_axes), values, weight, real)

        specs = [spec]
        for shape in weight_shapes:
            entries = [
                spec.dims[dim] if size == tiling.shape[dim] else None for dim, size in enumerate(shape)
            ]
            specs.append(ShardingSpec(spec.mesh, entries))
        return self._sharder.manual(per_device, specs, ShardingSpec.replicated(spec.mesh))
