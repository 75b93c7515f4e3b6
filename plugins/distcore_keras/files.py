"""Keras's callbacks that write or restore files, and its export, under every plan.

Each file has one writer: the first rank that was given its name. The others take part where that needs them.
"""

import copy
import functools
import os
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from distcore_keras import _private
from distcore_keras.adapter import Adapter


class _Kind(NamedTuple):
    callback: type
    path: str
    """The attribute that says where it writes."""
    readers: tuple[str, ...]
    """The hooks in which it reads the model."""


_SAVING = ("on_epoch_end", "on_train_batch_end")
_KINDS = (
    _Kind(keras.callbacks.ModelCheckpoint, "filepath", _SAVING),
    _Kind(keras.callbacks.BackupAndRestore, "backup_dir", (*_SAVING, "on_train_begin")),
    _Kind(keras.callbacks.CSVLogger, "filename", ()),
    _Kind(keras.callbacks.TensorBoard, "log_dir", ("on_train_begin", "on_epoch_end", "on_test_end")),
)
_HOOKS = [
    f"on_{what}_{when}"
    for what in ("train", "test", "epoch", "train_batch", "test_batch")
    for when in ("begin", "end")
]


def with_one_writer(adapter: Adapter, callbacks: Any) -> list[Any]:
    """Return a rank's callbacks with a proxy, in the same place, for each that any rank has for a file."""
    others: list[Any] = []
    mine: dict[tuple[int, ...], Any] = {}
    for callback in keras.tree.flatten(callbacks) if callbacks else []:
        kind = next((i for i, each in enumerate(_KINDS) if isinstance(callback, each.callback)), None)
        if kind is None:
            others.append(callback)
        else:
            by_batch = getattr(callback, "save_freq", "epoch") != "epoch"
            name = _name_of(getattr(callback, _KINDS[kind].path))
            mine[kind, name, sum(key[:2] == (kind, name) for key in mine), by_batch, len(others)] = callback
    most = max(count for (count,) in adapter.gather([len(mine)]))
    numbers = [number for key in mine for number in key] + [-1] * 5 * (most - len(mine))
    proxies: dict[tuple[int, ...], tuple[int, _Proxy]] = {}
    for rank, theirs in enumerate(adapter.gather(numbers) if most else []):
        for key in (tuple(theirs[start : start + 5]) for start in range(0, len(theirs), 5)):
            if key[0] >= 0 and key[:3] not in proxies:
                callback = mine[key] if rank == adapter.peers.index else None
                proxies[key[:3]] = key[4], _Proxy(adapter, rank, _KINDS[key[0]], bool(key[3]), callback)
    for place, proxy in sorted(proxies.values(), key=lambda each: each[0])[::-1]:
        others.insert(place, proxy)
    return others


def export(
    adapter: Adapter,
    model: keras.Model,
    original: Callable[..., Any],
    filepath: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Export a sharded model with whole, ordinary variables, so that the framework alone can serve it."""
    names = adapter.gather([_name_of(filepath)])
    writes = names.index(names[adapter.peers.index]) == adapter.peers.index
    adapter.forget_traces(model)
    try:
        with adapter.unsharded(model.variables, writes):
            return original(filepath, *args, **kwargs) if writes else None
    finally:
        adapter.forget_traces(model)
        adapter.gather([0])  # Any rank may go on to read the files.


def _name_of(path: Any) -> int:
    return zlib.crc32(os.fsencode(os.path.abspath(path)))


class _Proxy(keras.callbacks.Callback):
    """Runs a callback on the rank that writes its file."""

    def __init__(self, adapter: Adapter, writer: int, kind: _Kind, by_batch: bool, callback: Any) -> None:
        super().__init__()
        self._adapter, self._writer, self._kind = adapter, writer, kind
        self._by_batch, self._callback = by_batch, callback

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        if self._callback:
            self._callback.set_model(model)

    def set_params(self, params: Any) -> None:
        super().set_params(params)
        if self._callback:
            self._callback.set_params(params)

    def run(self, hook: str, *args: Any, **kwargs: Any) -> None:
        """Call one of the callback's hooks."""
        model, callback = self.model, self._callback
        restores = hook == "on_train_begin" and self._kind.callback is keras.callbacks.BackupAndRestore
        optimizer = getattr(model, "optimizer", None)
        if restores and model.built and optimizer is not None and not optimizer.built:
            optimizer.build(model.trainable_variables)
        state, restored = [], []
        if restores or (any(map(self._adapter.is_sharded, model.weights)) and self._reads(hook, *args)):
            state = [*model.weights, *getattr(optimizer, "variables", [])]
        with self._adapter.unsharded(
            state and [*state, *model.variables, *model.metrics_variables], bool(callback)
        ):
            if callback:
                getattr(callback, hook)(*args, **kwargs)
                restored = [self._adapter.peers.ops.operand(variable) for variable in state if restores]
        if restores:
            self._share(state, restored)
        elif hook in ("on_epoch_end", "on_train_end"):
            self._adapter.gather([0])  # Any rank may go on to read the file.

    def _reads(self, hook: str, batch: Any = None, *_: Any) -> bool:
        if hook != "on_train_batch_end" or hook not in self._kind.readers:
            return hook in self._kind.readers and not (self._by_batch and hook == "on_epoch_end")
        if not self._by_batch:
            return False
        saves = bool(self._callback) and _private.saves_after(copy.copy(self._callback), batch)
        return bool(self._adapter.gather([int(saves)])[self._writer][0])

    def _share(self, state: list[Any], restored: list[Any]) -> None:
        """Give all ranks what the writer has restored."""
        for index, variable in enumerate(state):
            value = restored[index] if restored else keras.ops.zeros(variable.shape, variable.dtype)
            if 0 not in variable.shape:
                variable.assign(self._adapter.peers.fastest([value]).broadcast([value], self._writer)[0])
        epoch = getattr(self.model, _private.FIRST_EPOCH) or 0
        setattr(self.model, _private.FIRST_EPOCH, self._adapter.gather([epoch])[self._writer][0] or None)


for _hook in _HOOKS:
    setattr(_Proxy, _hook, functools.partialmethod(_Proxy.run, _hook))
