"""Variables outside a sharded model, such as those of a metric, that a traced step changes."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.experimental import dtensor

from distcore.sharding import ShardingSpec
from distcore_tensorflow import _private, patches
from distcore_tensorflow.sharded.layouts import is_dtensor, mesh_of
from distcore_tensorflow.sharded.placing import Placer


def updating_once(placer: Placer) -> contextlib.AbstractContextManager[None]:
    """Return a scope in which each of a process's devices changes a copy, and not the same variable."""

    def run(original: Callable[..., Any], function: Any, /, *inputs: tf.Tensor) -> Any:
        sharded = next(filter(is_dtensor, inputs), None) if tf.executing_eagerly() else None
        if sharded is None or len((grid := placer.grid_of(mesh_of(sharded))).local_ids) == 1:
            return original(function, *inputs)
        copies, whole = {}, ShardingSpec.replicated(grid.mesh)
        with _private.stop_recording():
            for index in _private.written_inputs(function):
                if not is_dtensor(handle := inputs[index]) and (dtype := _private.dtype_behind(handle)):
                    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
                    copies[index] = dtensor.DVariable(grid.pack(dict.fromkeys(grid.local_ids, value), whole))
        given = [copies[index].handle if index in copies else each for index, each in enumerate(inputs)]
        results = original(function, *given)
        with _private.stop_recording():
            for index, copy in copies.items():
                value = dtensor.unpack(copy.read_value())[0]
                tf.raw_ops.AssignVariableOp(resource=inputs[index], value=value)
        return results

    return patches.RUNNING_A_FUNCTION.wrapping(run)
