"""`Cluster`: choosing this process's devices, and starting PyTorch's process groups."""

import contextlib
import datetime
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distcore import ClusterError, CommunicationError, CommunicationTimeoutError
from distcore.backend import Job
from distcore_torch import _private

_ABORT_SECONDS = 2.0
_MOST_FULLY_CONNECTED = 32
"""In a larger job, gloo connects two ranks only when they first exchange data."""


def choose_devices(job: Job, visible: int) -> list[torch.device]:
    """Return this process's devices, given the number of GPUs that it sees."""
    own = job.own_gpus(visible)
    return [torch.device("cuda", index) for index in own] or [torch.device("cpu")] * job.devices_per_process


def failure(action: str, error: BaseException, timeout: float) -> CommunicationError:
    """Return distcore's error for one that gloo, NCCL or a store raised."""
    cause = str(error).partition("\n")[0]
    if "timed out" in cause.lower() or "timeout" in cause.lower():
        return CommunicationTimeoutError(
            f"{action} timed out after {timeout:g} s. Make sure that every rank gets there, or pass a longer "
            f"timeout to dc.init. PyTorch says: {cause}"
        )
    return CommunicationError(f"{action} failed; another rank has probably ended. PyTorch says: {cause}")


def is_engine_error(error: BaseException) -> bool:
    """Whether gloo, NCCL or a store raised this for want of a peer. Gloo's errors have no own type."""
    if isinstance(error, dist.DistError):
        return True
    return isinstance(error, RuntimeError) and "gloo/transport/" in str(error)


def serve_store(job: Any) -> tuple[dist.Store, int]:
    """Start a store on the address of a `Job` or `Team`. Left to itself, it would listen on every address."""
    listener, timeout = job.listen(), datetime.timedelta(seconds=job.timeout)
    port = listener.getsockname()[1]
    store = dist.TCPStore(job.host, port, is_master=True, timeout=timeout, master_listen_fd=listener.detach())
    return store, port


