"""distcore's reductions inside an existing DistributedDataParallel."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from distcore import ArgumentError, Runtime
from distcore.allreduce import AllReduceAlgorithm, Reduction
from distcore.backend import Lane
from distcore_torch.backend import TorchBackend
from distcore_torch.models.gradients import average_dense, average_sparse

__all__ = ["register_comm_hook"]


def register_comm_hook(
    rt: Runtime,
    ddp: DistributedDataParallel,
    *,
    algorithm: str | AllReduceAlgorithm = "auto",
    compression: str | None = None,
) -> None:
    """Have distcore average the model's gradient buckets. Every rank calls this before any backward."""
    backend = rt.backend
    if not isinstance(backend, TorchBackend):
        raise ArgumentError(f"register_comm_hook: the backend is {backend.name}. Use dc.init('torch').")
    if not isinstance(ddp, DistributedDataParallel):
        raise ArgumentError(
            f"register_comm_hook: the model is a {type(ddp).__name__}. Pass a DistributedDataParallel, "
            "or use rt.distribute."
        )
    if ddp.process_group.size() != rt.world_size:
        raise ArgumentError(
            f"register_comm_hook: the model's process group has {ddp.process_group.size()} ranks and the job "
            f"has {rt.world_size}. Build it on the default group."
        )
    reduction = Reduction("mean", algorithm, compression)
    peers, worker = backend.network.world(Lane.BACKGROUND), backend.worker
    errors: list[Exception] = []

    def average(buffer: torch.Tensor, future: torch.futures.Future) -> None:
        # After an error, each later bucket would only wait out the timeout again.
        try:
            if buffer.is_sparse and not errors:
                buffer = average_sparse(peers, reduction, buffer)
            elif not errors:
                average_dense(peers, reduction, [buffer], [buffer])
        except Exception as error:
            errors.append(error)
        future.set_result(buffer)

    def distcore_hook(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        buffer = bucket.buffer()
        future = torch.futures.Future(devices=[buffer.device] if buffer.is_cuda else None)
        worker.submit(lambda: average(buffer, future))
        if bucket.is_last():
            # Raised here, an error keeps its type. DistributedDataParallel would wait next anyway.
            worker.wait()
            if errors:
                raise errors.pop()
        return future

    ddp.register_comm_hook(None, distcore_hook)
