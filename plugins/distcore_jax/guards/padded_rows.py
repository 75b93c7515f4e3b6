"""Having Flax's batch norm leave out the rows that ``remainder="pad"`` has added.

Traced code cannot tell a padded batch from another. So padded arrays are marked, and a compiled function
that is called with one is traced again, in a context that tells batch norm which rows are real.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from distcore import UnsupportedError
from distcore_jax import _private, patches
from distcore_jax.guards.marks import Marks

Real: TypeAlias = tuple[bool, ...]
"""Which rows of a batch are not padding. It is empty where several batches disagree."""

marks: Marks[Real] = Marks()
_context = jax.make_user_context()


class _Seen:
    batch_norm = False
    """Whether a layer has used a batch's statistics, or a model has such a layer."""


def are_in_use() -> bool:
    """Whether every call must be looked at, since it may take a padded batch on its way to batch norm."""
    return _Seen.batch_norm and bool(marks)


def expect_batch_norm() -> None:
    """Note that a model has the state of such a layer."""
    _Seen.batch_norm = True


def mark(arrays: Iterable[Any], real: np.ndarray) -> None:
    """Note which rows of some arrays are real."""
    rows = tuple(real.tolist())
    for array in arrays:
        marks.put(array, rows)
    if are_in_use():
        _private.forget_dispatches()


def real_rows(values: Sequence[Any], parameter_shapes: Collection[tuple[int, ...]]) -> Real | None:
    """Return the real rows of the batch among some values, or None if none is padded."""
    found = {real for value in values if (real := marks.get(value)) is not None}
    if len(found) != 1:
        return () if found else None
    (real,) = found
    others = (each for each in values if marks.get(each) is None and _has_rows(each, real, parameter_shapes))
    return () if any(each.ndim > 1 for each in others) else real


def mark_results(arguments: Sequence[Any], results: Sequence[Any], parameter_shapes: Collection[Any]) -> None:
    """Mark what has been computed from a padded batch and still has its rows."""
    if real := next(filter(None, map(marks.get, arguments)), None):
        shapes = {each.shape for each in arguments if marks.get(each)}
        for result in results:
            shape = getattr(result, "shape", ())
            if shape[:1] == (len(real),) and (shape in shapes or shape not in parameter_shapes):
                marks.put(result, real)


def scope(real: Real | None) -> contextlib.AbstractContextManager[Any]:
    """Return the scope in which batch norm takes these rows for the real ones."""
    return contextlib.nullcontext() if real is None else _context(real)


def watch() -> None:
    """Wrap the batch-norm layers of Linen and NNX, once the program has imported them."""
    for patch in patches.BATCH_NORMS:
        patch.install_after_import(_masking)


def _has_rows(value: Any, real: Real, parameter_shapes: Collection[Any]) -> bool:
    if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
        return False
    return (
        value.shape[:1] == (len(real),)
        and value.shape not in parameter_shapes
        and not value.is_fully_replicated
    )


def _masking(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def masked(self: Any, x: Any, use_running_average: Any = None, *, mask: Any = None) -> Any:
        if not (self.use_running_average if use_running_average is None else use_running_average):
            _Seen.batch_norm = True
            real = _context.value
            if real is None and marks and isinstance(x, jax.Array):
                real = marks.get(_private.concrete_value(x))
            if real is not None and jnp.shape(x)[:1] == (len(real),):
                rows = np.reshape(real, (-1, *[1] * (jnp.ndim(x) - 1)))
                mask = jnp.broadcast_to(rows if mask is None else jnp.logical_and(mask, rows), jnp.shape(x))
            elif real is not None and mask is None:
                raise UnsupportedError(
                    f"Batch norm must leave out the rows that remainder='pad' added, and cannot tell them in "
                    f"an input of shape {jnp.shape(x)}. Give the layer mask=, made from the mask that came "
                    "with the batch, or use remainder='drop'."
                )
        return call(self, x, use_running_average, mask=mask)

    return masked
