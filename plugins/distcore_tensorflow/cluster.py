"""`Cluster`: starting TensorFlow as one of its tasks, which a process can do only once.

TensorFlow's coordination service stays off: it takes over SIGTERM, and ends a process whose peer has failed
before that process can say why. The job's own rendezvous does the little that is needed of it.
"""

import os
from collections.abc import Iterable

import attrs
import tensorflow as tf

from distcore import BackendError, ShardingError
from distcore.backend import Job
from distcore.cluster import Address
from distcore_tensorflow import _private_cluster
from distcore_tensorflow.sharded import workarounds
from distcore_tensorflow.transport import ring

_JOB_NAME = "worker"

_CHUNK_BYTES = 1 << 20
"""The size of a message's chunks. The default makes too many, and a larger one causes page faults."""

_DTENSOR_SETTINGS = {
    # With this pass, a read that follows an update in a tf.function can return the old value.
    "DTENSOR_ENABLE_COMBINE_ALL_REDUCES_OPTIMIZATION": "0",
    # This relayout misplaces data on a mesh whose devices are not in ascending order.
    "DTENSOR_USE_ALL_TO_ALL_RELAYOUT": "0",
}


@attrs.define
class _Server:
    """This process's place among TensorFlow's servers, once it has one."""

    rank: int = 0
    addresses: list[str] = attrs.Factory(list)


_server = _Server()


def start(job: Job) -> str:
    """Give TensorFlow this process's devices and peers, and return the type of the devices."""
    os.environ.update(_DTENSOR_SETTINGS)
    if not _private_cluster.has_started():
        _choose_devices(job)
    device_type = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    if _private_cluster.has_started():
        found = len(tf.config.list_logical_devices(device_type))
        if found < job.devices_per_process:
            raise _too_late(f"have {job.devices_per_process} {device_type} devices instead of {found}")
    if device_type == "GPU":
        job.direct_nccl()
    if job.cluster.world_size > 1:
        _connect(job)
    return device_type.lower()


def job_name(world_size: int) -> str:
    """Return the job in the names of a runtime's devices."""
    if world_size == 1 and _server.addresses:
        raise ShardingError(
            f"A one-process runtime cannot shard once TensorFlow has joined {len(_server.addresses)} ranks, "
            "which it cannot leave. Use another process."
        )
    return _JOB_NAME if world_size > 1 else "localhost"


def _choose_devices(job: Job) -> None:
    count = job.devices_per_process
    cpu = tf.config.list_physical_devices("CPU")[0]
    if count > len(tf.config.get_logical_device_configuration(cpu) or [cpu]):
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
    visible = tf.config.get_visible_devices("GPU")
    if len(own := job.own_gpus(len(visible))) < len(visible):
        tf.config.set_visible_devices([visible[index] for index in own], "GPU")
    if visible and ring.can_use_nccl():
        _private_cluster.prefer_nccl()


def _connect(job: Job) -> None:
    rank = job.cluster.rank
    if _server.addresses:
        addresses = job.exchange(_server.addresses[_server.rank])
        if addresses != _server.addresses:
            raise BackendError(
                f"TensorFlow in this process is rank {_server.rank} of {len(_server.addresses)} in an "
                "earlier job, and cannot join other processes or change its rank. Start new processes."
            )
        return
    if _private_cluster.has_started():
        raise _too_late(f"join a job of {job.cluster.world_size} processes")
    addresses = job.exchange(str(Address.free(job.host)))
    os.environ.update(
        DTENSOR_JOBS=",".join(addresses), DTENSOR_CLIENT_ID=str(rank), DTENSOR_JOB_NAME=_JOB_NAME
    )
    bypass_proxy(addresses)
    workarounds.allow_stateless_ops()
    try:
        with job.restricting(Address.parse(addresses[rank]), tf):
            _private_cluster.start_server(_JOB_NAME, addresses, rank, _CHUNK_BYTES)
    except tf.errors.OpError as error:
        raise BackendError(f"TensorFlow could not serve on {addresses[rank]}: {error.message}") from error
    _server.rank, _server.addresses = rank, addresses


def bypass_proxy(addresses: Iterable[str]) -> None:
    """Keep gRPC from dialling some ``HOST:PORT`` addresses through the machine's web proxy."""
    direct = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
    hosts = dict.fromkeys(Address.parse(address).host for address in addresses)
    os.environ.update(no_grpc_proxy=",".join(filter(None, [direct, *hosts])))


def _too_late(goal: str) -> BackendError:
    return BackendError(
        f"TensorFlow has already run an operation, so it can no longer {goal}. "
        "Call dc.init first, before making any tensor, variable, dataset or model."
    )
