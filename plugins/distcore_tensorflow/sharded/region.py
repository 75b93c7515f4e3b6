"""Collectives among the devices of a mesh, in code that is traced once and runs on all of them.

They are TensorFlow's plain collective ops, with keys that each device looks up by its place. DTensor's own
take their keys from a counter in each process, which a mesh that leaves out a process puts out of step.

On GPUs every one is made of all-reduces. The all-to-all must not run there (see `ring`), and TensorFlow
orders a group's GPUs by their links, which only an all-reduce does not show.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from distcore.allreduce import Engine, Peers
from distcore.backend import Flow, Region
from distcore.sharding import ShardingSpec
from distcore.tensors import Tensor, TensorOps
from distcore_tensorflow.mesh import Grid
from distcore_tensorflow.sharded import dataflow
from distcore_tensorflow.tensors import dense, linear_map
from distcore_tensorflow.transport import ring
from distcore_tensorflow.transport.pairs import as_swaps

Groups = Sequence[Sequence[int]]
"""Disjoint sets of device ids, of one size, each in the order of its members."""

_latest: weakref.WeakKeyDictionary[tf.Graph, str] = weakref.WeakKeyDictionary()
"""The name of each graph's last op that communicates between GPUs."""


class MeshRegion(Region):
    def __init__(self, ops: TensorOps, grid: Grid, place: tf.Tensor, call: tf.Tensor) -> None:
        """`call` tells apart the uses of this code that may run at the same time."""
        self.mesh = grid.mesh
        self.on_gpus = ring.is_gpu(grid.native.device_type())
        self._ops = ops
        self._grid = grid
        self._place = place
        self._call = call
        self._count = itertools.count()

    def peers(self, axes: tuple[str, ...]) -> Peers:
        return self._among(self.mesh.groups(axes))

    def _among(self, groups: Groups) -> Peers:
        def split(parts: Groups) -> Peers:
            return self._among([[group[i] for i in part] for group in groups for part in parts])

        size = len(groups[0])
        if size == 1:
            return Peers.over(self._ops, 1, 0, None)
        index = self.look_up({device: i for group in groups for i, device in enumerate(group)})
        native = _MeshEngine(self, groups, index).as_group(self._ops, size)
        return Peers.over(self._ops, size, index, native, split=split)

    def constrain(self, tensor: Tensor, spec: ShardingSpec) -> Tensor:
        relayout = functools.partial(self._grid.relayout, layout=self._grid.layout(spec, tensor.shape.rank))
        return linear_map(relayout, relayout, dense(tensor))

    def label(self, tensor: Tensor, name: str) -> Tensor:
        return tf.identity(tensor, name)

    def dataflow(self, results: Sequence[Tensor]) -> tuple[list[Hashable], list[Flow]]:
        return dataflow.read(list(map(dense, results)), self.mesh.axis_names)

    def look_up(self, table: dict[int, Any]) -> tf.Tensor:
        """Return the running device's integers from a table by device id, or 0 if it has no entry."""
        rows = np.array([table.get(device, 0) for device in self.mesh.device_ids], np.int32)
        return tf.constant(rows[0]) if (rows == rows[0]).all() else tf.gather(rows, self._place)

    def launch(self, op: Callable[..., Tensor], groups: Groups, tensor: Tensor, **options: Any) -> Tensor:
        """Trace a collective op, in which TensorFlow orders a group's members by device id."""
        keys: dict[int, int] = {}
        for group in groups:
            key = ring.key(ring.ON_MESHES, self.mesh.device_ids, self.on_gpus, sorted(group))
            keys |= dict.fromkeys(group, key)
        # TensorFlow remembers an instance's operation, dtype and shape for good.
        what = op.__name__, options, tensor.dtype.name, tensor.shape.as_list()
        traced = functools.partial(
            op,
            input=tensor,
            group_size=len(groups[0]),
            group_key=self.look_up(keys),
            instance_key=self._call + ring.key(ring.ON_MESHES, self.mesh.axis_names, next(self._count), what),
            ordering_token=[],
            communication_hint=ring.hint(self.on_gpus),
            **options,
        )
        return self.in_turn(traced)

    def in_turn(self, collective: Callable[[], Tensor]) -> Tensor:
        """On GPUs, trace a collective after the graph's last one. NCCL pairs them up by their order alone.

        TensorFlow sees to that itself, except in the graphs of some gradients.
        """
        if not self.on_gpus:
            return collective()
        graph = tf.compat.v1.get_default_graph()
        with tf.control_dependencies(
            [graph.get_operation_by_name(_latest[graph])] if graph in _latest else []
        ):
            result = collective()
        _latest[graph] = result.op.name
        return result


