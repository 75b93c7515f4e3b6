"""One dimension of a tensor that is sharded over some ranks, and the differentiable collectives on it."""

import functools

import attrs
import torch

from distcore.allreduce import Peers, Reduction
from distcore_torch.memory import sendable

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
        joined, own = functools.partial(self.joined, dim=dim), functools.partial(self.own, dim=dim)
        return self.peers.ops.linear(own, joined, whole)

    def share(self, whole: torch.Tensor) -> torch.Tensor:
        """Return a whole tensor for use on this peer's part, which gives only a term of its gradient."""
        return self.peers.ops.linear(_same, self._added, whole) if whole.requires_grad else whole

    def total(self, term: torch.Tensor) -> torch.Tensor:
        """Add up the peers' terms."""
        return self.peers.ops.linear(self._added, _same, term)

    def own(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """Do `take` outside autograd."""
        dense = whole.to_dense() if whole.is_sparse else whole
        return dense.narrow(dim, self.start, self.length).clone(memory_format=torch.contiguous_format)

    def joined(self, part: torch.Tensor, dim: int) -> torch.Tensor:
        """Do `gather` outside autograd. The result is contiguous, and no view."""
        ops = self.peers.ops
        sent = ops.operand(part)
        if (plain := sendable(sent)) is not sent:
            whole = self.joined(plain, dim)
            return (torch.view_as_complex(whole) if sent.is_complex() else whole.view(sent.dtype)).clone()
        shape = (*sent.shape[:dim], self.size, *sent.shape[dim + 1 :])
        if self.length < self.step:
            sent = ops.pad(sent, dim, self.step - self.length)
        if not sent.numel():
            return sent.new_empty(shape)
        stacked = self.peers.fastest([sent]).all_gather(sent)
        lengths = [max(0, min(self.step, self.size - i * self.step)) for i in range(self.peers.size)]
        return torch.cat(
            [p.narrow(dim, 0, n) for p, n in zip(stacked, lengths, strict=True)], dim
        ).contiguous()

    def _added(self, term: torch.Tensor) -> torch.Tensor:
        if term.is_complex():
            return torch.view_as_complex(self._added(sendable(term))).clone()
        return _SUM(self.peers, [self.peers.ops.operand(term)])[0].detach()


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view_as(tensor)
