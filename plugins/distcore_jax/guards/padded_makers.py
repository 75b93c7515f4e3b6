"""Knowing the padding of an array that is made in the shape of a padded leaf, such as noise for it.

No operation leads from the leaf to such an array, so the functions that make one are wrapped.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.extend.core import Var

from distcore_jax.guards import _private, padded_sizes
from distcore_jax.guards.marks import Marks
from distcore_jax.guards.padded_sizes import Length
from distcore_jax.guards.padding_rules import Padded

made: dict[Var, Padded] = {}
"""Those of traced programs."""

_FILLS = {"zeros": 0.0, "zeros_like": 0.0, "ones": 1.0, "ones_like": 1.0}
_OTHERS = ("full", "full_like", "eye", "identity", "broadcast_to")


@functools.cache
def watch(marks: Marks[Any]) -> None:
    """Start marking, for the rest of the process. `marks` are those of concrete arrays."""

    def wrap(home: Any, name: str) -> None:
        original: Callable[..., Any] = getattr(home, name)

        @functools.wraps(original)
        def make(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if name == "ones_like" and sys._getframe(1).f_code.co_name.startswith("safe_"):
                return result  # In Optax's safe norms it only stands in for an array of zeros.
            if name.endswith("_like") and args:
                mark = marks.get(args[0]) or padded_sizes.of_tracers.get(args[0])
                mark = mark if isinstance(mark, Padded) and result.shape == args[0].shape else None
            else:
                mark = _of_lengths([*args, *kwargs.values()], result)
            if mark is not None:
                fill = args[1] if name.startswith("full") and len(args) > 1 else _FILLS.get(name)
                note(
                    result,
                    Padded(mark.of, mark.sizes, float(fill) if isinstance(fill, int | float) else None),
                )
            return result

        setattr(home, name, make)

    def note(array: Any, mark: Padded) -> None:
        inner = _private.innermost(array)
        if isinstance(array, Tracer):
            padded_sizes.of_tracers.put(array, mark)
        if getattr(inner, "aval", None) and inner.aval.shape == array.shape:
            marks.put(inner, mark)
            if isinstance(inner, Var):
                made[inner] = mark

    for name in (*_FILLS, *_OTHERS):
        wrap(jnp, name)
    for name, function in list(vars(jax.random).items()):
        if inspect.isfunction(function) and "shape" in inspect.signature(function).parameters:
            wrap(jax.random, name)


def _of_lengths(arguments: list[Any], result: Any) -> Padded | None:
    entries = (entry for each in arguments for entry in (each if type(each) in (tuple, list) else [each]))
    lengths = {entry.stored: entry for entry in entries if type(entry) is Length}
    if not lengths:
        return None
    shape = next((s for s in arguments if type(s) in (tuple, list) and len(s) == result.ndim), None)
    pairs = enumerate(zip(shape or map(lengths.get, result.shape), result.shape, strict=True))
    sizes = tuple((dim, int(n)) for dim, (n, stored) in pairs if type(n) is Length and n.stored == stored)
    return Padded(next(iter(lengths.values())).parameter, sizes) if sizes else None
