"""Gradient reducers, like DistributedDataParallel's: gradients are averaged when backward returns."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from distcore.allreduce import Peers, Reduction
from distcore.backend import Lane, Layout, Network, require_owner_thread
from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.devices import StreamWorker
from distcore_torch.models.hooks import follow_backward
from distcore_torch.models.replicas import COMPARED_EVERY
from distcore_torch.models.slots import SLOTS, Slot
from distcore_torch.parallel.data.buckets import Deferral
from distcore_torch.parallel.data.rounds import Context, Round
from distcore_torch.parallel.data.schedules import Schedules
from distcore_torch.rows.comparison import Comparison

_SUM = Reduction("sum")


class Reducer:
    """Averages the gradients of parameters over one group of ranks, whichever model they are in."""

    def __init__(self, peers: Callable[[Lane], Peers], shared: "Reducers") -> None:
        self.peers = peers(Lane.CALLER)
        self._background = functools.cache(lambda: peers(Lane.BACKGROUND))
        self._shared, self.last_steps = shared, shared.last_steps
        self._has_work = self.peers.size > 1
        """False for a single rank, unless gradients are deferred: it must delay them as several would."""
        self._slots: list[Slot] = []
        self._round: Round | None = None
        self._rounds = 0
        self._models = 0
        self._schedules = Schedules()
        ranks = self.peers.checker.ranks if self.peers.checker else ()
        self._is_within = functools.cache(frozenset(ranks).issubset)

    @property
    def communicates(self) -> bool:
        return bool(self._slots) and self.peers.size > 1

    def has(self, parameter: torch.Tensor) -> bool:
        """Whether the parameter is distributed."""
        return parameter in SLOTS and SLOTS[parameter].reducer is self

    def add(self, parameters: Sequence[torch.Tensor], reduction: Reduction) -> None:
        """Average these parameters' gradients from now on. Every rank calls this."""
        self._background()
        self._drop_collected()
        self._schedules = Schedules()
        self._models += 1
        if reduction.defer:
            self._shared.deferral.connect()
            self._has_work = True
        for index, parameter in enumerate(parameters):
            if not self.has(parameter):
                if parameter in SLOTS:
                    SLOTS[parameter].release()
                SLOTS[parameter] = Slot(self, parameter, reduction, self._models, index)
                self._slots.append(SLOTS[parameter])
            SLOTS[parameter].reduction = reduction
            if self._has_work:
                SLOTS[parameter].attach(parameter)
        for position, slot in enumerate(self._slots):
            slot.position = position

    def close(self) -> None:
        """Remove the hooks."""
        for slot in self._slots:
            slot.release()
        self._slots, self._round = [], None

    # Called from inside backward

    @untraced
    def join(self) -> Round | None:
        """Make the running backward take part in averaging, even if it reaches no parameter on this rank."""
        if self._round is not None and _private.backward_id() in self._round.passes:
            return self._round
        require_owner_thread("Training")  # A backward on another thread would share this round.
        if not (self._shared.is_syncing and self._slots and self._has_work):
            return None
        if self._round is None:
            self._rounds += 1
            shared = self._shared
            shared.world.catch_up()
            context = Context(
                self.peers,
                self._background(),
                shared.worker,
                shared.deferral,
                self._schedules,
                shared.take_comparison,
            )
            schedule = self._schedules.expected if shared.may_overlap else ()
            self._round = Round(context, self._slots, schedule, self._rounds % COMPARED_EVERY == 0)
        self._round.passes.add(_private.backward_id())
        follow_backward(functools.partial(self._fail, self._round), functools.partial(self._end, self._round))
        return self._round

    def before_call(self, ranks: tuple[int, ...]) -> None:
        """Launch the buckets that precede another collective. All ranks count those from the same start."""
        if (is_common := self._is_within(ranks)) and _private.running_node() is not None:
            self.join()
        if self._round is not None:
            self._round.advance(is_common)

    @untraced
    def before_gradient(self, slot: Slot) -> None:
        if self._round is None or _private.backward_id() not in self._round.passes:
            require_owner_thread("Training")
        if self._round is not None:
            self._round.protect(slot.position)

    @untraced
    def after_gradient(self, slot: Slot, parameter: torch.Tensor) -> None:
        slot.accumulate(gradient := _private.grad_of(parameter))
        if (current := self.join()) is not None and gradient is not None:
            current.add(slot.position, _private.shard_of(gradient))

    def _end(self, current: Round) -> None:
        if current is not self._round:
            return
        if (node := _private.running_node()) is None:
            self._round = None
            self._note_step(current.finish())
            return

        # A reentrant checkpoint's inner pass has ended. The round goes on to the end of the outer one.
        def rejoin(*gradients: Any) -> None:
            handle.remove()
            self.join()

        handle = node.register_hook(rejoin)

    def _note_step(self, trained: list[Slot]) -> None:
        if trained and self.peers.checker:
            step = f"{self.peers.checker.ranks[:2]} {self.peers.size} {self._rounds}"
            self.last_steps.note(trained[0], lambda: filter(None, (slot.replica(step) for slot in trained)))

    def _fail(self, current: Round) -> None:
        if current is self._round:
            self._round = None
            current.abandon()

    def _drop_collected(self) -> None:
        """Ranks collect garbage at different times, so they drop a slot only when all agree."""
        alive = torch.tensor([slot.parameter() is not None for slot in self._slots], dtype=bool, device="cpu")
        (anywhere,) = Reduction("max")(self.peers, [alive])
        self._slots = [slot for slot, kept in zip(self._slots, anywhere.tolist(), strict=True) if kept]


