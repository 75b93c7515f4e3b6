"""The state of a module that only its own `load_state_dict` can take back."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from distcore import CheckpointError
from distcore.backend.checkpoints import Opaque
from distcore_torch import _private


def may_resize(layer: nn.Module | None, tensor: torch.Tensor) -> bool:
    """Whether this is a buffer whose layer may take its size from a state dict, as observers do."""
    return layer is not None and not isinstance(tensor, nn.Parameter) and _private.has_own_loading(layer)


class Extras:
    """Collects such state of one model during a load, and gives it to the model all at once."""

    def __init__(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        self._model = model
        self._versions = _private.versions_of(state)
        self._new: dict[str, Any] = {}
        self._old: dict[str, Any] = {}
        self._is_changed = False

    def value(self, key: str, value: Any) -> Opaque:
        """Describe extra state, or what a hook has computed."""
        return self._node(key, value, lambda: _private.map_leaves(lambda leaf: leaf, value), local=True)

    def buffer(self, key: str, tensor: torch.Tensor) -> Opaque:
        """Describe a buffer that is to get another shape."""
        return self._node(key, tensor, lambda: tensor.detach().clone(), local=False)

    def settle(self) -> None:
        """Hand over what has been loaded."""
        if self._new:
            self._is_changed = True
            try:
                self._load(self._new)
            except RuntimeError as error:
                raise CheckpointError(f"The model refuses its saved state. {error}") from error

    def _node(self, key: str, value: Any, copy: Callable[[], Any], local: bool) -> Opaque:
        def backup() -> Callable[[], None]:
            self._old[key] = copy()
            return self._restore

        def put(new: Any) -> Any:
            return self._new.setdefault(key, new)

        return Opaque(lambda: value, put, local=local, may_fail=True, backup=backup)

    def _restore(self) -> None:
        if self._is_changed:
            self._is_changed = False
            self._load(self._old)

    def _load(self, values: Mapping[str, Any]) -> None:
        """Without the versions of its layers, a model would take the keys for those of an old PyTorch."""
        self._model.load_state_dict(_private.with_versions(OrderedDict(values), self._versions), strict=False)
