"""One backward pass: launching buckets as they fill, agreeing on the rest, and storing the averages."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from distcore import CommunicationError, DriftError, MismatchError
from distcore.allreduce import Peers
from distcore.backend import Lane
from distcore_torch import _private
from distcore_torch.devices import StreamWorker
from distcore_torch.models.replicas import drifted
from distcore_torch.models.slots import Slot
from distcore_torch.parallel.data.buckets import Averaging, Deferral
from distcore_torch.parallel.data.negotiation import DENSE, Table
from distcore_torch.parallel.data.schedules import Bucket, Schedule, Schedules, buckets_of
from distcore_torch.rows.comparison import Comparison
from distcore_torch.rows.total import as_total

_PRIVATE_PLACES = 1 << 12
"""How many collectives among fewer ranks are counted between two that all of a reducer's ranks make."""


class Context(NamedTuple):
    """What the rounds of one reducer work with."""

    peers: Peers
    background: Peers
    """The same ranks, on the lane of the buckets."""
    worker: StreamWorker
    deferral: Deferral
    schedules: Schedules
    take_comparison: Callable[[Peers], Comparison]
    """Returns what else the ranks have to compare, which travels with the round's exchange."""


def _gradient(parameter: torch.Tensor | None) -> torch.Tensor | None:
    """Return this rank's shard of a parameter's gradient."""
    return None if parameter is None else _private.shard_of(_private.grad_of(parameter))


