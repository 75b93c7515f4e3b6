"""Every use of TensorFlow's and Keras's private APIs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import error_codes_pb2
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.eager import context, record
from tensorflow.python.ops import control_flow_util

BUILD_METHODS = ("build", "_maybe_build")
"""The methods of a Keras layer inside which its variables come to exist."""
END_OF_PASS_METHOD = "_get_metrics_result_or_logs"
"""The method that a Keras model calls once after the last batch of an epoch or of an evaluation."""


def has_started() -> bool:
    """Whether TensorFlow has fixed its devices, which its first operation does."""
    return context.context()._context_handle is not None


def start_server(job: str, addresses: Sequence[str], task: int) -> None:
    """Start TensorFlow as one task of a job, with task 0 resolving the groups of collectives."""
    state = context.context()
    state.configure_collective_ops(collective_leader=f"/job:{job}/replica:0/task:0")
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec({job: list(addresses)}).as_cluster_def(),
        default_session_config=state.config,
        job_name=job,
        task_index=task,
        protocol="grpc",
    )
    server.default_session_config.experimental.recv_buf_max_chunk = -1
    state.enable_collective_ops(server)
    state.ensure_initialized()


def abort_collectives(message: str) -> None:
    """Make every running and later collective op of this process raise `DeadlineExceededError`."""
    context.context().abort_collective_ops(error_codes_pb2.DEADLINE_EXCEEDED, message)


def exempt_from_autograph(package: str) -> None:
    """Have AutoGraph call a package's functions as they are."""
    autograph_config.CONVERSION_RULES = (
        autograph_config.DoNotConvert(package),
        *autograph_config.CONVERSION_RULES,
    )


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Convert a user's function as AutoGraph would if the caller were not exempt."""
    if tf.executing_eagerly():
        return function
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx(), convert_by_default=False)


def in_xla() -> bool:
    """Whether the function being traced will be compiled by XLA."""
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def may_record() -> bool:
    """Whether a gradient tape is active."""
    return record.could_possibly_record()


def alias(tensor: tf.Tensor) -> np.ndarray:
    """Return an array over an eager CPU tensor's memory. Unlike DLPack, this also serves bfloat16."""
    return np.asarray(tensor._numpy())


def backing_variable(variable: Any) -> tf.Variable | None:
    """Return the `tf.Variable` behind a Keras variable, or None if Keras has put off creating it."""
    return variable._value


def layers_within(layer: Any) -> list[Any]:
    """Return a Keras layer and all those below it."""
    return layer._flatten_layers()


def members(module: tf.Module, kinds: Any) -> list[Any]:
    """Return the objects of some types that a module and its submodules hold, in a fixed order."""
    return list(module._flatten(predicate=lambda member: isinstance(member, kinds)))
