"""Letting a model's code treat DTensors as it does other tensors."""

import contextlib
import functools
import re
from collections.abc import Iterator

import tensorflow as tf

from distcore.allreduce import Peers
from distcore.errors import ShardingError
from distcore.sharding import ShardingSpec
from distcore_tensorflow import _private, workarounds
from distcore_tensorflow.layouts import mesh_of
from distcore_tensorflow.placing import Placer
from distcore_tensorflow.replicas import is_same_everywhere

_ORDINARY_INPUT = re.compile(r"got a regular tensor for input (\d+)")


@contextlib.contextmanager
def ordinary_code(peers: Peers, placer: Placer) -> Iterator[None]:
    """Replicate the ordinary tensors that meet DTensors, and the inputs of ops that DTensor cannot split."""
    for op in _private.stateless_ops():
        workarounds.allow_op(op)
    cure = functools.partial(_replicate_input, peers, placer)
    with workarounds.avoiding_crashes(), _private.retrying_ops(_is_curable, cure):
        yield


def _is_curable(message: str) -> bool:
    return _ORDINARY_INPUT.search(message) is not None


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