class Reducers:
    """A runtime's reducers: one for each way in which its plans have split the batch."""

    def __init__(self, network: Network, worker: StreamWorker, deferral: Deferral) -> None:
        self._network = network
        self.world, self.worker, self.deferral = network.world(), worker, deferral
        self.take_comparison: Callable[[Peers], Comparison] = lambda peers: Comparison()
        """See `Context`."""
        self.last_steps = network.last_steps
        self.is_syncing = True
        self._by_peers = {network.world(): Reducer(network.world, self)}
        if worker.has_streams and network.checks:
            network.checks.lanes.before_call = self._before_call

    def along(self, layout: Layout) -> Reducer:
        """Return the one for the ranks that have the other rows of a batch."""
        peers: Callable[[Lane], Peers] = self._network.world
        if not layout.is_data_parallel:
            peers = functools.partial(self._network.along, layout.mesh, layout.batch_axes)
        return self._by_peers.setdefault(peers(Lane.CALLER), Reducer(peers, self))

    @property
    def may_overlap(self) -> bool:
        """Whether buckets may leave during a pass. On GPUs, those of two reducers would have no one order."""
        return not self.worker.has_streams or sum(each.communicates for each in self._by_peers.values()) < 2

    @untraced
    def _before_call(self, lane: int, ranks: tuple[int, ...]) -> None:
        if lane != Lane.BACKGROUND and _private.backward_id() >= 0:
            for reducer in self._by_peers.values():
                if reducer.communicates:
                    reducer.before_call(ranks)

    def covers(self, parameter: torch.Tensor) -> bool:
        """Whether the parameter's gradient needs no further averaging."""
        is_global = self._network.ops.is_global(parameter)
        return is_global or any(reducer.has(parameter) for reducer in self._by_peers.values())

    def deferring(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return the parameters whose gradients are deferred."""
        return [p for p in parameters if p in SLOTS and SLOTS[p].reduction.defer]

    def flush(self, parameters: Sequence[torch.Tensor]) -> None:
        """Give the parameters the gradients that are deferred."""
        for parameter in self.deferring(parameters):
            parameter.grad = self.deferral.take(SLOTS[parameter].reduction, parameter)

    def total(self, peers: Peers, partial: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over the shards of a batch, differentiably."""
        add = functools.partial(self.add_up, peers)
        return self._network.ops.linear(add, functools.partial(add, backward=True), partial)

    @untraced
    def add_up(self, peers: Peers, tensor: torch.Tensor, backward: bool = False) -> torch.Tensor:
        """Do the same outside autograd, for either pass."""
        if backward:
            self.join()
        with peers.routine():
            return _SUM(peers, [peers.ops.operand(tensor)])[0]

    def join(self) -> None:
        """See `Reducer.join`."""
        for reducer in self._by_peers.values():
            reducer.join()

    @contextlib.contextmanager
    def syncing(self, enabled: bool) -> Iterator[None]:
        """Return a scope in which backward does, or does not, average."""
        before, self.is_syncing = self.is_syncing, enabled
        try:
            yield
        finally:
            self.is_syncing = before

    def close(self) -> None:
        """Remove all hooks."""
        for reducer in self._by_peers.values():
            reducer.close()
