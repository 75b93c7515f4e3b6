"""Making sure that all ranks will run the same collectives in a manual function's backward pass.

Autograd skips whatever a result does not depend on. A function that branches on its place in the mesh would
leave some ranks waiting for the others, or pair up the wrong collectives.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from distcore.allreduce import Peers, Reduction
from distcore.errors import ShardingError
from distcore.tensors import Tensor
from distcore_torch.tensors import TorchOps


class WatchingOps(TorchOps):
    """Notes the autograd node of each input of a manual function, and of each collective in it."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__(inputs[0].device)
        self._inputs = {tensor.grad_fn for tensor in inputs}
        self._nodes = [tensor.grad_fn for tensor in inputs]

    def linear(
        self, forward: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor], tensor: Tensor
    ) -> Tensor:
        result = super().linear(forward, adjoint, tensor)
        self._nodes.append(result.grad_fn)
        return result

    def agree(self, peers: Peers, outputs: Sequence[Tensor]) -> bool:
        """Whether the outputs depend on the same inputs and collectives on all peers. This is collective."""
        reached: set[Any] = set()
        pending = [output.grad_fn for output in outputs]
        while pending:
            if (node := pending.pop()) is not None and node not in reached:
                reached.add(node)
                pending += [] if node in self._inputs else [parent for parent, _ in node.next_functions]
        flags = [node in reached for node in self._nodes] + [output.requires_grad for output in outputs]
        digest = zlib.crc32(bytes(flags))
        (bounds,) = Reduction("max")(peers, [torch.tensor([digest, -digest], device="cpu")])
        return bool(bounds.sum() == 0)


def refuse_gradient(gradient: Tensor) -> NoReturn:
    """Stand in for the backward pass of a function on whose graph the ranks disagree."""
    raise ShardingError(
        "manual: the results depend on different arguments or collectives on different devices, so their "
        "backward passes would not meet. Choose between values with torch.where, not with an if."
    )
