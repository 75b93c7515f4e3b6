"""The ways in which a job's processes join: with distcore, or with a framework alone."""

import contextlib
import json
import os
from unittest import mock

import distcore as dc
from distcore.cluster import Address


def distcore_torch(place):
    return dc.init("torch")


def distcore_jax(place):
    return dc.init("jax")


def distcore_tensorflow(place):
    return dc.init("tensorflow")


def own_gpus(place):
    """Return the index of the GPU that distcore would give this process, if any, in a list."""
    from distcore.cluster import gpus  # The release that release.py runs lacks it.

    return list(gpus.own(gpus.count(os.environ), place.rank, 1))


def hide_other_gpus(place):
    import tensorflow as tf

    if found := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices([found[index] for index in own_gpus(place)], "GPU")
    return bool(found)


def alone(place):
    return contextlib.nullcontext(place)


@contextlib.contextmanager
def mpi(place):
    from mpi4py import MPI

    yield MPI.COMM_WORLD


@contextlib.contextmanager
def torch_distributed(place):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = place.interface
    if torch.cuda.is_available():
        torch.cuda.set_device(*own_gpus(place))
    engines = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(engines, f"tcp://{place.addresses[0]}", rank=place.rank, world_size=place.size)
    yield place
    dist.destroy_process_group()


@contextlib.contextmanager
def jax_distributed(place):
    import jax
    from jax._src.lib import _jax

    _bypass_proxy(place)
    jax.distributed.initialize(
        place.addresses[0],
        place.size,
        place.rank,
        own_gpus(place) or None,
        cluster_detection_method="deactivate",
        coordinator_bind_address=place.addresses[0],
    )
    # JAX has no option for gloo's interface, and would take whatever the machine's name resolves to.
    make = _jax.make_gloo_tcp_collectives
    with mock.patch.object(
        _jax, "make_gloo_tcp_collectives", lambda **given: make(**given, interface=place.interface)
    ):
        jax.devices()
    yield place


@contextlib.contextmanager
def multi_worker(place):
    from distcore.cluster.binding import listening_only_at  # The release that release.py runs lacks it.

    _bypass_proxy(place)
    task = {"type": "worker", "index": place.rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": place.addresses}, "task": task})
    import tensorflow as tf

    hide_other_gpus(place)
    with listening_only_at(Address.parse(place.addresses[place.rank]), tf):
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    yield strategy


def _bypass_proxy(place):
    os.environ.update(no_grpc_proxy=",".join(address.partition(":")[0] for address in place.addresses))
