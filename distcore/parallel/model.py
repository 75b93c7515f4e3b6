"""Applying a layout to a model: the one function that does it, and what it needs from a backend."""

import importlib
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from distcore.errors import UnsupportedError
from distcore.parallel import order
from distcore.parallel.layout import Layout
from distcore.parameters import Parameter


class ParallelModel(ABC):
    """A backend's handle on one model and its optimizer, to which `apply` gives a layout."""

    techniques: ClassVar[str | None] = None
    """The package with the steps: a module for each technique, such as ``fsdp``, with ``apply(model)``."""
    layout: Layout

    def apply(self, layout: Layout) -> None:
        """Lay the model out, on every rank. What the backend cannot do is refused before anything changes."""
        steps = [self.step(technique.name) for technique in order.TECHNIQUES if technique.is_used(layout)]
        self.layout = layout
        self.check()
        self.store()
        for step in steps:
            step(self)
        self.finish()

    @abstractmethod
    def parameters(self) -> Sequence[Parameter]:
        """Describe the model's parameters."""

    def check(self) -> None:  # noqa: B027
        """Refuse a model that cannot have the layout. Nothing may change yet."""

    @abstractmethod
    def store(self) -> None:
        """Give every device its share of rank 0's parameters, buffers and optimizer state."""

    def step(self, technique: str) -> Callable[[Any], None]:
        """Return the function that applies a technique to a stored model, or raise `UnsupportedError`."""
        module = f"{self.techniques}.{technique}"
        if self.techniques is None or importlib.util.find_spec(module) is None:
            raise UnsupportedError(
                f"This plan needs {technique}, a technique that this backend lacks. Use another plan or "
                "another backend."
            )
        return importlib.import_module(module).apply

    def finish(self) -> None:  # noqa: B027
        """Install what the steps have prepared."""
