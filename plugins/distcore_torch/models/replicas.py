"""Giving every rank the model and the optimizer state of rank 0."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from distcore.allreduce import Peers
from distcore.backend import broadcast_in_place
from distcore.tensors import ITEM_SIZES
from distcore_torch.memory import memory_order


def check_same(peers: Peers, tensors: Mapping[str, torch.Tensor]) -> None:
    """Raise on every rank unless all have tensors of the same names, shapes, types and memory orders."""
    kinds = ((path, (tuple(tensor.shape), _kind(peers, tensor))) for path, tensor in tensors.items())
    peers.compare("distribute", kinds, always=True)


def broadcast_tensors(peers: Peers, tensors: list[torch.Tensor]) -> None:
    """Overwrite dense tensors with rank 0's."""
    views = [_sendable(peers, tensor) for tensor in tensors if tensor.layout is torch.strided]
    broadcast_in_place(peers, views, "distribute")


def broadcast_optimizer(peers: Peers, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    """Give the optimizer rank 0's state and settings, even if only rank 0 has loaded a checkpoint."""
    saved = optimizer.state_dict()
    tensors: list[torch.Tensor] = []
    description = from_rank(peers, 0, _describe(saved, tensors))
    if peers.index != 0:
        tensors = []
        saved = _build(description, saved, tensors, device)
    broadcast_tensors(peers, tensors)
    # Loading also moves the state to the device of its parameters.
    if peers.index != 0 or device.type != "cpu":
        optimizer.load_state_dict(saved)


def _kind(peers: Peers, tensor: torch.Tensor) -> str:
    dtype = peers.ops.dtype(tensor)
    if tensor.layout is not torch.strided:
        return f"{dtype} sparse"
    return dtype if tensor.is_contiguous() else f"{dtype} in memory order {memory_order(tensor)}"


def _sendable(peers: Peers, tensor: torch.Tensor) -> torch.Tensor:
    view = tensor.detach()
    if not view.is_contiguous():  # An expanded buffer stores its repeated elements once.
        view = view[tuple(slice(None if stride else 1) for stride in view.stride())]
    if view.is_complex():
        view = torch.view_as_real(view)
    return view if peers.ops.dtype(view) in ITEM_SIZES else view.view(torch.uint8)


def from_rank(peers: Peers, root: int, value: Any) -> Any:
    """Return one rank's JSON value."""

    def send(tensor: torch.Tensor) -> torch.Tensor:
        return peers.fastest([tensor]).broadcast([tensor], root)[0]

    text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    length = int(send(torch.tensor(len(text), device="cpu")))
    return json.loads(send(text if peers.index == root else text.new_empty(length)).numpy().tobytes())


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
