"""What a runtime is made of, for its own methods and for the calls of distcore that take one."""

import contextlib
import inspect

import attrs

from distcore.backend import Backend, Network, Training
from distcore.errors import ArgumentError
from distcore.runtime.guards import Allow, allow, guard_for
from distcore.runtime.handles import Background
from distcore.runtime.role import TaskRole
from distcore.runtime.sharded.sharder import Sharder


class RuntimeBase:
    """What `Runtime` gives to each of the classes that hold its methods. It guards their public ones."""

    backend: Backend
    _network: Network
    _sharder: Sharder
    _training: Training
    _background: Background
    _role: TaskRole
    _resources: contextlib.ExitStack
    _closed: bool

    def __init_subclass__(cls) -> None:
        for name, member in list(vars(cls).items()):
            if inspect.isfunction(member) and not name.startswith("_") and not hasattr(member, "allowed"):
                setattr(cls, name, allow(Allow.NOTHING)(member))


@attrs.frozen
class RuntimeParts:
    """The live objects behind a runtime."""

    network: Network
    sharder: Sharder
    background: Background
    resources: contextlib.ExitStack
    """Closed when the runtime is, last in first out."""


def parts_of(rt: object, action: str, allowed: Allow = Allow.NOTHING) -> RuntimeParts:
    """Return the parts of what a user passed as the runtime, if the action may run here and now."""
    if not isinstance(rt, RuntimeBase):
        raise ArgumentError(f"{action} takes the runtime from dc.init first, not a {type(rt).__name__}.")
    guard_for(action, allowed)(rt)
    return RuntimeParts(rt._network, rt._sharder, rt._background, rt._resources)
