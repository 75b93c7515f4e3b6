"""Starting `jax.distributed`, and leaving it without waiting for the other ranks."""

import atexit
import contextlib
import dis
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

import jax
from jax.extend.backend import get_compile_options

from distcore.backend import Job
from distcore.cluster import interfaces
from distcore.cluster.address import Address
from distcore.errors import BackendError, CommunicationError
from distcore.launch import gpus
from distcore_jax import _private

TIMEOUT_OPTION = "xla_cpu_collective_timeout_seconds"

_INIT_FIRST = "Call dc.init before anything that makes a JAX array or asks JAX for its devices."
_LINGER_SECONDS = 10.0
_DISMISS_SECONDS = 2.0
_FOREVER_MS = 10**12


def start(job: Job) -> list[list[jax.Device]]:
    """Connect JAX to the other ranks, unless it is already, and return each rank's devices."""
    cluster, wanted = job.cluster, job.devices_per_process
    started = _private.backends_started()
    if not started and wanted > max(jax.config.jax_num_cpu_devices, 1):
        jax.config.update("jax_num_cpu_devices", wanted)
    if cluster.world_size == 1:
        devices = [jax.local_devices()]
    else:
        if not jax.distributed.is_initialized():
            if late := [rank for rank, flag in enumerate(job.exchange(started)) if flag]:
                raise BackendError(
                    f"JAX has already started on rank {late[0]}, without the other ranks. {_INIT_FIRST}"
                )
            _connect(job)
        if (jax.process_index(), jax.process_count()) != (cluster.rank, cluster.world_size):
            raise BackendError(
                f"JAX runs as process {jax.process_index()} of {jax.process_count()}, but this is rank "
                f"{cluster.rank} of {cluster.world_size}. Leave jax.distributed.initialize to dc.init."
            )
        devices = [jax.local_devices(rank) for rank in range(cluster.world_size)]
    if (found := min(map(len, devices))) < wanted:
        platform = jax.default_backend()
        remedy = _INIT_FIRST if platform == "cpu" else "Ask for fewer, or set JAX_PLATFORMS=cpu."
        raise BackendError(
            f"devices_per_process is {wanted}, but JAX has started with {found} ({platform}). {remedy}"
        )
    return [own[:wanted] for own in devices]


def choose_gpus(visible: int, local_rank: int, wanted: int) -> list[int] | None:
    """Return the positions of this process's GPUs among those it sees, or None if it sees none."""
    if visible == 0:
        return None
    first = 0 if visible == wanted else local_rank * wanted
    if first + wanted > visible:
        raise BackendError(
            f"Local rank {local_rank} needs GPUs {first} to {first + wanted - 1}, but sees {visible}. "
            "Use fewer processes or devices per process, or set JAX_PLATFORMS=cpu."
        )
    return list(range(first, first + wanted))


def _connect(job: Job) -> None:
    cluster, seconds = job.cluster, math.ceil(job.timeout)
    visible = 0 if jax.config.jax_platforms == "cpu" else gpus.count(os.environ)
    own_gpus = choose_gpus(visible, cluster.local_rank, job.devices_per_process)
    if own_gpus:
        interfaces.direct_nccl(job.host)
    address = job.exchange(str(Address.free(job.host)) if cluster.rank == 0 else None)[0]
    # The preemption service swallows SIGTERM. Recoverable ranks disconnect without a barrier.
    jax.config.update("jax_enable_preemption_service", False)
    jax.config.update("jax_enable_recoverability", True)
    jax.config.update("jax_check_proxy_envs", False)
    try:
        with _prefixed("no_grpc_proxy", Address.parse(address).host, ","), _private.without_native_warnings():
            jax.distributed.initialize(
                coordinator_address=address,
                coordinator_bind_address=address,
                num_processes=cluster.world_size,
                process_id=cluster.rank,
                local_device_ids=own_gpus,
                cluster_detection_method="deactivate",
                initialization_timeout=seconds,
            )
        atexit.register(_Departure(cluster.rank, cluster.world_size).leave)
        if jax.config.jax_cpu_collectives_implementation == "gloo":
            _private.bind_gloo(job.host)
        # XLA reads its flags once. They must not stay set: another build of XLA may not know this one.
        with _prefixed("XLA_FLAGS", f"--{TIMEOUT_OPTION}={seconds}", " "):
            jax.devices()
            get_compile_options(1, 1)
    except RuntimeError as error:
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


class _Departure:
    """Lets any rank exit first.

    Rank 0 hosts JAX's coordination service, and JAX aborts a process that loses it. So each rank has a
    thread that disconnects when it is dismissed: by its own exit, or by rank 0's.
    """

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank = rank
        self._others = range(1, world_size)
        self._client = _private.coordination_client()
        self._process = os.getpid()
        self._program: FrameType = [frame for frame, _ in traceback.walk_stack(sys._getframe())][-1]
        self._thread = threading.Thread(target=self._disconnect, name="distcore-jax-departure", daemon=True)
        self._thread.start()

    def leave(self) -> None:
        """Disconnect, as the interpreter exits."""
        if os.getpid() != self._process or _private.coordination_client() is None:
            return
        if self._rank == 0:
            # Ranks that still work need the service to connect new groups. A failure does not wait for them.
            if dis.opname[self._program.f_code.co_code[self._program.f_lasti]].startswith("RETURN"):
                self._await_others(_LINGER_SECONDS)
            for rank in self._others:
                self._post("dismissed", rank)
            self._await_others(_DISMISS_SECONDS)
        self._post("dismissed", self._rank)
        self._thread.join(_DISMISS_SECONDS)
        _private.forget_coordination_client()

    def _disconnect(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._client.blocking_key_value_get(f"distcore/dismissed/{self._rank}", _FOREVER_MS)
            self._client.shutdown()
            self._post("gone", self._rank)

    def _post(self, news: str, rank: int) -> None:
        with contextlib.suppress(RuntimeError):
            self._client.key_value_set(f"distcore/{news}/{rank}", "", allow_overwrite=True)

    def _await_others(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while len(self._client.key_value_dir_get("distcore/gone")) < len(self._others):
            if time.monotonic() > deadline:
                return
            time.sleep(0.01)
