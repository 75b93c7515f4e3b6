"""Ordinary values beside DTensors, such as a scalar or the variables of a metric outside a sharded model."""

import contextlib
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from distcore.backend import acts_for_owner, require_owner_thread
from distcore_tensorflow import _private, _private_ops, _private_variables, patches
from distcore_tensorflow.rows.comm import BatchComm
from distcore_tensorflow.rows.draws import DRAWING
from distcore_tensorflow.rows.tags import Mark, Mode, plain, state
from distcore_tensorflow.sharded.layouts import is_dtensor, layout_of, mesh_of
from distcore_tensorflow.sharded.placing import Placer
from distcore_tensorflow.transport.comparing import hashed_strings

_ON_EACH_SHARD = (
    *("Abs", "AddV2", "ClipByValue", "Exp", "Log", "Maximum", "Minimum", "Mul", "Neg", "RealDiv", "Sqrt"),
    *("Square", "Sub", "Equal", "Greater", "Less", "NotEqual", "Cast", "Identity", "ZerosLike"),
    *("Rank", "Shape", "Size"),
)
"""The ops that any thread may run on split tensors of one layout. DTensor might communicate for another."""


def updating_once(placer: Placer) -> contextlib.AbstractContextManager[None]:
    """Return a scope in which each of a process's devices changes a copy, and not the same variable."""

    def run(original: Callable[..., Any], function: Any, /, *inputs: tf.Tensor) -> Any:
        sharded = next(filter(is_dtensor, inputs), None) if tf.executing_eagerly() else None
        if sharded is None or len((grid := placer.grid_of(mesh_of(sharded))).local_ids) == 1:
            return original(function, *inputs)
        copies = {}
        with _private.stop_recording():
            for index in _private.written_inputs(function):
                if not is_dtensor(handle := inputs[index]) and (
                    dtype := _private_variables.dtype_behind(handle)
                ):
                    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
                    copies[index] = dtensor.DVariable(grid.replicate(value))
        given = [copies[index].handle if index in copies else each for index, each in enumerate(inputs)]
        results = original(function, *given)
        with _private.stop_recording():
            for index, copy in copies.items():
                value = dtensor.unpack(copy.read_value())[0]
                tf.raw_ops.AssignVariableOp(resource=inputs[index], value=value)
        return results

    return patches.RUNNING_A_FUNCTION.wrapping(run)


def comparing(comm: BatchComm, placer: Placer) -> contextlib.AbstractContextManager[None]:
    """Return a scope that compares the ordinary values beside DTensors, which DTensor assumes to be alike.

    One rank may compute on replicated tensors alone, so those values wait for the next op on a split one.
    """
    traces: weakref.WeakKeyDictionary[Any, tuple[bool, tuple[int, np.ndarray]]] = weakref.WeakKeyDictionary()

    def is_compared(sharded: list[tf.Tensor]) -> bool:
        if not sharded or comm.peers.size == 1 or not tf.executing_eagerly() or not acts_for_owner():
            return False
        return placer.grid_of(mesh_of(sharded[0])).spans_job

    def note(values: list[Any], is_collective: bool, line: str) -> None:
        with plain():
            for value in values:
                comm.constants.note_value(hashed_strings(value), line)
        if is_collective:
            comm.constants.compare()

    def run_op(run: Callable[..., Any], context: Any, op: str, name: Any, *arguments: Any) -> Any:
        if state.mode is Mode.GLOBAL and tf.executing_eagerly():
            inputs = tf.nest.flatten(_private_ops.inputs_among(op, arguments))
            sharded = [each for each in inputs if isinstance(each, tf.Tensor) and is_dtensor(each)]
            if sharded and not acts_for_owner() and comm.peers.size > 1:
                _refuse_communication(op, sharded)
            ordinary = [each for each in inputs if sharded and _is_ordinary(each)]
            if ordinary and op not in DRAWING and is_compared(sharded):
                note(ordinary, any(map(_is_split, sharded)), comm.line())
        return run(context, op, name, *arguments)

    def run_function(run: Callable[..., Any], function: Any, /, *inputs: tf.Tensor) -> Any:
        sharded = list(filter(is_dtensor, inputs)) if tf.executing_eagerly() else []
        if is_compared(sharded):
            if function not in traces:
                traces[function] = any(map(_is_split, sharded)), _constants_in(function)
            is_collective, (structure, constants) = traces[function]
            line, written = comm.line(), _private.written_inputs(function)
            comm.constants.note_value(constants, line, structure)
            read = [each for i, each in enumerate(inputs) if i not in written and not is_dtensor(each)]
            note(read, is_collective, line)
        return run(function, *inputs)

    return patches.wrapping({patches.RUNNING_AN_OP_FAST: run_op, patches.RUNNING_A_FUNCTION: run_function})


def _refuse_communication(op: str, sharded: list[tf.Tensor]) -> None:
    layouts = {str(layout_of(each)) for each in sharded if _is_split(each)}
    if len(layouts) > (op in _ON_EACH_SHARD):
        require_owner_thread(f"The op {op} on a split tensor")


def _is_ordinary(value: Any) -> bool:
    """Whether a value is a number, or a tensor that is neither sharded nor drawn or cut for this rank."""
    if isinstance(value, tf.Tensor):
        return not is_dtensor(value) and value.distcore_tag in (None, Mark.TOTAL)
    return isinstance(value, int | float | np.ndarray | np.generic)


def _is_split(tensor: tf.Tensor) -> bool:
    return (layout := layout_of(tensor)) is not None and not layout.is_fully_replicated()


def _constants_in(function: Any) -> tuple[int, np.ndarray]:
    """Return a checksum of a function's ops, and one of its numeric constants as an array of bytes."""
    ops = values = 0
    for node in (node for each in _private.definitions_in(function) for node in each.node_def):
        ops = zlib.crc32(node.op.encode(), ops)
        if node.op == "Const" and node.attr["dtype"].type != tf.string:
            values = zlib.crc32(node.attr["value"].SerializeToString(deterministic=True), values)
    return ops, np.frombuffer(values.to_bytes(4), np.uint8)
