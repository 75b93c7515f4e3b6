"""Remembering a variable's assignments, so that other work can wait for them."""

from typing import Any

import numpy as np

from distcore.tensors import Tensor
from distcore.variables.storage import Write
from distcore.variables.wrapper import Forwarding, VarWrapper


class TrackedVariable(Forwarding):
    """Records the result of each assignment. The record is never cleared: make one wrapper per step."""

    def __init__(self, variable: VarWrapper) -> None:
        super().__init__(variable)
        self._results: list[Any] = []

    def write(self, value: Any, how: Write, read_value: bool) -> Any:
        result = self.inner.write(value, how, read_value)
        self._results.append(result)
        return result

    def previous_assigns(self) -> list[Any]:
        """Return what each assignment returned, oldest first."""
        return list(self._results)

    def control_after_assigns(self, value: Tensor | None = None) -> Tensor:
        """Return `value`, by default a scalar zero, as a tensor that is ready only after every assignment.

        In traced code, whatever uses the result runs after them.
        """
        token = self.placement.ops.from_numpy(np.zeros((), np.float32)) if value is None else value
        return self.after(self._results, token)
