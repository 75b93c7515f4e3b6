"""Copies and TensorFlow's collective among the devices of one process."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from distcore.backend import LocalDevices
from distcore_tensorflow.transport import ring

_instances = itertools.count()
_running = threading.Lock()


class TensorFlowDevices(LocalDevices):
    """A function being traced has not placed its arguments yet, so there every move is recorded."""

    def __init__(self, device_type: str, count: int, rank: int) -> None:
        self._kind = device_type.upper()
        super().__init__([f"{self._kind}:{index}" for index in range(count)], "CPU:0")
        self._rank = rank

    def of(self, tensor: tf.Tensor) -> str | None:
        return None if len(self.natives) == 1 and self._kind == "CPU" else tensor.device or self.natives[0]

    def move(self, tensor: tf.Tensor, device: str | None) -> tf.Tensor:
        if device is None or tensor.device.endswith(device):
            return tensor
        with tf.device(device):
            return tf.identity(tensor)

    def scope(self, device: str | None) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if device is None else tf.device(device)

    def all_reduce(self, tensors: Sequence[tf.Tensor], devices: Sequence[str], op: str) -> list[tf.Tensor]:
        if not tf.executing_eagerly():
            return _collective(self._rank, tuple(devices), op, *tensors)
        # Each member's op waits for the others, so they have to start together, in one function.
        function = _compiled(
            self._rank, tuple(devices), op, tf.TensorSpec(tensors[0].shape, tensors[0].dtype)
        )
        with _running:
            return list(map(self.move, function(*tensors), devices))


@functools.lru_cache(maxsize=1024)
def _compiled(rank: int, devices: tuple[str, ...], op: str, kind: tf.TensorSpec) -> Callable[..., Any]:
    function = tf.function(lambda *tensors: _collective(rank, devices, op, *tensors), autograph=False)
    return function.get_concrete_function(*[kind] * len(devices))


@functools.cache
def _token(device: str) -> tf.Variable:
    """Without a resource for each device, a function would start one member's op only after another's."""
    with tf.init_scope(), tf.device(device):
        return tf.Variable(0.0, trainable=False)


def _collective(rank: int, devices: tuple[str, ...], op: str, *tensors: tf.Tensor) -> list[tf.Tensor]:
    group_key = ring.key(ring.AMONG_DEVICES, rank, devices)
    instance_key, on_gpu, results = next(_instances), ring.is_gpu(devices[0]), []

    def reduce(device: str, flat: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.CollectiveReduceV2(
            input=flat,
            group_size=len(devices),
            group_key=group_key,
            instance_key=instance_key,
            ordering_token=[_token(device).handle],
            communication_hint=ring.hint(on_gpu),
            **ring.reducing(op),
        )

    for tensor, device in zip(tensors, devices, strict=True):
        with tf.device(device):
            total = ring.widened(functools.partial(reduce, device), tf.reshape(tensor, [-1]), on_gpu)
            results.append(tf.reshape(total, tensor.shape))
    return results