class Round:
    """The gradients of one call of backward. With `compares`, it checks the replicas in any case."""

    def __init__(self, context: Context, slots: list[Slot], schedule: Schedule, compares: bool) -> None:
        self.passes: set[int] = set()
        self._context, self._peers, self._slots = context, context.peers, slots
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
        self._new_pass = functools.partial(
            Averaging, context.background, self._shards, reductions, context.deferral
        )
        self._averaging = self._new_pass()
        self._table = Table(len(slots))
        self._table.compares[:] = compares
        self._schedule = schedule
        self._early = len(schedule) - context.worker.has_streams
        """How many buckets may leave once they are complete. See `_launch_early_buckets`."""
        self._launched = self._place = 0
        self._turns: dict[int, int] = {}
        """The order in which the dense gradients have come."""
        self._submitted: dict[int, torch.Tensor] = {}
        self._error: Exception | None = None

    def protect(self, position: int) -> None:
        """Keep autograd from adding to a gradient that the worker has; it then starts a new one.

        This happens when reentrant checkpoints share a parameter.
        """
        if position in self._submitted and _gradient(self._parameters[position]) is self._submitted[position]:
            _private.set_grad(self._parameters[position], None)

    def add(self, position: int, gradient: torch.Tensor) -> None:
        """Note a new gradient. Autograd still holds that one, so its bucket leaves with the next."""
        self._launch_complete_buckets()
        if gradient.is_sparse:
            return
        self._turns.setdefault(position, len(self._turns))
        if self._context.worker.has_streams:
            self._table.place[position] = self._place
            self._slots[position].like_gradient = functools.partial(
                torch.empty, gradient.shape, dtype=gradient.dtype, device=gradient.device
            )

    def advance(self, is_common: bool) -> None:
        """Count another collective, and launch the buckets whose place is before it, complete or not.

        One that not all of the reducer's ranks make, such as a split layer's, does not shift the common ones.
        """
        if is_common:
            self._place += _PRIVATE_PLACES - self._place % _PRIVATE_PLACES
        elif (self._place + 1) % _PRIVATE_PLACES:
            self._place += 1
        while self._launched < len(self._schedule) and self._schedule[self._launched][0] < self._place:
            self._launch_next()

    def finish(self) -> list[Slot]:
        """Average what is left, store the gradients, and return the slots that have got one."""
        self._launch_early_buckets()
        makes_graph, table = torch.is_grad_enabled(), self._table
        rest, late, graphs = {}, {}, {}
        for i, parameter in enumerate(self._parameters):
            if (gradient := _gradient(parameter)) is not None:
                if i not in self._submitted:
                    rest[i] = gradient
                if table.missed[i] or gradient is not self._submitted.get(i, gradient):
                    late[i] = gradient
                if makes_graph and (own := _private.grad_of(parameter)).requires_grad:
                    graphs[i] = own
        self._fill_table(rest, late)
        comparison = self._agree(rest)
        if table.failed:
            raise CommunicationError(
                f"backward() failed on rank {table.failed[0] - 1}, so the gradients are not averaged. "
                "See that rank's error; to go on, clear the gradients on every rank."
            )
        results = self._average_rest(rest, late)
        for i, gradient in results.items():
            if _gradient(parameter := self._parameters[i]) is not gradient:
                is_sharded = parameter is not self._shards[i]
                parameter.grad = parameter.holding(gradient.detach().contiguous()) if is_sharded else gradient
            self._slots[i].deliver(gradient)
            if i in graphs:
                self._keep_graph(i, graphs[i])
        if comparison is not None:
            comparison.run(self._peers)
        if table.compares and self._peers.size > 1:
            self._compare_replicas(sorted(results))
        if self._hooked:
            self._run_hooks([i for i in reversed(self._hooked) if i in results], makes_graph)
        return [self._slots[i] for i in sorted(results)]

    def abandon(self) -> None:
        """End a pass that has failed.

        The others learn of it before this rank's next call. If it makes none, they get its own error.
        """
        self._table.failed[:] = self._peers.index + 1
        if any(map(_private.is_view, self._submitted.values())):  # The program's own buffer is still in use.
            self._report_failure()
            return
        for position in self._submitted:
            self.protect(position)
        self._peers.before_next_call(self._report_failure)

    def _report_failure(self) -> None:
        self._turns.clear()  # The gradients are the program's again.
        self._launch_early_buckets()
        self._table.launched[:] = self._launched
        with contextlib.suppress(MismatchError):  # This rank's next call raises, if the job cannot go on.
            self._agree({})

    def _launch_complete_buckets(self) -> None:
        while self._launched < self._early:
            place, bucket = self._schedule[self._launched]
            # A bucket's last member is usually the last to come.
            if place > self._place or not all(map(self._turns.__contains__, reversed(bucket))):
                return
            self._launch_next()

    def _launch_early_buckets(self) -> None:
        """On GPUs, launch all that another rank may have, since that one may be waiting for its GPU."""
        while self._context.worker.has_streams and self._launched < self._early:
            self._launch_next()

    def _launch_next(self) -> None:
        _, bucket = self._schedule[self._launched]
        gradients = {}
        for i in bucket:
            if i not in self._turns:
                self._table.missed[i] = 1
                if self._shards[i] is None:
                    self._shards[i] = self._slots[i].like_gradient()
            elif (gradient := _gradient(self._parameters[i])) is not None:
                gradients[i] = gradient
        self._submitted.update(gradients)
        self._launched += 1
        self._context.worker.submit(functools.partial(self._average_early, bucket, gradients))

    def _average_early(self, bucket: Bucket, gradients: Mapping[int, torch.Tensor]) -> None:
        try:
            if self._error is None:
                self._averaging.run(dict.fromkeys(bucket, DENSE), gradients)
        except Exception as error:
            self._error = error

    def _fill_table(self, rest: Mapping[int, torch.Tensor], late: Mapping[int, torch.Tensor]) -> None:
        table, slots = self._table, self._slots
        table.changed[:] = [slot.changed for slot in slots]
        table.lost[:] = [parameter is None for parameter in self._parameters]
        table.trainable[:] = [p is not None and p.requires_grad for p in self._parameters]
        table.turn[list(self._turns)] = list(self._turns.values())
        table.sent[list(self._submitted)] = 1
        table.late[list(late)] = 1
        table.note_layouts({**rest, **self._submitted})
        table.launched[:] = self._launched
        for slot in slots:
            if slot.changed and slot.has_unusual_change():
                table.compares[:] = 1
            slot.changed = False

    def _agree(self, gradients: Mapping[int, torch.Tensor]) -> Comparison | None:
        """Combine the tables, and finish every bucket that any rank has launched.

        Return what else is to be compared, unless the exchange has shown that it is the same on all ranks.
        """
        context, table = self._context, self._table
        comparison = context.take_comparison(self._peers)
        if self._error is not None:
            raise self._error
        try:
            are_alike = comparison.agrees(self._peers, "backward", table.checksum())
            if not are_alike:
                table.combine(self._peers)
        except MismatchError as error:
            raise self._peers.end_job(error) if self._launched else error from None
        with Lane.BACKGROUND.awaited():
            context.worker.wait()
        if self._error is not None:
            raise self._error
        for _, bucket in self._schedule[self._launched : table.launched[0]]:
            sent = {i: gradients[i] for i in gradients.keys() - table.left_out()}
            self._averaging.run(dict.fromkeys(bucket, DENSE), sent)
        return None if are_alike else comparison

    def _average_rest(
        self, rest: Mapping[int, torch.Tensor], late: Mapping[int, torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        table, results = self._table, self._averaging.results
        for i in table.left_out():
            del results[i]
            table.late[i] = 0
        due = {i: layout for i, layout in table.due().items() if i not in results}
        buckets = buckets_of(table, self._slots, self._shards)
        for bucket in buckets:
            self._averaging.run({i: due.pop(i) for i in bucket if i in due}, rest)
        self._averaging.run(due, rest)
        second = self._new_pass()
        second.run(dict.fromkeys(table.late.nonzero()[0].tolist(), DENSE), late)
        self._context.schedules.record(table, buckets)
        return results | {i: results[i] + gradient for i, gradient in second.results.items()}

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
