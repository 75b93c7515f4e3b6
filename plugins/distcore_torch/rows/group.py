"""The ranks that hold the rows of one batch, and the differentiable exchanges between them.

Gradients follow one rule. The true gradient of a tensor that every rank has is the *mean* of what the ranks'
backward passes give it, and that of a rank's rows is what its pass gives, divided by the number of ranks. So
the backward of a sum over ranks is a sum over ranks, and that of a gather is a reduce-scatter.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distcore.allreduce import Peers, Reduction
from distcore.backend import calling_line
from distcore.tensors import ITEM_SIZES
from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.models.hooks import follow_backward
from distcore_torch.models.sharded_dim import concatenated
from distcore_torch.rows.comparison import Comparison
from distcore_torch.rows.operands import Operands
from distcore_torch.rows.ownership import Ownership

EXCHANGE = "distcore exchange"
"""The key that marks the autograd nodes of exchanges."""

_LOGGED_BYTES = 4 << 20
_CALL = "an operation across the rows of a batch"
_STEP = "comparing what met the batches of a step"
_MIXES = (
    "mixes rows or that distcore does not know. The result is right. If the module treats each row alone, "
    "distcore_torch.rows.row_wise(module) saves the time and the memory."
)
_logged: set[str] = set()
_reduction = functools.cache(Reduction)


class RowGroup:
    """`peers` have the other rows, and `copies` the same rows as this rank.

    Attributes:
        has_other_layouts: Whether the runtime also splits batches in another way. A gradient may then come
            from rows that lie differently, and differ between copies, which must average it.
        boundaries: The `Boundary` of each split model whose copies have something to compare.
    """

    latest: "RowGroup | None" = None
    """The one that split a batch last."""

    def __init__(self, peers: Peers, copies: Peers, world: Peers, on_backward: Callable[[], None]) -> None:
        self.peers, self.copies = peers, copies
        self.size: int = peers.size
        self.index: int = peers.index
        self.operands = Operands(peers, copies)
        self.has_other_layouts = False
        self._world = world if min(peers.size, copies.size) > 1 and world.predicts else None
        """All ranks, if they end a step in one exchange, which saves the copies one of their own."""
        self.boundaries: dict[Any, None] = {}
        self.batches_split = 0
        self.is_closed = False
        self._on_backward = on_backward
        self._has_trained = self._is_in_step = False
        self._is_behind = False
        """Whether an exchange has left the comparison of operands for later."""

    def begin_step(self) -> None:
        """Note a call that a backward pass should follow. Until that ends, exchanges are routine calls."""
        self.peers.catch_up()
        self._is_in_step |= (
            self._has_trained and (self._world or self.peers).predicts and self.peers.can_compare
        )

    @property
    def compares_copies_later(self) -> bool:
        """Whether the exchange that ends this step will carry what the copies have to compare."""
        return self._is_in_step and self._world is not None

    def take_comparison(self) -> Comparison:
        """End a backward pass. Return what the ranks have yet to compare, and leave that to the caller."""
        self._is_in_step = self._is_behind = False
        comparison = self._take(self.peers)
        if self._world is not None:
            comparison.wider = functools.partial(self._agrees_with_copies, self._world)
        return comparison

    @untraced
    def end_step(self, ends_backward: bool = False) -> None:
        """End a step, with an exchange if it has left anything to compare."""
        if self.peers.can_compare:
            self._is_in_step = False
            if self._is_behind:
                left = self.take_comparison()
                if not ends_backward:  # The copies may not be here.
                    left.wider = None
                if not left.agrees(self.peers, _STEP):
                    left.run(self.peers)

    def _agrees_with_copies(self, world: Peers, name: str, checksum: int) -> bool:
        """If anything differs, it stays for the exchanges that the copies would have made anyway."""
        own = hash((self.operands.checksum(self.copies), *(each.checksum() for each in self.boundaries)))
        if agrees := world.agrees_in_groups(name, {self.peers: checksum, self.copies: own}):
            self.operands.take_scalars(self.copies)
            self.operands.take(self.copies)
            for boundary in list(self.boundaries):
                boundary.take()
        return agrees

    def _compare_copies(self) -> None:
        if not self.compares_copies_later:
            self.operands.compare(self.copies)

    def reduce(self, tensor: Tensor, op: str = "sum") -> Tensor:
        """Combine the ranks' tensors outside autograd."""
        self._compare_copies()
        return self._reduce(self.peers, tensor, op)

    def total(self, partial: Tensor) -> Tensor:
        """Add up the ranks' terms."""
        return self._linear(self.reduce, lambda gradient: self._settle(self.reduce(gradient)), partial)

    def mean(self, tensor: Tensor) -> Tensor:
        """Average over all ranks, which makes a gradient of a whole tensor the true one."""

        def average(value: Tensor) -> Tensor:
            mean = self.reduce(value, "mean")
            return self._reduce(self.copies, mean, "mean") if self.has_other_layouts else mean

        return self._linear(average, average, tensor)

    def share(self, whole: Tensor) -> Tensor:
        """Return a tensor whose gradient will be the same on all copies, whichever rows it meets."""
        return self._linear(torch.clone, self._settle, whole) if self.has_other_layouts else whole

    def gather(self, part: Tensor, dim: int, owners: Ownership, asked: bool = False) -> Tensor:
        """Return the whole tensor, contiguous and in memory of its own."""
        self._compare_copies()
        if not asked and self.size > 1 and self.index == self.copies.index == 0:
            shape = torch.Size((*part.shape[:dim], owners.size, *part.shape[dim + 1 :]))
            log_gather(f"all rows of a tensor of shape {tuple(shape)}", shape.numel() * part.itemsize, _MIXES)
        join, scatter = (
            functools.partial(move, dim=dim, owners=owners) for move in (self._join, self._scatter)
        )
        return self._linear(join, scatter, part)

    def _linear(
        self, forward: Callable[..., Tensor], adjoint: Callable[..., Tensor], tensor: Tensor
    ) -> Tensor:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return forward(tensor)
        result = self.peers.ops.linear(forward, adjoint, tensor)
        result.grad_fn.metadata[EXCHANGE] = True
        return result

    def _settle(self, gradient: Tensor) -> Tensor:
        self._on_backward()
        self._has_trained = True
        if self._is_in_step and _private.backward_id() >= 0:  # This comes after the reducer's exchange.
            follow_backward(lambda: None, functools.partial(self.end_step, ends_backward=True))
        return self._reduce(self.copies, gradient, "mean") if self.has_other_layouts else gradient

    def _join(self, part: Tensor, dim: int, owners: Ownership) -> Tensor:
        sent = self.peers.ops.pad_to(_ordinary(part), dim, max(owners.counts))
        with self._calling(self.peers, "gather", sent):
            whole = concatenated(self.peers, sent, dim, owners.counts)
        if (order := owners.order()) is not None:
            whole = whole.index_select(dim, torch.from_numpy(np.argsort(order)).to(whole.device))
        return whole.contiguous()

    def _scatter(self, gradient: Tensor, dim: int, owners: Ownership) -> Tensor:
        gradient = _ordinary(gradient)
        if not gradient.numel():
            return owners.take(gradient, dim).clone()
        if (order := owners.order()) is not None:
            gradient = gradient.index_select(dim, torch.from_numpy(order).to(gradient.device))
        pieces = gradient.split(owners.counts, dim)
        stacked = gradient.new_zeros(self.size, *max(piece.shape for piece in pieces))
        for place, piece in zip(stacked, pieces, strict=True):
            place.narrow(dim, 0, piece.shape[dim]).copy_(piece)
        sent = torch.view_as_real(stacked) if stacked.is_complex() else stacked
        with self._calling(self.peers, "scatter", sent):
            own = self.peers.fastest([sent]).reduce_scatter(sent, "sum")
        own = torch.view_as_complex(own) if stacked.is_complex() else own
        return self._settle(own.narrow(dim, 0, owners.count).clone())

    def _reduce(self, peers: Peers, tensor: Tensor, op: str) -> Tensor:
        if tensor.is_sparse:
            return self._reduce(peers, tensor.to_dense(), op).to_sparse(tensor.sparse_dim())
        sent = _ordinary(tensor)
        if sent.is_complex():
            return torch.view_as_complex(self._reduce(peers, torch.view_as_real(sent), op)).clone()
        if peers.size == 1 or not sent.numel():
            return sent.clone()
        if peers.ops.dtype(sent) not in ITEM_SIZES:
            return self._reduce(peers, sent.float(), op).to(sent.dtype)
        with self._calling(peers, op, sent):
            return _reduction(op)(peers, [sent])[0].detach()

    @contextlib.contextmanager
    def _calling(self, peers: Peers, kind: str, tensor: Tensor) -> Iterator[None]:
        """Name an exchange, so that a rank that makes it alone learns why it waited, and compare operands."""
        peers.catch_up()
        is_routine = self._is_in_step and peers is self.peers and peers.can_compare
        if is_routine:
            self._is_behind = True
            self.operands.note_current_history(peers)
        comparison = None if is_routine or not peers.can_compare else self._take(peers)
        with peers.routine() if is_routine else contextlib.nullcontext(), peers.call(_CALL) as call:
            call.describe((("exchange", kind),), [tensor])
            are_same = comparison is None or call.agrees_on(comparison.checksum)
            yield
        if comparison is not None and not are_same:
            comparison.run(peers)

    def _take(self, peers: Peers) -> Comparison:
        return Comparison(self.operands.take_scalars(peers), self.operands.take(peers))


def _ordinary(tensor: Tensor) -> Tensor:
    """Return dense values in memory, also those of a tensor whose features are split."""
    dense = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()
    return (dense if type(dense) is Tensor else dense.clone()).resolve_conj().resolve_neg()


def log_gather(what: str, size: int, reason: str) -> None:
    """Log a gather of many bytes that the program did not ask for, once for each of its lines."""
    if size > _LOGGED_BYTES and (line := calling_line()) not in _logged:
        _logged.add(line)
        message = "%s: every rank gathers %s (%.1f MiB), for an operation that %s"
        logging.getLogger("distcore").warning(message, line, what, size / 2**20, reason)
