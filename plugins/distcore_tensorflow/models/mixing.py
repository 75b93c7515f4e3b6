"""Letting a model's code treat DTensors as it does other tensors."""

import contextlib
import functools
import itertools
import re
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.experimental import dtensor

from distcore import ShardingError
from distcore.allreduce import Peers
from distcore.backend import Region, Training
from distcore.sharding import ShardingSpec
from distcore_tensorflow import _private, patches
from distcore_tensorflow.models.fallbacks import Fallbacks
from distcore_tensorflow.models.op_layouts import guiding_ops
from distcore_tensorflow.models.ordinary_variables import updating_once
from distcore_tensorflow.models.sharded_parameter import pin
from distcore_tensorflow.rows.comm import BatchComm
from distcore_tensorflow.sharded import workarounds
from distcore_tensorflow.sharded.layouts import mesh_of
from distcore_tensorflow.sharded.placing import Placer
from distcore_tensorflow.tensors import linear_map
from distcore_tensorflow.transport.comparing import is_same_everywhere

_ORDINARY_INPUT = re.compile(r"got a regular tensor for input (\d+)")
_WINDOW_OPS = [name for name in patches.DTENSOR_OPS if "conv" in name or "pool" in name]


@contextlib.contextmanager
def right_results(training: Training, placer: Placer, comm: BatchComm) -> Iterator[None]:
    """Keep DTensor from what it gets wrong, and run in another way what it cannot compile."""
    for op in _private.stateless_ops():
        workarounds.allow_op(op)
    fallbacks = Fallbacks(comm, training.placement, placer)
    with workarounds.avoiding_crashes(), fallbacks.in_force(), guiding_ops(fallbacks), updating_once(placer):
        yield


@contextlib.contextmanager
def ordinary_code(training: Training, placer: Placer) -> Iterator[None]:
    """Replicate the ordinary tensors that meet DTensors, and give ops layouts that DTensor has rules for."""
    replicate = functools.partial(_replicate_input, training.network.world(), placer)
    by_rows = functools.partial(_by_rows, training, placer)
    with (
        patches.FORMATTING.wrapping(_format),
        patches.REFUSING_AN_OP.wrapping(_refuse_unless_ordinary),
        patches.RUNNING_AN_OP.wrapping(functools.partial(_run_replicating, replicate)),
        workarounds.wrapping_ops(**dict.fromkeys(_WINDOW_OPS, by_rows)),
        workarounds.wrapping_ops(split=_split_evenly, split_v=_split, batch_mat_mul_v2=_batch_matmul),
    ):
        yield


def _format(original: Callable[..., str], tensor: tf.Tensor, spec: str) -> str:
    """Format a scalar, such as a loss, as a number. TensorFlow would format a DTensor's description."""
    is_number = tensor.shape.rank == 0 and mesh_of(tensor) is not None
    return format(tensor.numpy(), spec) if is_number else original(tensor, spec)


def _refuse_unless_ordinary(refuse: Callable[..., None], status: Any, name: Any) -> None:
    if not _ORDINARY_INPUT.search(status.message):
        refuse(status, name)


def _run_replicating(
    replicate: Callable[[str, list[tf.Tensor]], list[tf.Tensor]],
    run: Callable[..., Any],
    op: Any,
    /,
    num_outputs: int,
    inputs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    while True:
        try:
            return run(op, num_outputs, inputs, *args, **kwargs)
        except tf.errors.OpError as error:
            if not _ORDINARY_INPUT.search(message := error.message):
                raise
        inputs = replicate(message, list(inputs))


def _replicate_input(peers: Peers, placer: Placer, message: str, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    index = int(_ORDINARY_INPUT.findall(message)[0])
    tensor, mesh = inputs[index], next(filter(None, map(mesh_of, inputs)), None)
    if mesh is None:
        raise ShardingError(message)
    grid = placer.grid_of(mesh)
    with _private.stop_recording(), tf.device(None):
        if grid.spans_job and not is_same_everywhere(peers, [tensor.numpy()]):
            raise ShardingError(
                f"An ordinary tensor of shape {tuple(tensor.shape)} meets a sharded one, but differs between "
                "ranks. Pass a batch through rt.shard_batch, and draw random numbers with a seed."
            )
        inputs[index] = grid.pack(dict.fromkeys(grid.local_ids, tensor), ShardingSpec.replicated(grid.mesh))
    return inputs


def _automatic_mesh(value: Any) -> dtensor.Mesh | None:
    """Return the mesh of a DTensor of a known shape, outside `Runtime.manual`."""
    is_known = isinstance(value, tf.Tensor) and value.shape.is_fully_defined()
    return mesh_of(value) if is_known and not Region.is_entered() else None


def _split_evenly(
    original: Callable[..., Any], axis: Any, value: Any, num_split: int, name: Any = None
) -> Any:
    dim = None if _automatic_mesh(value) is None else tf.get_static_value(axis)
    if dim is None or value.shape[dim] % num_split:
        return original(axis, value, num_split, name)
    return _slices(value, [value.shape[dim] // num_split] * num_split, dim)


def _split(
    original: Callable[..., Any], value: Any, size_splits: Any, axis: Any, num_split: int, name: Any = None
) -> Any:
    if _automatic_mesh(value) is not None:
        dim, sizes = tf.get_static_value(axis), tf.get_static_value(size_splits)
        if dim is not None and sizes is not None:
            sizes = [value.shape[dim] - sum(sizes) - 1 if size == -1 else size for size in sizes]
            if sum(sizes) == value.shape[dim]:
                return _slices(value, sizes, dim)
    return original(value, size_splits, axis, num_split, name)


def _slices(value: tf.Tensor, sizes: Sequence[int], dim: int) -> list[tf.Tensor]:
    """DTensor refuses `tf.split` along a split dimension, but gathers one that is sliced."""
    before, edges = [slice(None)] * (dim % value.shape.rank), itertools.accumulate(sizes, initial=0)
    return [value[(*before, slice(int(start), int(end)))] for start, end in itertools.pairwise(edges)]


def _batch_matmul(
    original: Callable[..., Any], x: Any, y: Any, adj_x: bool = False, adj_y: bool = False, **options: Any
) -> Any:
    """Multiply by a weight with einsum, since this op's gradient makes a matrix for each row."""
    if _automatic_mesh(y) is None or y.shape.rank != 2 or not x.shape.rank or adj_x or y.dtype.is_complex:
        return original(x, y, adj_x, adj_y, **options)
    rows = string.ascii_uppercase[: x.shape.rank - 1]
    return tf.einsum(f"{rows}i,{'oi' if adj_y else 'io'}->{rows}o", x, y)


def _by_rows(
    training: Training, placer: Placer, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Keep a later layer's split from spreading into an op whose input may be split only by rows."""

    def fenced(tensor: Any) -> Any:
        if (mesh := _automatic_mesh(tensor)) is None:
            return tensor
        grid, rows = placer.grid_of(mesh), training.rows
        if rows is None or rows.mesh != grid.mesh or tensor.shape[0] % rows.parts(0):
            rows = ShardingSpec.replicated(grid.mesh)
        hold = functools.partial(pin, layout=grid.layout(rows, tensor.shape.rank))
        return linear_map(hold, hold, tensor)

    kwargs |= {name: fenced(kwargs[name]) for name in ("input", "value") if name in kwargs}
    return fenced(original(*map(fenced, args[:1]), *args[1:], **kwargs))
