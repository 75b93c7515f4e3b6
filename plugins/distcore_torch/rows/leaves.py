"""Tensors that want a gradient and meet a batch, but belong to no distributed model.

Examples are a learned temperature, or a perturbation of the input. Each rank's backward pass gives such a
tensor only what its own rows contribute, so a hook averages that.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from distcore_torch import _private
from distcore_torch.models.retired import successor_of
from distcore_torch.models.slots import SLOTS
from distcore_torch.rows import operands
from distcore_torch.rows.group import EXCHANGE, RowGroup
from distcore_torch.rows.scope import now

REDUCED = WeakIdKeyDictionary()
"""The leaves that need nothing more. A hook makes their gradient the true one, or another library does."""

_SEEN = "distcore seen"
_NOT_DISTRIBUTED = (
    "A parameter of shape {shape} is used with a batch, but was not distributed and differs between the "
    "ranks. Pass its module to rt.distribute."
)


def adopt(whole: Tensor, group: RowGroup) -> None:
    """Have the gradients averaged of the leaves from which a tensor that every rank has was computed."""
    if not (whole.requires_grad and torch.is_grad_enabled()):
        return
    for leaf in _leaves(whole):
        is_parameter = isinstance(leaf, torch.nn.Parameter)
        if (is_parameter and now.in_model) or leaf in REDUCED or _is_managed(leaf):
            continue
        if is_parameter:
            operands.compare(group.peers, [operands.Operand.of(leaf)], _NOT_DISTRIBUTED)
        REDUCED[leaf] = True
        leaf.register_hook(unserializable_hook(functools.partial(_averaged, weakref.ref(leaf), group)))


def _is_managed(leaf: torch.Tensor) -> bool:
    """Whether `backward` already reduces the gradient of this leaf."""
    leaf = successor_of(leaf)
    return leaf in SLOTS or _private.shard_of(leaf) is not leaf


def _averaged(leaf: Callable[[], Any], group: RowGroup, gradient: Tensor) -> Tensor:
    """The leaf may have been distributed since, and the runtime closed."""
    return gradient if group.is_closed or _is_managed(leaf()) else group.mean(gradient)


def scale_gradient(part: Tensor, group: RowGroup) -> None:
    """Make the gradient of a batch that is itself a leaf the true one."""
    if part.requires_grad and part.is_leaf and part not in REDUCED:
        REDUCED[part] = True
        part.register_hook(unserializable_hook(lambda gradient: gradient / group.size))


def _leaves(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the leaves that no earlier search has reached. What lies beyond an exchange was settled there."""
    if tensor.grad_fn is None:
        yield tensor
    pending = [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if hasattr(node, "variable"):
            yield node.variable
        elif node is not None and _SEEN not in node.metadata and EXCHANGE not in node.metadata:
            node.metadata[_SEEN] = True
            pending += [following for following, _ in node.next_functions]
