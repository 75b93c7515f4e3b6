"""Averaging gradients bucket by bucket, in the order that the ranks negotiate: now, or one step late."""

import functools
import threading
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch

from distcore.allreduce import Peers, Reduction
from distcore.backend import Lane, Network, Worker, group_indices
from distcore_torch import _private
from distcore_torch.models.gradients import average, zeros
from distcore_torch.parallel.data.negotiation import DENSE, Negotiation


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


class Averaging:
    """One pass over the gradients of some parameters, which are the same on all ranks.

    Attributes:
        results: The averaged gradients so far, by position. Most are the offered tensors, changed in place.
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
        self._now = functools.partial(average, peers)
        self._deferral = deferral
        self._parameters = parameters
        self._reductions = reductions
        self._offered: dict[int, torch.Tensor] = {}
        self._negotiation = Negotiation(len(parameters), functools.partial(_maximum, peers))
        self._over = False
        self._abandoned = False
        self._error: Exception | None = None
        self._writing = threading.Lock()

    def offer(self, bucket: Mapping[int, torch.Tensor]) -> None:
        """Offer new gradients, and average those that all ranks now have. `finish` raises any error."""
        try:
            self._note(bucket, bucket)
            self._step()
        except Exception as error:
            self._error = error

    def finish(self, rest: Mapping[int, torch.Tensor], changed: Collection[int], more: bool = False) -> bool:
        """Offer all other gradients and complete the pass. Return whether any rank asks for one `more`.

        A gradient that has changed on no rank is left alone.
        """
        if self._error is not None:
            raise self._error
        self._note(rest, changed)
        # A discarded model is collected at another time on each rank.
        self._negotiation.end([parameter is None for parameter in self._parameters], more)
        while not self._over:
            more = self._step()
        return more

    def abandon(self) -> None:
        """Stop writing to gradients. The next offer then tells the other ranks of the failure."""
        with self._writing:
            self._abandoned = True

    def _note(self, gradients: Mapping[int, torch.Tensor], changed: Collection[int]) -> None:
        self._offered.update(gradients)
        self._negotiation.add(
            {i: g.sparse_dim() if g.is_sparse else DENSE for i, g in gradients.items()}, changed
        )

    def _step(self) -> bool:
        if self._over:
            return False
        self._over = True  # Stays so if anything below raises.
        if self._abandoned:
            self._negotiation.fail(self._peers.index)
        agreed = self._negotiation.combine()
        with self._writing, torch.no_grad():
            self._average(agreed.due)
        self._over = agreed.over
        return agreed.more

    def _average(self, layouts: Mapping[int, int]) -> None:
        due = list(layouts)
        keys = ((id(self._reductions[i]), layouts[i] == DENSE, self._parameters[i].device) for i in due)
        for members in group_indices(keys).values():
            positions = [due[member] for member in members]
            reduction = self._reductions[positions[0]]
            gradients = [self._contribution(i, layouts[i]) for i in positions]
            run = self._deferral.exchange if self._deferral and reduction.defer else self._now
            results = run(reduction, gradients, [self._parameters[i] for i in positions])
            self.results.update(zip(positions, results, strict=True))

    def _contribution(self, position: int, layout: int) -> torch.Tensor:
        """Return this rank's gradient in the agreed layout, as a tensor that may be overwritten."""
        gradient = self._offered.get(position)
        if gradient is None or self._abandoned:
            return zeros(self._parameters[position], None if layout == DENSE else layout)
        dense = gradient.layout is torch.strided
        if gradient.requires_grad or (dense and _private.borrows_memory(gradient)):
            gradient = gradient.clone()
        if layout == DENSE:
            return gradient if dense else gradient.to_dense()
        return gradient if gradient.sparse_dim() == layout else gradient.to_dense().to_sparse(layout)


def _maximum(peers: Peers, table: np.ndarray) -> np.ndarray:
    """On the CPU even for a model on a GPU, so that reading the answer does not wait for the device."""
    mine = torch.from_numpy(table)
    return peers.fastest([mine]).all_reduce([mine], "max")[0].numpy()