class _MeshEngine(Engine):
    dtypes = ("float16", "float32", "float64", "int32", "int64")

    def __init__(self, region: MeshRegion, groups: Groups, index: tf.Tensor) -> None:
        self._region = region
        self._groups = groups
        self._index = index
        self._size = len(groups[0])

    def all_reduce(self, tensor: Tensor, op: str, *, overwrite: bool = False) -> Tensor:
        return self._reduce(self._groups, tensor, op)

    def broadcast(self, tensor: Tensor, root: int, *, overwrite: bool = False) -> Tensor:
        return self.all_reduce(_only_where(self._index == root, tensor), "sum")

    def all_gather(self, tensor: Tensor) -> Tensor:
        if self._region.on_gpus:
            return self._gather(self._groups, self._index, tensor)
        # DTensor cannot work out the shape of TensorFlow's own op. This sends the same number of bytes.
        rows = tf.tile(tf.reshape(tensor, [1, -1]), [self._size, 1])
        return tf.reshape(self._exchange(rows), [self._size, *tensor.shape])

    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        if self._region.on_gpus:
            return tf.gather(self.all_reduce(stacked, op), self._index)
        return ring.combine(self.all_to_all(stacked), op)

    def all_to_all(self, stacked: Tensor) -> Tensor:
        return tf.reshape(self._exchange(tf.reshape(stacked, [self._size, -1])), stacked.shape)

    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        # All devices run the same ops, so none can only send or only receive. But two can swap.
        flat = tf.reshape(tensor, [1, -1])
        for swaps in as_swaps(pairs):
            flat = self._swap(flat, [(group[a], group[b]) for group in self._groups for a, b in swaps])
        moved = tf.reshape(flat, tensor.shape)
        if len(pairs) == self._size:
            return moved
        receives = self._region.look_up({group[target]: 1 for group in self._groups for _, target in pairs})
        return tf.where(receives > 0, moved, tf.zeros_like(moved))

    def barrier(self) -> None:
        self.all_reduce(tf.zeros(1, tf.int32), "max")

    def _reduce(self, groups: Groups, tensor: Tensor, op: str) -> Tensor:
        region, reduce = self._region, tf.raw_ops.CollectiveReduceV2
        launch = functools.partial(region.launch, reduce, groups, **ring.reducing(op))
        return tf.reshape(ring.widened(launch, tf.reshape(tensor, [-1]), region.on_gpus), tensor.shape)

    def _gather(self, groups: Groups, index: Tensor, tensor: Tensor) -> Tensor:
        """Stack the members' tensors, by adding up stacks in which each has filled only its own row."""
        size = len(groups[0])
        is_own = tf.reshape(tf.range(size) == index, [size, 1])
        rows = self._reduce(groups, _only_where(is_own, tf.reshape(tensor, [1, -1])), "sum")
        return tf.reshape(rows, [size, *tensor.shape])

    def _exchange(self, rows: Tensor) -> Tensor:
        """Send row i to member i, and return the rows that arrive."""
        size = self._size
        if size <= ring.MAX_EXCHANGE and not self._region.on_gpus:
            rows = self._reorder(rows, back=False)
            rows = self._region.launch(tf.raw_ops.CollectiveAllToAllV2, self._groups, rows)
            return self._reorder(rows, back=True)
        # In each turn, two members swap if their indices add up to it.
        members, received = tf.range(size), []
        for turn, row in enumerate(tf.split(tf.gather(rows, (members - self._index) % size), size)):
            couples = [
                (g[i], g[(turn - i) % size])
                for g in self._groups
                for i in range(size)
                if i < (turn - i) % size
            ]
            received.append(self._swap(row, couples))
        return tf.gather(tf.concat(received, 0), (members + self._index) % size)

    def _reorder(self, rows: Tensor, back: bool) -> Tensor:
        """Put one row for each member in TensorFlow's order, or back in the members'."""
        orders = np.argsort(self._groups)
        if (orders == np.arange(self._size)).all():
            return rows
        pairs = zip(self._groups, np.argsort(orders) if back else orders, strict=True)
        return tf.gather(rows, self._region.look_up({d: order for group, order in pairs for d in group}))

    def _swap(self, row: Tensor, couples: Groups) -> Tensor:
        region = self._region

        def exchange() -> Tensor:
            other = region.look_up(dict.fromkeys(map(min, couples), 1))
            if region.on_gpus:
                rows = self._gather(couples, 1 - other, tf.reshape(row, [-1]))
            else:
                rows = region.launch(tf.raw_ops.CollectiveAllToAllV2, couples, tf.concat([row, row], 0))
            return tf.gather(rows, tf.reshape(other, [1]))

        if not couples:
            return row
        if 2 * len(couples) == region.mesh.size:
            return exchange()
        busy = region.look_up(dict.fromkeys(itertools.chain(*couples), 1))
        return region.in_turn(lambda: tf.cond(busy > 0, exchange, lambda: row))


def _only_where(condition: Tensor, tensor: Tensor) -> Tensor:
    """Put minus zero elsewhere. Adding that changes nothing, not even the sign of a zero."""
    return tf.where(condition, tensor, tf.constant(-0.0 if tensor.dtype.is_floating else 0, tensor.dtype))
