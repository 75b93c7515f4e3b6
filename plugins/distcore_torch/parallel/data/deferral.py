"""Averaging gradients during the next step, and handing them out one step late."""

import functools
from collections.abc import Sequence

import torch

from distcore.allreduce import Reduction
from distcore.backend import Lane, Network, Worker
from distcore_torch.models.gradients import average, zeros


class Deferral:
    """Runs the background jobs. A reduction's `memory` records which job has each parameter's gradient."""

    def __init__(self, network: Network, worker: Worker) -> None:
        self._network = network
        self._worker = worker

    def connect(self) -> None:
        """Make the group on which the jobs run. Every rank calls this."""
        self._network.world(Lane.ASYNC)

    def exchange(
        self, reduction: Reduction, gradients: Sequence[torch.Tensor], parameters: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Start doing what `average` does, and return the parameters' gradients before these, or zeros."""
        before = [self.take(reduction, parameter) for parameter in parameters]
        peers = self._network.world(Lane.ASYNC)
        job = self._worker.start(functools.partial(average, peers, reduction, gradients, parameters))
        for place, parameter in enumerate(parameters):
            reduction.memory[Reduction.STORED, id(parameter)] = job, place
        return [
            zeros(parameter, new.sparse_dim() if new.is_sparse else None) if old is None else old
            for parameter, old, new in zip(parameters, before, gradients, strict=True)
        ]

    def take(self, reduction: Reduction, parameter: torch.Tensor) -> torch.Tensor | None:
        """Wait for a parameter's deferred gradient, if it has one."""
        job, place = reduction.memory.pop((Reduction.STORED, id(parameter)), (None, 0))
        if job is None:
            return None
        gradient = job.result()[place]
        self._worker.receive([gradient])
        return gradient
