"""Telling the program the true sizes of a parameter's padded storage. JAX itself needs the stored ones.

A size is the true number, so whatever Python computes from it is one device's. Only where it goes back to JAX
as part of a shape, as in ``jnp.zeros(leaf.shape)``, does it stand for the stored length.
"""

import functools
import math
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

import jax
from jax.core import Tracer
from jax.extend.core import Var

from distcore import ShardingError
from distcore.backend import is_user_code
from distcore_jax._private import ConcreteArray
from distcore_jax.guards import _private
from distcore_jax.guards.marks import Marks
from distcore_jax.guards.padding_rules import Padded, Shape

_JAX = os.path.dirname(jax.__file__) + os.sep

of_tracers: Marks[Padded] = Marks(Tracer)
"""The traced leaves of `Tiled`s. Whether another tracer has padding shows only in the finished program."""
measured: set[Var] = set()
"""The variables behind those other tracers, if the program has asked for their sizes."""


class Length(int):
    """The true length of a padded dimension."""

    stored: int
    parameter: Shape

    @classmethod
    def of(cls, true: int, stored: int, parameter: Shape) -> Self:
        length = cls(true)
        length.stored, length.parameter = stored, parameter
        return length

    def __hash__(self) -> int:
        """JAX's caches must not take a shape with this for the same shape without padding."""
        is_jax = sys._getframe(1).f_code.co_filename.startswith(_JAX)
        return hash((int(self), self.stored) if is_jax else int(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def unknown_size(shape: Shape) -> ShardingError:
    """Return the error for a size that would include padding."""
    return ShardingError(
        f"A parameter of shape {shape} does not divide, so it is stored with padding. The program asks for "
        "the shape or size of an array that has this padding, and would count it. Ask the parameter's own "
        "leaf, or start with rt.untile(...). For an optimizer, pass the Optax transformation to "
        "rt.distribute as optimizer=, and use the one that it returns."
    )


def true_shape(array: Any, mark: Padded) -> Shape:
    """Return an array's shape without its padding."""
    shape = list(array.aval.shape)
    for dim, size in mark.sizes:
        if size is None:
            raise unknown_size(mark.of)
        shape[dim] = Length.of(size, shape[dim], mark.of)
    return tuple(shape)


@functools.cache
def watch(mark_of: Callable[[Any], Any]) -> None:
    """Start telling true sizes, for the rest of the process. `mark_of` knows about concrete arrays."""

    def mark_of_tracer(tracer: Tracer) -> Any:
        if mark := of_tracers.get(tracer):
            return mark
        if isinstance(inner := _private.innermost(tracer), Var):
            measured.add(inner)
        elif isinstance(mark := mark_of(inner), Padded) and inner.ndim != tracer.ndim:  # Under `vmap`
            raise unknown_size(mark.of)
        return mark

    def answering(stored: Callable[[Any], Any], from_shape: Callable[[Shape], Any]) -> Callable[[Any], Any]:
        def answer(array: Any) -> Any:
            if isinstance(array, Tracer):
                mark = _wants_true_sizes(sys._getframe(1)) and mark_of_tracer(array)
            elif isinstance(mark := mark_of(array), Padded) and not _wants_true_sizes(sys._getframe(1)):
                mark = None
            return from_shape(true_shape(array, mark)) if isinstance(mark, Padded) else stored(array)

        return answer

    for kind in (ConcreteArray, Tracer):
        kind.shape = property(answering(kind.shape.fget, tuple))
        kind.size = property(answering(kind.size.fget, math.prod))
        kind.__len__ = answering(kind.__len__, lambda shape: shape[0])
    read = getattr(*_private.READING_A_DIMENSION)
    setattr(*_private.READING_A_DIMENSION, lambda n: n.stored if type(n) is Length else read(n))


def _wants_true_sizes(frame: FrameType) -> bool:
    while frame.f_code.co_name in ("shape", "size") and frame.f_back:  # As in ``jnp.size(leaf)``
        if _computes_with_sizes(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return _computes_with_sizes(frame.f_code.co_filename)


@functools.cache
def _computes_with_sizes(path: str) -> bool:
    """Other libraries, such as Orbax, move the storage as it is."""
    return is_user_code(path) or "optax" in path.split(os.sep)
