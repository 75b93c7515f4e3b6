"""How a plugin describes a backend."""

import attrs


@attrs.frozen(kw_only=True)
class BackendInfo:
    """What distcore knows of a backend before it imports the framework."""

    name: str
    factory: str
    """``module:name`` of the `Backend` subclass."""
    requires: str | None = None
    """The module of the framework. A backend without one is chosen only when no framework is installed."""
    install: str = ""
    """What to give ``pip install`` to get the framework."""
    also_imports: tuple[str, ...] = ()
    """Other frameworks that importing this one may load, which then say nothing of the user's choice."""
