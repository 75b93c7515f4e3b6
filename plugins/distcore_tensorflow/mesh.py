"""`Mesh`: a DTensor mesh, and the values that its devices hold."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from distcore.sharding import Mesh, ShardingSpec
from distcore_tensorflow import _private
from distcore_tensorflow.sharded.layouts import noted, outside_graphs


class Grid:
    """A mesh with its DTensor mesh. A device's *place* is its position in the mesh, in row-major order."""

    def __init__(self, mesh: Mesh, native: dtensor.Mesh, spans_job: bool) -> None:
        self.mesh = mesh
        self.native = native
        self.spans_job = spans_job
        """Whether every process has a device in it."""
        first = min(native.global_device_ids().flat)
        self.local_places = [int(place - first) for place in native.local_device_ids()]
        """Of this process's devices, in the order of `pack` and `unpack`."""
        self.local_ids = [mesh.device_ids[place] for place in self.local_places]
        self.local_names = native.local_devices()

    def layout(self, spec: ShardingSpec, ndim: int) -> dtensor.Layout:
        """Return the layout that splits as a spec with this mesh's axes does."""
        dims = [spec.axes_of(dim) or (dtensor.UNSHARDED,) for dim in range(ndim)]
        return dtensor.Layout([axis for (axis,) in dims], self.native)

    def whole(self, ndim: int) -> dtensor.Layout:
        """Return the replicated layout."""
        return dtensor.Layout.replicated(self.native, ndim)

    # In eager code, a device's value is an ordinary tensor.

    def pack(self, shards: dict[int, tf.Tensor], spec: ShardingSpec) -> tf.Tensor:
        """Make a DTensor from a tensor for each local device, by id."""
        placed = []
        with outside_graphs(), _private.stop_recording():
            for device, name in zip(self.local_ids, self.local_names, strict=True):
                with tf.device(name):
                    placed.append(tf.identity(shards[device]))
            return dtensor.pack(placed, self.layout(spec, placed[0].shape.rank))

    def replicate(self, tensor: tf.Tensor) -> tf.Tensor:
        """Make a DTensor from a value that all processes have."""
        return self.pack(dict.fromkeys(self.local_ids, tensor), ShardingSpec.replicated(self.mesh))

    def unpack(self, tensor: tf.Tensor) -> dict[int, tf.Tensor]:
        """Undo `pack`."""
        with outside_graphs():
            return dict(zip(self.local_ids, dtensor.unpack(tensor), strict=True))

    # In a graph, it is a DTensor that is labelled replicated along some axes although the devices differ.
    # Such a tensor must never reach an eager op, which would run on one device and copy the result.

    def enter(self, tensor: tf.Tensor, layout: dtensor.Layout, axes: Sequence[str]) -> tf.Tensor:
        """Return each device's shard along `axes`. A tensor that has the layout already sends nothing."""
        parts, inside = self._inside(layout, axes)
        shape = [size // count for size, count in zip(tensor.shape, parts, strict=True)]
        if 0 in shape:
            return self.relayout(tf.zeros(shape, tensor.dtype), inside)
        tensor = self.relayout(tensor, layout)
        if shape == tensor.shape:
            return self.relayout(tensor, inside)
        # An op with a parted operand runs on each device as it is written, so this is the whole shard.
        return self.relayout(dtensor.relayout(tensor, layout.to_parted())[tuple(map(slice, shape))], inside)

    def leave(self, shard: tf.Tensor, layout: dtensor.Layout, axes: Sequence[str]) -> tf.Tensor:
        """Undo `enter`."""
        parts, inside = self._inside(layout, axes)
        # This keeps the split from spreading backwards. Each device then tiles only its own part.
        shard = self.relayout(shard, inside)
        return self.relayout(tf.tile(shard, parts) if math.prod(parts) > 1 else shard, layout)

    def relayout(self, tensor: tf.Tensor, layout: dtensor.Layout) -> tf.Tensor:
        """Have DTensor lay out a traced tensor that is on this mesh or on none."""
        if not tensor.shape.num_elements():  # A collective on it would abort all later ones.
            tensor = dtensor.relayout(tf.zeros(tensor.shape, tensor.dtype), self.whole(layout.rank))
        return noted(dtensor.relayout(tensor, layout), layout)

    def place(self) -> tf.Tensor:
        """Return each device's place, in the graph being traced."""
        names = list(self.mesh.axis_names)
        return tf.reshape(self.enter(self.anchor(), dtensor.Layout(names, self.native), names), ())

    def anchor(self) -> tf.Tensor:
        """Capture a DTensor. Without one, a graph would run on a single device and ignore its layouts."""
        return tf.compat.v1.get_default_graph().capture(self._places)

    @functools.cached_property
    def _places(self) -> tf.Tensor:
        with outside_graphs():
            shards = {
                device: tf.constant(np.full([1] * len(self.mesh.shape), place, np.int32))
                for device, place in zip(self.local_ids, self.local_places, strict=True)
            }
        return self.pack(shards, ShardingSpec(self.mesh, self.mesh.axis_names))

    def _inside(self, layout: dtensor.Layout, axes: Sequence[str]) -> tuple[list[int], dtensor.Layout]:
        dims = layout.sharding_specs
        inside = dtensor.Layout([dtensor.UNSHARDED if axis in axes else axis for axis in dims], self.native)
        return [self.mesh.axes[axis] if axis in axes else 1 for axis in dims], inside
