"""A worker's view of what its parameter servers hold."""

from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch

from distcore_torch import _private
from distcore_torch.models.parameters import describe
from distcore_torch.models.structure import Model

State = dict[str, Any]
"""What an optimizer keeps for one parameter."""


def state_of(model: Model) -> dict[str, torch.Tensor]:
    """Return each parameter, and each buffer that a `state_dict` would have, once and by path."""
    leaves = model.by_path()
    found = {id(ref.tensor): (ref.path, ref.tensor) for ref in describe(leaves)}
    for prefix, root in leaves.items():
        for layer, module in root.named_modules(prefix=prefix) if isinstance(root, torch.nn.Module) else ():
            for name, buffer in module.named_buffers(recurse=False):
                if name not in _private.unsaved_buffers(module):
                    path = _private.plain_path(f"{layer}.{name}".removeprefix("."))
                    found.setdefault(id(buffer), (path, buffer))
    return dict(found.values())


class Copy:
    """The tensor on which a worker computes, and which a server's variable stands behind."""

    def __init__(self, key: str, server: int, tensor: torch.Tensor, *, is_buffer: bool) -> None:
        self.key = key
        self.server = server
        self.tensor = tensor
        self.is_buffer = is_buffer
        self.revision = -1
        """How often the server's variable had changed when this was taken from it."""
        self.settle()

    def is_assigned(self) -> bool:
        """Whether the program has changed the tensor since `settle`."""
        return _private.version(self.tensor) != self._version or not torch.equal(self._values, self.tensor)

    def renew(self, value: torch.Tensor, revision: int) -> None:
        """Take the server's value. Going through ``data`` keeps that apart from the program's own changes."""
        self.tensor.data.copy_(value)
        self.revision = revision
        self.settle()

    def settle(self) -> None:
        """Note that the server has had the present value."""
        self._version = _private.version(self.tensor)
        # Neither a change through `data` nor batch normalization's of its statistics makes a new version.
        self._values = self.tensor.detach().clone()


class ServedState(MutableMapping[torch.Tensor, State]):
    """Stands in for ``optimizer.state``, and is empty until the program looks into it.

    Then it fetches a copy from the servers. What the program changes in that goes back with the next message.
    """

    def __init__(self, fetch: Callable[[], dict[torch.Tensor, State]]) -> None:
        self._fetch = fetch
        self._copy: defaultdict[torch.Tensor, State] | None = None
        self._fetched: dict[torch.Tensor, State] = {}
        self._marks: dict[torch.Tensor, list[Any]] = {}

    def release(self) -> dict[torch.Tensor, State]:
        """Forget the copy, and return the state of each parameter for which the program has changed it."""
        held, marks = dict(self._copy or {}), self._marks
        states = {parameter: held.get(parameter, {}) for parameter in (*marks, *held)}
        changed = {p: state for p, state in states.items() if _marks(state) != marks.get(p, [])}
        self._copy, self._marks, self._fetched = None, {}, {}
        return changed

    def _held(self) -> defaultdict[torch.Tensor, State]:
        if self._copy is None:
            self._copy = defaultdict(dict, self._fetch())
            self._marks = {parameter: _marks(state) for parameter, state in self._copy.items()}
            # Kept alive, so that no new value can take the id of one that it replaces.
            self._fetched = {parameter: dict(state) for parameter, state in self._copy.items()}
        return self._copy

    def __getitem__(self, parameter: torch.Tensor) -> State:
        return self._held()[parameter]

    def __setitem__(self, parameter: torch.Tensor, state: State) -> None:
        self._held()[parameter] = state

    def __delitem__(self, parameter: torch.Tensor) -> None:
        del self._held()[parameter]

    def __contains__(self, parameter: object) -> bool:
        return parameter in self._held()

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self._held())

    def __len__(self) -> int:
        return len(self._held())

    def __reduce__(self) -> Any:
        """Copies and pickles of the optimizer are ordinary ones."""
        return self._held().__reduce__()

    def get(self, parameter: torch.Tensor, default: Any = None) -> Any:
        return self._held().get(parameter, default)


def _marks(state: State) -> list[Any]:
    return [(name, id(x), _private.version(x) if torch.is_tensor(x) else None) for name, x in state.items()]