@contextlib.contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Return a scope whose new threads take no core from another thread when they wake.

    Gloo's reading thread spins while its sending thread holds a lock. If it has displaced that thread, it
    does so for a whole time slice, which makes a collective a millisecond longer.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError, AttributeError):  # Only Linux has this policy.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class ProcessGroups:
    """Makes the groups of one runtime, and keeps PyTorch's default group alive for DeviceMesh and DDP.

    The runtime's own groups are not registered with PyTorch, so only their members need to make them, and
    they never interleave with the program's own calls to `torch.distributed`.
    """

    _default_users: ClassVar[int] = 0
    """How many open runtimes share a default group that distcore made."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self._job = job
        self._nccl_groups: list[Any] = []
        self._device = device
        self._cuda = device.type == "cuda"
        self._is_aborted = False
        self._timeout = datetime.timedelta(seconds=job.timeout)
        with contextlib.ExitStack() as resources, self._connecting(range(job.cluster.world_size)):
            self._resources = resources
            self._choose_interface()
            if job.cluster.world_size > _MOST_FULLY_CONNECTED:
                os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
            # Every rank serves a store, so that no group depends on the life of a rank outside it.
            store, port = serve_store(job) if job.cluster.world_size > 1 else (dist.HashStore(), 0)
            self._stores = {job.cluster.rank: store}
            resources.callback(self._stores.clear)
            self._addresses = job.exchange([job.host, port])
            self._share_default_group()
            if self._cuda:
                resources.callback(register_optimizer_step_pre_hook(self._require_whole_gradients).remove)
            self._resources = resources.pop_all()

    def connect(self, ranks: Sequence[int], name: str) -> dict[str, Any]:
        """Return a new group of these ranks for each type of device. Its members all call this."""
        groups = self._backends(ranks, name)[1]
        if self._cuda:
            self._resources.callback(self._shut_down, groups["cuda"])
        # Dropping a gloo group closes its sockets, which tells waiting ranks that this one has left.
        self._resources.callback(groups.clear)
        return groups

    def register(self, ranks: Sequence[int], name: str) -> dist.ProcessGroup:
        """Return a new group of ranks in any order, which PyTorch owns. Only its members call this."""
        store, backends = self._backends(ranks, name)
        return _private.register_group(name, store, ranks, backends)

    def abort(self) -> list[threading.Thread]:
        """End the collectives on NCCL, on the threads returned. Those on gloo cannot be interrupted."""
        if not self._cuda or self._is_aborted:
            return []
        self._is_aborted = True
        groups = [*self._nccl_groups, *([dist.group.WORLD] if ProcessGroups._default_users else [])]
        # Each abort may wait for kernels that only another can end.
        threads = [threading.Thread(target=each.abort, name="distcore-abort", daemon=True) for each in groups]
        for thread in threads:
            thread.start()
        return threads

    def close(self, has_failed: bool) -> None:
        """Close the groups and the stores. NCCL's shutdown would wait for kernels that need a failed rank."""
        if has_failed and ProcessGroups._default_users <= 1:
            for thread in self.abort():
                thread.join(_ABORT_SECONDS)
        self._nccl_groups.clear()
        self._resources.close()

    @_private.untraced
    def _require_whole_gradients(self, *_: Any) -> None:
        """Hold an optimizer back until NCCL has finished. An aborted kernel just returns, half done."""
        if self._job.cluster.world_size > 1 and not self._is_aborted:
            torch.cuda.current_stream().synchronize()
        if self._is_aborted:
            raise Job.explain(
                CommunicationError(
                    "The optimizer cannot step: NCCL was aborted, so gradients may be incomplete."
                )
            )

    def _shut_down(self, group: Any) -> None:
        if not self._is_aborted:
            group.shutdown()

    def _backends(self, ranks: Sequence[int], name: str) -> tuple[dist.Store, dict[str, Any]]:
        index, size = ranks.index(self._job.cluster.rank), len(ranks)
        with self._connecting(ranks):
            # A connection of its own, since waiting on one would hold up another thread's use of it.
            store = dist.PrefixStore(name, self._store(ranks[0]).clone())
            with _starting_batch_threads():
                groups = {"cpu": dist.ProcessGroupGloo(store, index, size, self._timeout)}
            # The first rank must not leave while the others still read its store.
            groups["cpu"].barrier(dist.BarrierOptions()).wait()
            if self._cuda:
                groups["cuda"] = _private.nccl_group(
                    dist.PrefixStore("nccl", store), index, size, self._timeout
                )
                self._nccl_groups.append(groups["cuda"])
                # Connecting waits for the GPU, which in the middle of a step could deadlock.
                groups["cuda"].eager_connect_single_device(self._device)
        return store, groups

    @contextlib.contextmanager
    def _connecting(self, ranks: Sequence[int]) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            action = f"Connecting rank {self._job.cluster.rank} to a group of {len(ranks)}"
            raise Job.explain(failure(action, error, self._job.timeout)) from error

    def _choose_interface(self) -> None:
        """Without these variables, gloo looks up the host's name and listens wherever that leads."""
        if interface := self._job.interface:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if self._cuda:
            self._job.direct_nccl()

    def _store(self, rank: int) -> dist.Store:
        if rank not in self._stores:
            self._stores[rank] = dist.TCPStore(*self._addresses[rank], timeout=self._timeout)
        return self._stores[rank]

    def _share_default_group(self) -> None:
        cluster = self._job.cluster
        if not any(self._job.exchange(dist.is_initialized())):
            excepthook = sys.excepthook
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if self._cuda else "gloo",
                store=dist.PrefixStore("default", self._store(0)),
                rank=cluster.rank,
                world_size=cluster.world_size,
                timeout=self._timeout,
            )
            sys.excepthook = excepthook  # PyTorch's would repeat the launcher's rank prefix.
        elif not ProcessGroups._default_users:
            theirs = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None
            if theirs not in (None, (cluster.rank, cluster.world_size)):
                raise ClusterError(
                    f"This is rank {dist.get_rank()} of {dist.get_world_size()} in torch.distributed, "
                    f"but rank {cluster.rank} of {cluster.world_size} in distcore. Start the job with "
                    "`distcore run`, or pass dc.init a cluster that matches."
                )
            return
        ProcessGroups._default_users += 1
        self._resources.callback(self._leave_default_group)

    @staticmethod
    def _leave_default_group() -> None:
        ProcessGroups._default_users -= 1
        if not ProcessGroups._default_users and dist.is_initialized():
            dist.destroy_process_group()
