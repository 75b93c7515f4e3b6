"""Starting, stopping and leaving TensorFlow's servers and collectives, through its private API."""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.protobuf import error_codes_pb2
from tensorflow.python.eager import context


def has_started() -> bool:
    """Whether TensorFlow has fixed its devices, which its first operation does."""
    return context.context()._context_handle is not None


def prefer_nccl() -> None:
    """Have collective ops on GPUs use NCCL even without a hint, which DTensor's do not give."""
    context.context()._collective_use_nccl_communication = True


def start_server(job: str, addresses: Sequence[str], task: int, chunk_bytes: int) -> None:
    """Start TensorFlow as one task of a job, with task 0 resolving the groups of collectives."""
    state = context.context()
    state.configure_collective_ops(
        collective_leader=f"/job:{job}/replica:0/task:0",
        use_nccl_communication=bool(state._collective_use_nccl_communication),
    )
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec({job: list(addresses)}).as_cluster_def(),
        default_session_config=state.config,
        job_name=job,
        task_index=task,
        protocol="grpc",
    )
    server.default_session_config.experimental.recv_buf_max_chunk = chunk_bytes
    state.enable_collective_ops(server)
    state.ensure_initialized()


def disconnect(job: str) -> None:
    """Drop a job from this client's cluster. Otherwise every new function would still be sent there."""
    definition = tf.train.ServerDef()
    definition.CopyFrom(context.get_server_def())
    jobs = definition.cluster.job
    del jobs[[each.name for each in jobs].index(job)]
    context.update_server_def(definition)


def abort_collectives(message: str) -> None:
    """Make every running and later collective op of this process raise `DeadlineExceededError`."""
    context.context().abort_collective_ops(error_codes_pb2.DEADLINE_EXCEEDED, message)
