"""One device's code, traced into a plain TensorFlow function of its shards."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from distcore import ShardingError, UnsupportedError
from distcore.backend import Body
from distcore.sharding import ShardingSpec
from distcore.tensors import Tensor, TensorOps
from distcore_tensorflow import _private
from distcore_tensorflow.mesh import Grid
from distcore_tensorflow.sharded.layouts import mesh_of
from distcore_tensorflow.sharded.region import MeshRegion
from distcore_tensorflow.tensors import dense, linear_map

_SCALAR = tf.TensorSpec((), tf.int32)


class LocalCode:
    """A function of a device's place, the number of the call, and the shards."""

    def __init__(
        self,
        function: Callable[..., list[Tensor]],
        shards: Sequence[tf.TensorSpec],
        is_gradient: bool = False,
    ) -> None:
        self._is_gradient = is_gradient
        self.shards = shards
        self.inline = function
        """Traces the code into the current graph, since DTensor cannot compile two calls of one function."""
        # Outside the caller's graph and device scope, because the result serves every graph and device.
        with tf.init_scope(), tf.device(None), _private.recording():
            traced = tf.function(lambda *inputs: function(*inputs), autograph=False)
            self.function = traced.get_concrete_function(_SCALAR, _SCALAR, *shards)
        self.results = [tf.TensorSpec(result.shape, result.dtype) for result in self.function.outputs]
        self._constants = self.function.graph.external_captures
        for value in self._constants:
            if tf.is_symbolic_tensor(value) or value.dtype == tf.resource or mesh_of(value) is not None:
                raise _captured("a variable, a sharded tensor or a traced one")

    def check_constants(self) -> None:
        """Refuse to lose the gradient of a tensor that the function closes over."""
        if _private.is_watched(self._constants):
            raise _captured("a tensor that a tape is watching")

    @functools.cached_property
    def gradient(self) -> "LocalCode":
        """The backward pass: from the shards and the results' gradients to the shards' gradients."""
        if self._is_gradient:
            raise UnsupportedError(
                "A second derivative through rt.manual needs both tapes, and the call, in one tf.function."
            )
        if drawn := [op.type for op in self.function.graph.get_operations() if _draws(op)]:
            raise UnsupportedError(
                f"This gradient runs the function of rt.manual again, and its {drawn[0]} would draw "
                "anew. Use a tf.random.stateless_* function."
            )

        def pull_back(place: Tensor, call: Tensor, *inputs: Tensor) -> list[Tensor]:
            # Not the Python function, whose closure may have changed since.
            shards, cotangents = inputs[: len(self.shards)], list(inputs[len(self.shards) :])
            with _private.recording(), tf.GradientTape() as tape:
                tape.watch(floating(shards))
                results = self.function(place, call, *shards)
            return list(map(dense, tape.gradient(floating(results), floating(shards), cotangents, "zero")))

        return LocalCode(pull_back, [*self.shards, *floating(self.results)], is_gradient=True)


def trace_body(
    ops: TensorOps,
    body: Body,
    grid: Grid,
    axes: tuple[str, ...],
    specs: tuple[Sequence[ShardingSpec], Sequence[ShardingSpec]],
    shards: Sequence[tf.TensorSpec],
) -> tuple[LocalCode, list[int]]:
    """Trace a body with these input and output specs. Also return how many results each output spec has.

    The function's gradients are shards of the global ones: an input's copies add theirs up, and a result's
    copies share out its cotangent.
    """
    counts: list[int] = []

    def function(place: Tensor, call: Tensor, *inputs: Tensor) -> list[Tensor]:
        region = MeshRegion(ops, grid, place, call)

        def with_copies(shard: Tensor, spec: ShardingSpec, is_input: bool) -> Tensor:
            shard, along = dense(shard), tuple(a for a in axes if a not in spec.used_axes)
            copies = grid.mesh.axis_size(along) if spec.mesh == grid.mesh else 1
            if copies == 1 or not shard.dtype.is_floating or not shard.shape.num_elements():
                return shard
            if is_input:
                return linear_map(
                    _same, lambda g: region.peers(along).native.all_reduce([g], "sum")[0], shard
                )
            return linear_map(_same, lambda g: g / copies, shard)

        groups = body(region, [with_copies(*pair, True) for pair in zip(inputs, specs[0], strict=True)])
        counts[:] = map(len, groups)
        pairs = zip(groups, specs[1], strict=True)
        return [with_copies(result, spec, False) for group, spec in pairs for result in group]

    return LocalCode(function, shards), counts


def floating(values: Sequence[Any]) -> list[Any]:
    """Return those tensors, or specs of tensors, that can have a gradient."""
    return [value for value in values if value.dtype.is_floating]


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _draws(op: tf.Operation) -> bool:
    return op.op_def.is_stateful and any(word in op.type for word in ("Random", "Normal", "Multinomial"))


def _captured(what: str) -> ShardingError:
    return ShardingError(f"manual: the function closes over {what}. Pass that as an argument, with a spec.")
