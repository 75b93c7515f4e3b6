"""Sharded initialisation: building a model of which no rank holds more than its shards and one layer.

The factory runs unchanged on every rank, so it draws the weights that one device would. Once it has moved on
from a parameter, the ranks shard rank 0's bytes and free the memory. If it uses the parameter again, as
initialisers that walk the finished model do, they gather the bytes back.
"""

import threading
from collections.abc import Callable, Collection
from typing import Any

import attrs
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from distcore.allreduce import Peers
from distcore.backend import Heap
from distcore_torch import _private
from distcore_torch.memory import storage_id
from distcore_torch.models.sharded_dim import ShardedDim
from distcore_torch.transport.checks import on_any, require_all

_SMALLEST_BYTES = 4096
_RESIDENT = 2
"""How many parameters stay whole: a layer makes its weight and bias before it initialises them."""
_COPIES = (torch.ops.aten.clone.default, _private.CONVERT)
_SAME_FACTORY = "The factory given to create must build the same model in the same way on every rank."


@attrs.define(eq=False)
class _Entry:
    number: int
    storage: torch.UntypedStorage
    cut: ShardedDim
    share: torch.Tensor | None = None
    """This rank's bytes, while the storage is empty."""

    def whole(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self.storage.device).set_(self.storage)


class ShardedInit(_private.DispatchMode):
    """Shards parameters while a factory runs. Only its calls decide when, so the ranks stay in step."""

    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self._peers = peers
        self._entries: dict[int, _Entry] = {}
        self._resident: dict[_Entry, None] = {}
        """The parameters that are whole, least recently used first."""
        self._busy = False
        self._thread = threading.current_thread()

    def build(self, factory: Callable[[], Any]) -> Any:
        """Return the factory's model. Use `fetch` before reading a parameter, and `finish` at the end."""
        with register_module_parameter_registration_hook(self._registered), self:
            model = factory()
        require_all(self._peers, "finish building the model", _SAME_FACTORY)
        return model

    def fetch(self, tensor: torch.Tensor) -> None:
        """Give a tensor its memory back for good."""
        if entry := self._entries.pop(storage_id(tensor), None):
            self._restore(entry)

    def finish(self) -> None:
        """Give memory back to all other tensors that still exist."""
        entries, self._entries, self._resident = list(self._entries.values()), {}, {}
        used = [_private.is_in_use(entry.storage) for entry in entries]
        for entry, anywhere in zip(entries, on_any(self._peers, used), strict=True):
            if anywhere:
                self._restore(entry)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._busy:
            return func(*args, **kwargs or {})
        keys = map(storage_id, _private.flatten((args, kwargs))[0])
        if needed := [self._entries[key] for key in keys if key in self._entries]:
            self._make_room_for(needed)
        result = func(*args, **kwargs or {})
        if needed and func in _COPIES:  # As deepcopy and Module.to make.
            self._track(result)
        return result

    def _registered(self, module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        if threading.current_thread() is self._thread and (entry := self._track(parameter)):
            self._make_room_for([entry])

    def _track(self, tensor: torch.Tensor) -> _Entry | None:
        if not (key := storage_id(tensor)) or key in self._entries:
            return None
        storage = tensor.untyped_storage()
        if (size := storage.nbytes()) < _SMALLEST_BYTES:
            return None
        cut = ShardedDim(self._peers, size, -(-size // self._peers.size))
        entry = self._entries[key] = _Entry(len(self._entries), storage, cut)
        self._resident[entry] = None
        return entry

    def _make_room_for(self, needed: Collection[_Entry]) -> None:
        self._busy = True
        try:
            for entry in needed:
                self._resident.pop(entry, None)
                self._resident[entry] = None
            for entry in list(self._resident)[: -max(_RESIDENT, len(needed))]:
                del self._resident[entry]
                self._shard(entry)
            for entry in needed:
                self._restore(entry)
        finally:
            self._busy = False

    def _shard(self, entry: _Entry) -> None:
        # Memory that belongs to NumPy or to a mapped file cannot be freed.
        action = f"shard parameter {entry.number}, of {entry.cut.size} bytes"
        require_all(self._peers, action, _SAME_FACTORY)
        if not on_any(self._peers, [not entry.storage.resizable()])[0]:
            whole = entry.whole()
            entry.share = entry.cut.own(
                self._peers.fastest([whole]).broadcast([whole], 0, overwrite=True)[0], 0
            )
            Heap.trim_after(whole.nbytes)
            entry.storage.resize_(0)

    def _restore(self, entry: _Entry) -> None:
        if entry.share is not None:
            require_all(self._peers, f"fetch parameter {entry.number}", _SAME_FACTORY)
            values, entry.share = entry.cut.joined(entry.share, 0), None
            entry.storage.resize_(entry.cut.size)
            entry.whole().copy_(values)
