"""One backward pass: filling buckets for the background thread, and storing the averaged gradients."""

import functools
from typing import Any

import torch

from distcore import DriftError
from distcore.allreduce import Peers
from distcore.backend import Lane, Worker
from distcore_torch import _private
from distcore_torch.models.replicas import drifted
from distcore_torch.models.slots import Slot
from distcore_torch.parallel.data.buckets import Averaging, Deferral
from distcore_torch.rows.total import as_total

BUCKET_BYTES = 8 << 20
"""Gradients go to the worker once this many bytes of them are ready."""


def _gradient(parameter: torch.Tensor | None) -> torch.Tensor | None:
    """Return this rank's shard of a parameter's gradient."""
    return None if parameter is None else _private.shard_of(_private.grad_of(parameter))


class Round:
    """The gradients of one call of backward. With `compares`, it checks the replicas in any case."""

    def __init__(
        self, peers: Peers, worker: Worker, deferral: Deferral, slots: list[Slot], compares: bool
    ) -> None:
        self.passes: set[int] = set()
        self._peers, self._worker, self._slots, self._compares = peers, worker, slots, compares
        self._parameters: list[Any] = [slot.parameter() for slot in slots]
        self._hooked = {i: slot.hooks for i, slot in enumerate(slots) if slot.hooks and slot.hooks.has_hooks}
        self._earlier = {
            i: _private.grad_of(self._parameters[i]).detach().clone()
            for i, hooks in self._hooked.items()
            if hooks.edits and _gradient(self._parameters[i]) is not None
        }
        """What was in `grad` before, since hooks get only what this pass adds."""
        self._shards = list(map(_private.shard_of, self._parameters))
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
        if position in self._submitted and _gradient(self._parameters[position]) is self._submitted[position]:
            _private.set_grad(self._parameters[position], None)

    def add(self, position: int, gradient: torch.Tensor) -> None:
        if position in self._submitted:
            return
        self._ready.append(position)
        self._ready_bytes += 0 if gradient.is_sparse else gradient.nbytes
        if self._ready_bytes >= BUCKET_BYTES:
            bucket = {i: g for i in self._ready if (g := _gradient(self._parameters[i])) is not None}
            self._submitted.update(bucket)
            self._ready, self._ready_bytes = [], 0
            self._worker.submit(functools.partial(self._averaging.offer, bucket))

    def finish(self) -> list[Slot]:
        """Store the averaged gradients, and return the slots that have got one."""
        makes_graph = torch.is_grad_enabled()
        changed = {i for i, slot in enumerate(self._slots) if slot.changed}
        rest, late, graphs = {}, {}, {}
        for i, parameter in enumerate(self._parameters):
            self._slots[i].changed = False
            if (gradient := _gradient(parameter)) is not None:
                if i not in self._submitted:
                    rest[i] = gradient
                elif gradient is not self._submitted[i]:
                    late[i] = gradient
                if makes_graph and parameter.grad.requires_grad:
                    graphs[i] = parameter.grad
        unusual = [i for i in changed if self._slots[i].has_unusual_change()]
        try:
            with Lane.BACKGROUND.awaited():
                self._worker.wait()
            more = self._averaging.finish(rest, changed, bool(late or unusual or self._compares))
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
            if _gradient(parameter := self._parameters[i]) is not gradient:
                is_sharded = parameter is not self._shards[i]
                parameter.grad = parameter.holding(gradient.detach().contiguous()) if is_sharded else gradient
            self._slots[i].deliver(gradient)
            if i in graphs:
                self._keep_graph(i, graphs[i])
        if more and self._peers.size > 1:
            self._compare_replicas(sorted(results))
        if self._hooked:
            self._run_hooks([i for i in reversed(self._hooked) if i in results], makes_graph)
        return [self._slots[i] for i in sorted(results)]

    def _compare_replicas(self, positions: list[int]) -> None:
        if places := drifted(self._peers, [self._shards[i] for i in positions]):
            raise DriftError(
                f"The ranks have different values for {len(places)} of the parameters, such as "
                f"{self._slots[positions[places[0]]].name}, so they are training different models. After "
                "initialising or loading parameters differently on each rank, call rt.distribute on the "
                "model again, which copies rank 0's."
            )

    def _keep_graph(self, position: int, own: torch.Tensor) -> None:
        """After ``create_graph=True``, make the mean a function of this rank's gradient.

        It becomes a `Total`, so that ``torch.autograd.grad`` averages the second derivatives too.
        """
        parameter = self._parameters[position]
        mean, average = parameter.grad.detach(), getattr(parameter, "average", self._slots[position].average)
        with torch.enable_grad():
            parameter.grad = as_total(self._peers.ops.linear(lambda _: mean, average, own))

    def _run_hooks(self, positions: list[int], makes_graph: bool) -> None:
        with torch.set_grad_enabled(makes_graph):
            for i in positions:
                parameter, hooks, earlier = self._parameters[i], self._hooked[i], self._earlier.get(i)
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
