"""`Cluster` on JAX: starting `jax.distributed`, and leaving it without waiting for the other ranks."""

import atexit
import contextlib
import importlib.util
import math
import os
from collections.abc import Iterator

import jax
from jax.extend.backend import get_compile_options

from distcore import BackendError, CommunicationError
from distcore.backend import Job
from distcore.cluster import Address
from distcore_jax import _private
from distcore_jax.transport.relay import relay_to

TIMEOUT_OPTION = "xla_cpu_collective_timeout_seconds"

_INIT_FIRST = "Call dc.init before anything that makes a JAX array or asks JAX for its devices."
_ACCELERATOR_PACKAGES = ("jax_plugins", "libtpu")
_HEARTBEAT_SECONDS = 10**8
"""This turns JAX's failure detector off, since it aborts a rank that is only paused."""


def has_only_cpus() -> bool:
    """Whether JAX is certain to run on CPUs, without starting it."""
    return jax.config.jax_platforms == "cpu" or not any(map(importlib.util.find_spec, _ACCELERATOR_PACKAGES))


def start(job: Job) -> list[list[jax.Device]]:
    """Connect JAX to the other ranks, unless it is already, and return each rank's devices."""
    cluster, wanted = job.cluster, job.devices_per_process
    takes_all = all(job.exchange(job.may_take_all_devices and cluster.local_world_size == 1))
    started = _private.backends_started()
    if not started and wanted > max(jax.config.jax_num_cpu_devices, 1):
        jax.config.update("jax_num_cpu_devices", wanted)
    if cluster.world_size > 1 and not jax.distributed.is_initialized():
        if late := [rank for rank, flag in enumerate(job.exchange(started)) if flag]:
            raise BackendError(
                f"JAX has already started on rank {late[0]}, without the other ranks. {_INIT_FIRST}"
            )
        with _with_cpu_platform():
            _connect(job, takes_all)
    elif not started:
        with _with_cpu_platform():
            jax.devices()
    # A rank of a larger job may run alone for a while, but the hosts of a TPU slice cannot.
    if jax.process_count() != cluster.world_size and (
        cluster.world_size > 1 or jax.default_backend() == "tpu"
    ):
        raise BackendError(
            f"JAX runs as {jax.process_count()} processes, but the job has {cluster.world_size}. Leave "
            "jax.distributed.initialize to dc.init. On a TPU slice, run the program on every host, with "
            "DISTCORE_RANK, DISTCORE_WORLD_SIZE and DISTCORE_COORDINATOR set."
        )
    # A TPU slice numbers the processes by their places in it, whatever their ranks.
    devices = [jax.local_devices(index) for index in job.exchange(jax.process_index())]
    if cluster.world_size > 1 and jax.__version_info__ >= (0, 11) and jax.default_backend() == "cpu":
        # Gloo's messages are matched by a fingerprint of the program that covers its source lines.
        jax.config.update("jax_traceback_in_locations_limit", 0)
    if (found := min(map(len, devices))) < wanted:
        platform = jax.default_backend()
        remedy = _INIT_FIRST if platform == "cpu" else "Ask for fewer, or set JAX_PLATFORMS=cpu."
        raise BackendError(
            f"devices_per_process is {wanted}, but JAX has started with {found} ({platform}). {remedy}"
        )
    if takes_all and jax.default_backend() != "cpu":
        wanted = found
    return [own[:wanted] for own in devices]


@contextlib.contextmanager
def _with_cpu_platform() -> Iterator[None]:
    """While JAX starts, add the CPU to ``JAX_PLATFORMS``, since it is where distcore keeps host arrays."""
    chosen = jax.config.jax_platforms
    if not chosen or "cpu" in chosen.split(","):
        yield
        return
    jax.config.update("jax_platforms", f"{chosen},cpu")
    yield
    if jax.default_backend() == "cpu":  # JAX skips CUDA if it sees no GPU.
        raise BackendError(f"JAX_PLATFORMS is {chosen!r}, but JAX finds no such device. Set it to cpu.")


def _connect(job: Job, takes_all: bool) -> None:
    cluster, seconds = job.cluster, math.ceil(job.timeout)
    own_gpus = [] if jax.config.jax_platforms == "cpu" else list(job.own_gpus())
    if own_gpus:
        job.direct_nccl()
    if takes_all or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        own_gpus = []  # This leaves the choice to JAX.
    address = job.exchange(str(Address.free(job.host)) if cluster.rank == 0 else None)[0]
    # The preemption service swallows SIGTERM. Recoverable ranks disconnect without a barrier.
    jax.config.update("jax_enable_preemption_service", False)
    jax.config.update("jax_enable_recoverability", True)
    jax.config.update("jax_check_proxy_envs", False)
    try:
        service = relay_to(Address.parse(address)) if cluster.rank else Address.parse(address)
        with _prefixed("no_grpc_proxy", service.host, ","), _private.without_native_warnings():
            jax.distributed.initialize(
                coordinator_address=str(service),
                coordinator_bind_address=address,
                num_processes=cluster.world_size,
                process_id=cluster.rank,
                local_device_ids=own_gpus or None,
                cluster_detection_method="deactivate",
                initialization_timeout=seconds,
                heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            )
        atexit.register(_private.forget_coordination_client)
        if jax.config.jax_cpu_collectives_implementation == "gloo":
            _private.bind_gloo(job.host)
            _private.avoid_gloo_reduce_scatter()
        # XLA reads its flags once. They must not stay set: another build of XLA may not know this one.
        with _prefixed("XLA_FLAGS", f"--{TIMEOUT_OPTION}={seconds}", " "):
            jax.devices()
            get_compile_options(1, 1)
    except (RuntimeError, OSError) as error:
        raise CommunicationError(f"Rank {cluster.rank} could not start JAX at {address}: {error}") from error


@contextlib.contextmanager
def _prefixed(variable: str, item: str, separator: str) -> Iterator[None]:
    """Put an item at the front of an environment variable for a while."""
    before = os.environ.get(variable)
    os.environ[variable] = separator.join(filter(None, [item, before]))
    try:
        yield
    finally:
        if before is None:
            del os.environ[variable]
        else:
            os.environ[variable] = before
