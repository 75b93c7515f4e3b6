"""Keys and options of TensorFlow's collective ops, for groups of devices, on meshes and of processes.

On GPUs the ops use NCCL, except for the all-to-all, which must never run there: TensorFlow has NCCL exchange
its rows only among the GPUs of one process, whatever the group.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from distcore.tensors import Tensor

AMONG_DEVICES, ON_MESHES, AMONG_PROCESSES = 1 << 28, 1 << 29, 1 << 30
"""Each kind's keys start here and span as many. DTensor counts its own up from zero."""
MAX_EXCHANGE = 11
"""In a larger group TensorFlow's all-to-all mixes up messages: 1 to 11 has the same key as 11 to 1."""

_MAX_SUBDIVISIONS = 256
_WIDER_ON_GPUS = {tf.bfloat16: tf.float32, tf.int32: tf.int64}
"""TensorFlow refuses to reduce these there."""
_MERGES = {"sum": "Add", "min": "Min", "max": "Max"}
_LOCAL_REDUCTIONS = {"sum": tf.reduce_sum, "min": tf.reduce_min, "max": tf.reduce_max}


def key(kind: int, *values: Any) -> int:
    """Return the same key in every process for the same values."""
    return kind + int.from_bytes(hashlib.blake2s(repr(values).encode()).digest()[:4]) % kind


def is_gpu(device: str) -> bool:
    """Whether the name or the type of a device is a GPU's."""
    return "GPU" in device


def can_use_nccl() -> bool:
    """NCCL needs a whole GPU for each member, so not one that is cut into logical devices."""
    gpus = tf.config.get_visible_devices("GPU")
    return all(len(tf.config.get_logical_device_configuration(gpu) or ()) <= 1 for gpu in gpus)


def hint(on_gpu: bool) -> str:
    """Return the `communication_hint` of an op."""
    return "nccl" if on_gpu and can_use_nccl() else "ring"


def widened(reduce: Callable[[Tensor], Tensor], tensor: Tensor, on_gpu: bool) -> Tensor:
    """Reduce a tensor in a dtype that its device takes."""
    if not on_gpu or tensor.dtype not in _WIDER_ON_GPUS:
        return reduce(tensor)
    return tf.cast(reduce(tf.cast(tensor, _WIDER_ON_GPUS[tensor.dtype])), tensor.dtype)


def reducing(op: str) -> dict[str, Any]:
    """Return the options of `CollectiveReduceV2`.

    If it may, TensorFlow cuts a tensor into messages of up to 4 MiB, and sends them side by side. A larger
    message is copied through several new buffers, and paging those in takes longer than sending it.
    """
    return {"merge_op": _MERGES[op], "final_op": "Id", "max_subdivs_per_device": _MAX_SUBDIVISIONS}


def combine(parts: Tensor, op: str) -> Tensor:
    """Reduce over the first dimension."""
    wide = tf.cast(parts, tf.float32) if parts.dtype.size == 2 else parts
    return tf.cast(_LOCAL_REDUCTIONS[op](wide, 0), parts.dtype)
