"""What a backend provides for each of its kinds of variable."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import attrs

from distcore.tensors import Tensor

Update: TypeAlias = Literal["assign", "add", "subtract"]
"""How a `Write` changes a variable."""


@attrs.frozen
class Write:
    """One change to a variable. Frameworks without locks or operation names ignore those."""

    update: Update
    use_locking: bool = False
    name: str | None = None

    def apply(self, old: Tensor, value: Tensor) -> Tensor:
        """Return what the variable holds afterwards."""
        if self.update == "assign":
            return value
        return old + value if self.update == "add" else old - value


class Storage(ABC):
    """Reads and writes a framework's variable, sharded or not. Values come in its shape, dtype and spec."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw

    @abstractmethod
    def read(self) -> Tensor:
        """Return the value, differentiably. Later writes do not change what was returned."""

    @abstractmethod
    def write(self, value: Tensor, how: Write) -> Any:
        """Change the value, outside autodiff, and return the framework's own result of doing so."""

    @abstractmethod
    def replace(self, value: Tensor) -> None:
        """Store a value of another spec or shape. If the variable cannot hold it, `raw` becomes a new one."""

    def after(self, results: Sequence[Any], value: Tensor) -> Tensor:
        """Return `value` so that it is ready only once the writes with these results have happened.

        Results from other traces are ignored. The default suits frameworks that write at once.
        """
        return value
