"""Moving ordinary tensors between the devices of one process."""

import contextlib
from collections.abc import Sequence
from typing import Any


class LocalDevices:
    """The defaults suit a backend whose devices all share the host's memory.

    Attributes:
        natives: The framework's own name for each of this process's devices.
        cpu: The same for the host.
    """

    def __init__(self, natives: Sequence[Any] = (None,), cpu: Any = None) -> None:
        self.natives = tuple(natives)
        self.cpu = cpu

    @property
    def given(self) -> tuple[Any, ...]:
        """Where to put a user's tensor for each device. A process's only device need not be named."""
        return self.natives if len(self.natives) > 1 else (None,)

    def of(self, tensor: Any) -> Any:
        """Return the device that holds a tensor, or None if the framework has yet to choose."""
        return None

    def move(self, tensor: Any, device: Any) -> Any:
        """Return a tensor on a device. The result may be the argument, and is if the device is None."""
        return tensor

    def scope(self, device: Any) -> contextlib.AbstractContextManager[Any]:
        """Return the scope in which to compute on a device, for a framework that ignores its operands'."""
        return contextlib.nullcontext()

    def all_reduce(self, tensors: Sequence[Any], devices: Sequence[Any], op: str) -> list[Any] | None:
        """Run the framework's own collective on one tensor for each of two or more devices.

        `op` is sum, min or max. Returns None if the framework has no collective for these devices.
        """
        return None
