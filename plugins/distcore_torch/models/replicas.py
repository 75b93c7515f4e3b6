"""Giving every rank the model and the optimizer state of rank 0, and noticing when they differ again."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from distcore.allreduce import Peers
from distcore.backend import broadcast_in_place
from distcore.tensors import ITEM_SIZES
from distcore_torch.memory import dtype_name, memory_order
from distcore_torch.transport.checks import differing, fingerprint

COMPARED_EVERY = 31
"""Steps between routine comparisons. It is a prime, so that models that are trained in turns get theirs."""
_TOLERANCE = 1e-4


def drifted(peers: Peers, tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return the positions of the dense tensors whose values are not the same on all peers."""
    dense = [each if each.layout is torch.strided else torch.zeros(()) for each in tensors]
    return differing(peers, [fingerprint(each, _TOLERANCE) for each in dense]) if dense else []


def check_same(peers: Peers, tensors: Mapping[str, torch.Tensor]) -> None:
    """Raise on every rank unless all have tensors of the same names, shapes, types and memory orders."""
    kinds = ((path, (tuple(tensor.shape), _kind(tensor))) for path, tensor in tensors.items())
    peers.compare("distribute", kinds, always=True)


def broadcast_tensors(peers: Peers, tensors: list[torch.Tensor], name: str = "distribute") -> None:
    """Overwrite dense tensors with rank 0's."""
    views = [_sendable(tensor) for tensor in tensors if tensor.layout is torch.strided]
    broadcast_in_place(peers, views, name)


def broadcast_optimizer(peers: Peers, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    """Give the optimizer rank 0's state and settings, even if only rank 0 has loaded a checkpoint."""
    saved = optimizer.state_dict()
    tensors: list[torch.Tensor] = []
    own = _describe(saved, tensors)
    description = (peers.poll("distribute", own) or [own])[0]
    if peers.index != 0:
        tensors = []
        saved = _build(description, saved, tensors, device)
    broadcast_tensors(peers, tensors)
    # Loading also moves the state to the device of its parameters.
    if peers.index != 0 or device.type != "cpu":
        optimizer.load_state_dict(saved)


def _kind(tensor: torch.Tensor) -> str:
    dtype = dtype_name(tensor)
    if tensor.layout is not torch.strided:
        return f"{dtype} sparse"
    return dtype if tensor.is_contiguous() else f"{dtype} in memory order {memory_order(tensor)}"


def _sendable(tensor: torch.Tensor) -> torch.Tensor:
    view = tensor.detach()
    if not view.is_contiguous():  # An expanded buffer stores its repeated elements once.
        view = view[tuple(slice(None if stride else 1) for stride in view.stride())]
    view = torch.view_as_real(view) if view.is_complex() else view
    return view if dtype_name(view) in ITEM_SIZES else view.view(torch.uint8)


def _describe(node: Any, tensors: list[torch.Tensor]) -> list[Any]:
    """Return a nest as JSON, and collect its tensors. What JSON cannot hold stays each rank's own."""
    if isinstance(node, torch.Tensor) and node.layout is torch.strided:
        tensors.append(node)
        return ["tensor", [list(node.shape), str(node.dtype).removeprefix("torch."), node.is_cpu]]
    if isinstance(node, dict) and all(isinstance(key, str | int) for key in node):
        return ["dict", [[key, _describe(value, tensors)] for key, value in node.items()]]
    if type(node) in (list, tuple):
        return [type(node).__name__, [_describe(value, tensors) for value in node]]
    return ["value", node] if isinstance(node, bool | int | float | str | None) else ["own", None]


def _build(description: list[Any], own: Any, tensors: list[torch.Tensor], device: torch.device) -> Any:
    """Undo `_describe`, with empty tensors that it collects in the same order."""
    kind, content = description
    if kind == "tensor":
        shape, dtype, on_cpu = content
        tensors.append(torch.empty(shape, dtype=getattr(torch, dtype), device="cpu" if on_cpu else device))
        return tensors[-1]
    if kind == "dict":
        known = own if isinstance(own, dict) else {}
        return {key: _build(value, known.get(key), tensors, device) for key, value in content}
    if kind in ("list", "tuple"):
        known = dict(enumerate(own)) if isinstance(own, list | tuple) else {}
        values = [_build(value, known.get(i), tensors, device) for i, value in enumerate(content)]
        return values if kind == "list" else tuple(values)
    return content if kind == "value" else own


def move_state(optimizer: torch.optim.Optimizer) -> None:
    """Put what an optimizer keeps for a parameter on its device. Counters stay where they are."""
    for parameter, values in optimizer.state.items():
        for name, value in values.items():
            if isinstance(value, torch.Tensor) and value.ndim and value.device != parameter.device:
                values[name] = value.to(parameter.device)
