"""What the core knows about one technique of parallelism."""

from collections.abc import Collection, Sequence
from typing import ClassVar

from distcore.parallel.keys import Key, Settings
from distcore.parallel.layout import Layout
from distcore.parameters import Parameter


class Technique:
    """Reads a technique's plan keys and puts their meaning into the layout.

    To add a plan key, add it to its technique's `keys`. To add a technique, subclass this in a new module,
    give it its place in `order.TECHNIQUES`, and write a module of that name in each plugin's `parallel`
    package. `Plan`, plan files and `Runtime.distribute` need no change.
    """

    name: ClassVar[str]
    """Of its module, here and in the plugins. It is also the role of its axes in `Layout.roles`."""
    keys: ClassVar[tuple[Key, ...]]

    def reserved_axes(self, settings: Settings) -> Collection[str]:
        """Return the axes that do not split the batch unless the plan says so."""
        return ()

    def lay_out(self, parameters: Sequence[Parameter], layout: Layout) -> Layout:
        """Return the layout so far, with what this technique adds to it."""
        return layout

    def axes(self, layout: Layout) -> Collection[str]:
        """Return the axes that have this role in a finished layout."""
        return ()

    def is_used(self, layout: Layout) -> bool:
        """Whether a backend has to take this technique's step. By default it does if the plan gives a key."""
        return any(key.name in layout.settings for key in self.keys)
