"""One dimension of a tensor that is sharded over some ranks, and the differentiable collectives on it."""

import functools
from collections.abc import Sequence

import attrs
import torch

from distcore.allreduce import Peers, Reduction
from distcore_torch.memory import sendable
from distcore_torch.rows.scope import now

_SUM = Reduction("sum")


@attrs.frozen
class ShardedDim:
    """Peer i holds the elements of a dimension from ``i * step`` on. The last peers may have fewer.

    All peers have the same copy of a whole tensor, and so of its gradient.
    """

    peers: Peers
    size: int
    step: int

    @property
    def start(self) -> int:
        return min(self.peers.index * self.step, self.size)

    @property
    def length(self) -> int:
        return min(self.step, self.size - self.start)

    @property
    def leaves_out_a_peer(self) -> bool:
        return (self.peers.size - 1) * self.step >= self.size

    def gather(self, part: torch.Tensor, dim: int) -> torch.Tensor:
        """Return the whole of which each peer has its part."""
        joined, own = functools.partial(self.joined, dim=dim), functools.partial(self.own, dim=dim)
        return self.peers.ops.linear(joined, own, part)

    def take(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """Return this peer's part."""
        if now.on_split:
            now.on_split(whole)
        joined, own = functools.partial(self.joined, dim=dim), functools.partial(self.own, dim=dim)
        return self.peers.ops.linear(own, joined, whole)

    def share(self, whole: torch.Tensor) -> torch.Tensor:
        """Return a whole tensor for use on this peer's part, which gives only a term of its gradient."""
        if now.on_split:
            now.on_split(whole)
        return self.peers.ops.linear(_same, self._added, whole) if whole.requires_grad else whole

    def total(self, term: torch.Tensor) -> torch.Tensor:
        """Add up the peers' terms."""
        return self.peers.ops.linear(self._added, _same, term)

    def own(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """Do `take` outside autograd."""
        dense = whole.to_dense() if whole.is_sparse else whole
        return dense.narrow(dim, self.start, self.length).clone(memory_format=torch.contiguous_format)

    def joined(self, part: torch.Tensor, dim: int) -> torch.Tensor:
        """Do `gather` outside autograd."""
        lengths = [max(0, min(self.step, self.size - i * self.step)) for i in range(self.peers.size)]
        return concatenated(self.peers, part, dim, lengths)

    def _added(self, term: torch.Tensor) -> torch.Tensor:
        if term.is_complex():
            return torch.view_as_complex(self._added(sendable(term))).clone()
        with self.peers.routine():
            return _SUM(self.peers, [self.peers.ops.operand(term)])[0].detach()


def concatenated(peers: Peers, part: torch.Tensor, dim: int, lengths: Sequence[int]) -> torch.Tensor:
    """Join the peers' parts, given their lengths in a dimension. The result is contiguous, and no view."""
    sent = peers.ops.operand(part)
    if (plain := sendable(sent)) is not sent:
        whole = concatenated(peers, plain, dim, lengths)
        return (torch.view_as_complex(whole) if sent.is_complex() else whole.view(sent.dtype)).clone()
    sent = peers.ops.pad_to(sent, dim, max(lengths))
    if not sent.numel():
        return sent.new_empty((*sent.shape[:dim], sum(lengths), *sent.shape[dim + 1 :]))
    with peers.routine():
        stacked = peers.fastest([sent]).all_gather(sent)
    return torch.cat(
        [each.narrow(dim, 0, n) for each, n in zip(stacked, lengths, strict=True)], dim
    ).contiguous()


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view_as(tensor)
