"""State that lasts from one call to the next."""

from typing import Any


class StateCell:
    """Holds a tensor. A backend whose traced code cannot see a Python attribute change has its own."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def read(self) -> Any:
        """Return the tensor."""
        return self._tensor

    def write(self, tensor: Any) -> None:
        """Replace the tensor with one of the same shape and dtype, which nothing will change."""
        self._tensor = tensor
