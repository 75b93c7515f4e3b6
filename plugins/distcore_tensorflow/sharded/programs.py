"""Running one device's code on global tensors.

Eagerly, each device runs it as a plain function of its own shards, which needs no compiler. In a graph,
DTensor compiles it with everything else.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.experimental import dtensor

from distcore.sharding import ShardingSpec
from distcore.tensors import Tensor
from distcore_tensorflow import _private
from distcore_tensorflow.mesh import Grid
from distcore_tensorflow.sharded import workarounds
from distcore_tensorflow.sharded.layouts import layout_of, noted
from distcore_tensorflow.sharded.local_code import LocalCode, floating
from distcore_tensorflow.sharded.region import MeshRegion
from distcore_tensorflow.tensors import dense, linear_map

_calls: weakref.WeakKeyDictionary[tf.Graph, "itertools.count[int]"] = weakref.WeakKeyDictionary()


class GlobalCode:
    """Local code with a spec for each of its shards and results."""

    def __init__(
        self,
        placer: Any,
        code: LocalCode,
        grid: Grid,
        axes: tuple[str, ...],
        in_specs: Sequence[ShardingSpec],
        out_specs: Sequence[ShardingSpec],
    ) -> None:
        self._placer = placer
        self._code = code
        self._grid = grid
        self._axes = axes
        self._in_specs = in_specs
        self._out_specs = out_specs

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self._code.check_constants()
        if not tf.executing_eagerly():
            return self._with_own_gradient(tensors, self._trace(*tensors))
        tensors = [self._placer.lay_out(t, self._grid, spec) for t, spec in self._with_specs(tensors)]
        with _private.stop_recording():
            # Only DTensor can lay out the axes that are not manual.
            results = (
                self._launch(tensors)
                if len(self._axes) == len(self._grid.mesh.shape)
                else self._compiled(*tensors)
            )
        if floating(results):
            backward = functools.partial(self._backward, tensors)
            _private.record_operation(floating(results), floating(tensors), backward)
        return results

    @functools.cached_property
    def _compiled(self) -> tf.types.experimental.PolymorphicFunction:
        return tf.function(self._trace, autograph=False)

    @functools.cached_property
    def _gradient(self) -> "GlobalCode":
        def of_floats(specs: Sequence[ShardingSpec], kinds: Sequence[tf.TensorSpec]) -> list[ShardingSpec]:
            return [spec for spec, kind in zip(specs, kinds, strict=True) if kind.dtype.is_floating]

        code = self._code
        in_specs = [*self._in_specs, *of_floats(self._out_specs, code.results)]
        out_specs = of_floats(self._in_specs, code.shards)
        return GlobalCode(self._placer, code.gradient, self._grid, self._axes, in_specs, out_specs)

    def _backward(self, tensors: Sequence[Tensor], *cotangents: Tensor) -> list[Tensor]:
        return self._gradient([*tensors, *map(dense, cotangents)])

    def _with_own_gradient(self, tensors: Sequence[Tensor], results: list[Tensor]) -> list[Tensor]:
        """Have a gradient that is built in another graph start again from the global inputs.

        It would otherwise receive per-device values as arguments, and DTensor, taking them for replicated,
        compiles small ones in as the first device's constants. A tape in this graph has no such trouble.
        """
        floats = floating(results)
        if not floats or not floating(tensors) or any(s.mesh != self._grid.mesh for s in self._out_specs):
            return results
        backward = functools.partial(self._backward, tensors)
        with _private.stop_recording():
            copies = tf.custom_gradient(lambda *_: (floats, backward))(*floating(tensors))
        _private.record_operation(copies, floats, lambda *cotangents: cotangents)
        ordered = iter(copies)
        return [noted(next(ordered), layout_of(r)) if r.dtype.is_floating else r for r in results]

    def _with_specs(self, tensors: Sequence[Tensor]) -> list[tuple[Tensor, ShardingSpec]]:
        """Pair each input with its spec, or with its layout if that differs only along automatic axes."""
        pairs = []
        for tensor, spec in zip(tensors, self._in_specs, strict=True):
            layout = layout_of(tensor)
            if layout is not None and layout.mesh == self._grid.native:
                held = self._placer.spec_of(layout)
                manual = [axis if axis in self._axes else None for axis in held.dims]
                spec = held if ShardingSpec(spec.mesh, manual) == spec.with_ndim(layout.rank) else spec
            pairs.append((tensor, spec))
        return pairs

    def _launch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        placer, grid = self._placer, self._grid
        results = placer.launcher.run(self._code.function, grid, [grid.unpack(tensor) for tensor in tensors])
        return [
            placer.grid(s.mesh).pack(shards, s) for shards, s in zip(results, self._out_specs, strict=True)
        ]

    def _trace(self, *tensors: Tensor) -> list[Tensor]:
        grid = self._grid
        shards = []
        for tensor, spec in self._with_specs(tensors):
            layout = grid.layout(spec, tensor.shape.rank)
            shards.append(
                self._cross(grid.enter, grid.leave, self._placer.onto_mesh(tensor, grid, layout), layout)
            )
        results = self._code.inline(grid.place(), _next_call(), *shards)
        workarounds.allow_ops()
        return [
            self._cross(grid.leave, grid.enter, shard, grid.layout(spec, shard.shape.rank))
            if spec.mesh == grid.mesh
            else self._hand_over(shard, spec)
            for shard, spec in zip(results, self._out_specs, strict=True)
        ]

    def _cross(
        self, way: Callable[..., Tensor], back: Callable[..., Tensor], tensor: Tensor, layout: dtensor.Layout
    ) -> Tensor:
        """Go into or out of the region. Each way is the other's transpose."""

        def adjoint(cotangent: Tensor) -> Tensor:
            workarounds.allow_ops()  # By now the graph has gained the ops of the gradient.
            return back(cotangent, layout, self._axes)

        return linear_map(lambda value: way(value, layout, self._axes), adjoint, tensor)

    def _hand_over(self, shard: Tensor, spec: ShardingSpec) -> Tensor:
        """Leave on another mesh. DTensor moves only replicated tensors there, so all get every shard."""
        source, target = self._grid, self._placer.grid(spec.mesh)
        layout, axes = target.layout(spec, shard.shape.rank), target.mesh.axis_names
        if not shard.shape.num_elements():
            return target.leave(shard, layout, axes)
        region = MeshRegion(self._placer.ops, source, source.place(), _next_call())
        rows = region.peers(self._axes).native.all_gather(shard)
        workarounds.allow_ops()
        whole = source.whole(rows.shape.rank)
        rows = self._placer.onto_mesh(source.relayout(rows, whole), target, layout)
        order = tf.constant([source.mesh.index(device, self._axes) for device in target.mesh.device_ids])
        return target.leave(tf.gather(rows, tf.gather(order, target.place())), layout, axes)


def _next_call() -> Tensor:
    """Number the calls in a graph. Eager calls, which run one at a time, are all number 0."""
    graph = tf.compat.v1.get_default_graph()
    while graph.outer_graph.building_function:
        graph = graph.outer_graph
    return tf.constant(next(_calls.setdefault(graph, itertools.count(1))))
