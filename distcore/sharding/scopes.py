"""Settings that hold for a block of code. Each thread and each asyncio task has its own."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from distcore.errors import ShardingError
from distcore.reading import brief
from distcore.sharding.checks import as_int
from distcore.sharding.mesh import Axis, Mesh

_T = TypeVar("_T")

_MESH: ContextVar[Mesh | None] = ContextVar("distcore.default_mesh", default=None)
_PREFIX: ContextVar[tuple[Axis, ...]] = ContextVar("distcore.dim_prefix", default=())
_MANUAL: ContextVar[tuple[Axis, ...]] = ContextVar("distcore.manual_axes", default=())


@contextmanager
def default_mesh(mesh: Mesh | None) -> Iterator[Mesh | None]:
    """Make ``mesh`` the one used where none is given. ``None`` changes nothing."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ShardingError(f"The default mesh must be a distcore Mesh or None, not {brief(mesh)}.")
    with _setting(_MESH, mesh or _MESH.get()):
        yield _MESH.get()


def current_mesh() -> Mesh | None:
    """Return the innermost default mesh, if there is one."""
    return _MESH.get()


def dim_prefix(axis: Axis | None) -> AbstractContextManager[None]:
    """Put ``axis`` in front of every split-dims mapping, for code that runs under an extra leading dimension.

    -1 is an unsplit dimension, and ``None`` changes nothing. The outermost scope comes first.
    """
    return _extending(_PREFIX, (axis,), lowest=-1)


def current_dim_prefix() -> tuple[Axis, ...]:
    """Return the entries of the enclosing :func:`dim_prefix` scopes as given, outermost first."""
    return _PREFIX.get()


def manual_axes(*axes: Axis | None) -> AbstractContextManager[None]:
    """Declare that the code inside sees one shard along ``axes``, so no mapping may split over them.

    ``None`` changes nothing.
    """
    return _extending(_MANUAL, axes, lowest=0)


def current_manual_axes(mesh: Mesh) -> tuple[str, ...]:
    """Return the axes of the enclosing :func:`manual_axes` scopes, named as in ``mesh``, outermost first."""
    return mesh.names_of(_MANUAL.get())


def settings() -> dict[ContextVar[Any], Any]:
    """Return what all these scopes have set, for `restored`."""
    variables: list[ContextVar[Any]] = [_MESH, _PREFIX, _MANUAL]
    return {variable: variable.get() for variable in variables}


@contextmanager
def restored(values: Mapping[ContextVar[Any], Any]) -> Iterator[None]:
    """Return a scope with some earlier `settings`, whatever this thread's are."""
    with ExitStack() as stack:
        for variable, value in values.items():
            stack.enter_context(_setting(variable, value))
        yield


@contextmanager
def _extending(
    variable: ContextVar[tuple[Axis, ...]], axes: tuple[Axis | None, ...], lowest: int
) -> Iterator[None]:
    added = [
        axis if isinstance(axis, str) else as_int(axis, "An axis that is not a name", lowest)
        for axis in axes
        if axis is not None
    ]
    with _setting(variable, (*variable.get(), *added)):
        yield


@contextmanager
def _setting(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
