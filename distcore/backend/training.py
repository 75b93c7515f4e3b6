"""A framework's side of data-parallel training."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from distcore.allreduce import Reduction
from distcore.backend.network import Network
from distcore.tensors import Tensor


class Training(ABC):
    """Keeps the replicas of a model equal. The defaults give each process its own rows of a batch.

    A gradient is the *mean* of the replicas' gradients. A loss from `Runtime.mean` and a plain mean over
    equal shares of the batch then both give the gradient of one device.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self.ops = network.ops

    @abstractmethod
    def distribute(self, model: Any, optimizer: Any, reduction: Reduction) -> tuple[Any, Any]:
        """Give every replica rank 0's state, and have gradients averaged by `reduction` from now on.

        The optimizer may be None. Besides the framework's own kinds, a nest of tensors is a model.
        """

    @abstractmethod
    def value_and_grad(self, loss_fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
        """Return a function of (model, *args) that gives the loss and its gradients, both averaged."""

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Return a scope in which gradients that the framework accumulates are not yet reduced."""
        return contextlib.nullcontext()

    @property
    def batch_shards(self) -> int:
        """The number of equal parts into which a batch is cut."""
        return self.network.world_size

    def shard_rows(self, rows: Tensor | np.ndarray) -> Tensor:
        """Place one tensor of a global batch. Its rows divide by `batch_shards`, or it is a scalar."""
        if len(rows.shape):
            share = (self.ops.shape(rows) if self.ops.is_tensor(rows) else rows.shape)[0] // self.batch_shards
            rows = rows[self.network.rank * share : (self.network.rank + 1) * share]
        return rows if self.ops.is_tensor(rows) else self.ops.from_numpy(rows)

    def sum_over_batch(self, partial: Tensor) -> Tensor:
        """Add up, differentiably, what each shard of the batch computed."""
        peers = self.network.world()

        def total(tensor: Tensor) -> Tensor:
            return Reduction("sum")(peers, [self.ops.operand(tensor)])[0]

        return partial if peers.size == 1 else self.ops.linear(total, total, partial)
