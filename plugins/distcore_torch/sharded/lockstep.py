"""Making sure that all ranks will run the same collectives in a manual function's backward pass.

Autograd skips whatever a result does not depend on. A function that branches on its place in the mesh would
leave some ranks waiting for the others, or pair up the wrong collectives.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from distcore import ShardingError
from distcore.allreduce import Peers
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

    def is_alike(self, peers: Peers, outputs: Sequence[Tensor]) -> bool:
        """Whether the outputs depend on the same inputs and collectives on all peers. This is collective."""
        reached = _nodes_between(self._inputs, outputs)
        flags = [node in reached for node in self._nodes] + [output.requires_grad for output in outputs]
        return not peers.poll("manual", flags)


def guard_captured(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Refuse the gradient of a tensor that the function closes over: it would be only this rank's part."""
    borders = {tensor.grad_fn for tensor in inputs}
    for node in _nodes_between(borders, outputs) - borders:
        # Only the node of a leaf tensor has a variable.
        if edges := [i for i, (parent, _) in enumerate(node.next_functions) if hasattr(parent, "variable")]:
            node.register_hook(functools.partial(_refuse_captured, edges))


def _refuse_captured(edges: Sequence[int], gradients: Sequence[Tensor], _: object) -> None:
    if any(gradients[edge] is not None for edge in edges):
        raise ShardingError(
            "manual: the function closes over a tensor that needs a gradient. Pass that as an argument, with "
            "a spec, or detach it."
        )


def _nodes_between(inputs: set[Any], outputs: Sequence[Tensor]) -> set[Any]:
    reached: set[Any] = set()
    pending = [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in reached:
            reached.add(node)
            pending += [] if node in inputs else [parent for parent, _ in node.next_functions]
    return reached


def refuse_gradient(gradient: Tensor) -> NoReturn:
    """Stand in for the backward pass of a function on whose graph the ranks disagree."""
    raise ShardingError(
        "manual: the results depend on different arguments or collectives on different devices, so their "
        "backward passes would not meet. Choose between values with torch.where, not with an if."
    )
