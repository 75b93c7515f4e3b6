"""Averaging gradients on which the ranks have agreed: now, or one step late."""

from collections.abc import Mapping, Sequence

import torch

from distcore.allreduce import Peers, Reduction
from distcore.backend import Lane, Network, Worker, group_indices
from distcore_torch import _private
from distcore_torch.models.gradients import average, zeros
from distcore_torch.parallel.data.negotiation import DENSE, Table


class Deferral:
    """Averages during the next step. A reduction's `memory` says which job has each parameter's gradient."""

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

        def task() -> list[torch.Tensor]:
            self._worker.borrow(gradients)
            return average(peers, reduction, gradients, parameters)

        job = self._worker.start(task)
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


class Averaging:
    """Averages the gradients of some parameters in one pass. All ranks ask for the same ones, in one order.

    Attributes:
        results: The averaged gradients so far, by position. Most are the given tensors, changed in place.
    """

    def __init__(
        self,
        peers: Peers,
        parameters: Sequence[torch.Tensor],
        reductions: Sequence[Reduction],
        deferral: Deferral | None = None,
    ) -> None:
        self.results: dict[int, torch.Tensor] = {}
        self._peers = peers
        self._deferral = deferral
        self._parameters = parameters
        self._reductions = reductions

    @torch.no_grad()
    def run(self, layouts: Mapping[int, int], gradients: Mapping[int, torch.Tensor]) -> None:
        """Average the gradients at the positions of `layouts`. One that this rank lacks counts as zeros."""
        due = list(layouts)
        keys = ((id(self._reductions[i]), layouts[i] == DENSE, self._parameters[i].device) for i in due)
        for members in group_indices(keys).values():
            positions = [due[member] for member in members]
            reduction, parameters = self._reductions[positions[0]], [self._parameters[i] for i in positions]
            terms = [_contribution(self._parameters[i], gradients.get(i), layouts[i]) for i in positions]
            if self._deferral and reduction.defer:
                results = self._deferral.exchange(reduction, terms, parameters)
            else:
                with self._peers.agreed():
                    results = average(self._peers, reduction, terms, parameters)
            self.results.update(zip(positions, results, strict=True))


def average_now(peers: Peers, parameters: Sequence[torch.Tensor], reduction: Reduction) -> None:
    """Average the gradients of parameters that no reducer has."""
    gradients = {i: p.grad for i, p in enumerate(parameters) if p.grad is not None}
    table = Table(len(parameters))
    table.changed[list(gradients)] = 1
    table.note_layouts(gradients)
    table.combine(peers)
    kinds = ((str(i), (tuple(p.shape), peers.ops.dtype(p))) for i, p in enumerate(parameters))
    peers.compare("averaging gradients", kinds)
    averaging = Averaging(peers, parameters, [reduction] * len(parameters))
    averaging.run(table.due(), gradients)
    for i, gradient in averaging.results.items():
        parameters[i].grad = gradient


def _contribution(parameter: torch.Tensor, gradient: torch.Tensor | None, layout: int) -> torch.Tensor:
    """Return this rank's gradient in the agreed layout, as a tensor that may be overwritten."""
    if gradient is None:
        return zeros(parameter, None if layout == DENSE else layout)
    dense = gradient.layout is torch.strided
    if gradient.requires_grad or (dense and _private.borrows_memory(gradient)):
        gradient = gradient.clone()
    if layout == DENSE:
        return gradient if dense else gradient.to_dense()
    return gradient if gradient.sparse_dim() == layout else gradient.to_dense().to_sparse(layout)
