"""One backward pass: filling buckets for the background thread, and storing the averaged gradients."""

import functools
from typing import Any

import torch

from distcore.allreduce import Peers
from distcore.backend import Lane, Worker
from distcore_torch import _private
from distcore_torch.models.drift import DriftWatch
from distcore_torch.models.slots import Slot
from distcore_torch.parallel.data.buckets import Averaging
from distcore_torch.parallel.data.deferral import Deferral
from distcore_torch.rows.tensor import as_total

BUCKET_BYTES = 8 << 20
"""Gradients go to the worker once this many bytes of them are ready."""


class _Shard:
    """Stands for a DTensor parameter, with this rank's shard of the gradient as its `grad`."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter = parameter

    @property
    def grad(self) -> torch.Tensor | None:
        return _private.shard_of(self._parameter.grad)

    @grad.setter
    def grad(self, shard: torch.Tensor | None) -> None:
        from distcore_torch.sharded import dtensors

        self._parameter.grad = None if shard is None else dtensors.Layout.of(self._parameter).wrap(shard)


class Round:
    """The gradients of one call of backward."""

    def __init__(
        self, peers: Peers, worker: Worker, deferral: Deferral, slots: list[Slot], drift: DriftWatch
    ) -> None:
        self.passes: set[int] = set()
        self._peers = peers
        self._drift = drift
        self._worker = worker
        self._slots = slots
        parameters: list[Any] = [slot.parameter() for slot in slots]
        self._originals = parameters
        self._hooked = {i: slot.hooks for i, slot in enumerate(slots) if slot.hooks and slot.hooks.has_hooks}
        self._earlier = {
            i: gradient.detach().clone()
            for i, hooks in self._hooked.items()
            if hooks.edits and (gradient := getattr(parameters[i], "grad", None)) is not None
        }
        """What was in `grad` before, since hooks get only what this pass adds."""
        self._shards = list(map(_private.shard_of, parameters))
        self._parameters = [p if p is s else _Shard(p) for p, s in zip(parameters, self._shards, strict=True)]
        reductions = [slot.reduction for slot in slots]
        self._new_pass = functools.partial(Averaging, peers, self._shards, reductions, deferral)
        self._averaging = self._new_pass()
        self._ready: list[int] = []
        self._ready_bytes = 0
        self._submitted: dict[int, torch.Tensor] = {}

    def protect(self, position: int) -> None:
        """Keep autograd from adding to a gradient that the worker has; it then starts a new one.

        This happens when reentrant checkpoints share a parameter.
        """
        if position in self._submitted and self._parameters[position].grad is self._submitted[position]:
            self._parameters[position].grad = None

    def add(self, position: int, gradient: torch.Tensor) -> None:
        if position in self._submitted:
            return
        self._ready.append(position)
        self._ready_bytes += 0 if gradient.is_sparse else gradient.nbytes
        if self._ready_bytes >= BUCKET_BYTES:
            bucket = {i: g for i in self._ready if (g := self._parameters[i].grad) is not None}
            self._submitted.update(bucket)
            self._ready, self._ready_bytes = [], 0
            self._worker.submit(functools.partial(self._averaging.offer, bucket))

    def finish(self) -> None:
        makes_graph = torch.is_grad_enabled()
        rest, late = {}, {}
        for i, parameter in enumerate(self._parameters):
            if parameter is not None and (gradient := parameter.grad) is not None:
                if i not in self._submitted:
                    rest[i] = gradient
                elif gradient is not self._submitted[i]:
                    late[i] = gradient
        graphs: list[Any] = (
            [getattr(parameter, "grad", None) for parameter in self._originals] if makes_graph else []
        )
        again = self._drift.is_due(
            self._originals, [i for i, slot in enumerate(self._slots) if slot.changed]
        ) or bool(late)
        try:
            with Lane.BACKGROUND.awaited():
                self._worker.wait()
            more = self._averaging.finish(rest, [i for i in rest if self._slots[i].changed], again)
        except BaseException:
            self.abandon()
            raise
        results = self._averaging.results
        if more:
            second = self._new_pass()
            second.finish(late, late)
            for i, gradient in second.results.items():
                results[i] = gradient + results[i] if results[i].is_sparse else results[i] + gradient
        for i, gradient in results.items():
            if self._parameters[i].grad is not gradient:
                self._parameters[i].grad = gradient
            self._slots[i].deliver(gradient)
            if graphs and graphs[i] is not None and graphs[i].requires_grad:
                self._keep_graph(i, graphs[i])
        if more and (trained := sorted(results)):
            self._drift.check(self._peers, [(self._slots[i].name, self._shards[i]) for i in trained])
        if self._hooked:
            self._run_hooks([i for i in reversed(self._hooked) if i in results], makes_graph)

    def _keep_graph(self, position: int, own: torch.Tensor) -> None:
        """After ``create_graph=True``, make the mean a function of this rank's gradient.

        It becomes a `Total`, so that ``torch.autograd.grad`` averages the second derivatives too.
        """
        parameter = self._originals[position]
        mean, average = parameter.grad.detach(), getattr(parameter, "average", self._slots[position].average)
        with torch.enable_grad():
            parameter.grad = as_total(self._peers.ops.linear(lambda _: mean, average, own))

    def _run_hooks(self, positions: list[int], makes_graph: bool) -> None:
        with torch.set_grad_enabled(makes_graph):
            for i in positions:
                parameter, hooks, earlier = self._originals[i], self._hooked[i], self._earlier.get(i)
                if hooks.edits:
                    added = parameter.grad if earlier is None else parameter.grad - earlier
                    version = _private.version(added)
                    edited = hooks.edited(added)
                    if edited is not added or _private.version(added) != version:
                        parameter.grad = edited.clone() if earlier is None else earlier + edited
                hooks.run_post_accumulate()

    def abandon(self) -> None:
        self._averaging.abandon()
        self._worker.receive(())
        self._worker.submit(functools.partial(self._averaging.offer, {}))
