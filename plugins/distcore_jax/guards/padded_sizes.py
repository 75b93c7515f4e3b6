"""Letting a padded leaf act as if it had its true shape, while JAX itself gets the stored one.

``jax.random.normal(key, leaf.shape)`` is an ordinary array, with one device's numbers. It is padded only
where it meets the leaf. ``jnp.zeros_like(leaf)`` has the leaf's layout, and so its padding.

Under `jit` it is not yet known whether a value has padding, unless it is the leaf of a `Tiled`. So reading
its size adds a `size_read` equation to the program, which is refused if the value turns out to have some.
"""

import functools
import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from distcore.backend import is_user_code
from distcore_jax import _private, patches
from distcore_jax.guards.padding_rules import (
    Padded,
    Shape,
    counted,
    mark_of,
    marks,
    may_be_padded,
    storages,
    unknown_size,
)

_FORWARDERS = """shape size _nbytes_property prop __getattr__ eval_shape jit_eval_shape
    reraise_with_filtered_traceback""".split()  # noqa: SIM905
"""Functions and properties that read a size on behalf of their caller, such as `jax.numpy.size`."""
_TREE_MODULES = ("jax._src.tree", "jax._src.tree_util")
_STORAGE_USERS = ("jax", "jaxlib", "orbax", "distcore", "distcore_jax")
"""The packages that move the storage as it is."""


def true_shape(stored: Shape, mark: Padded) -> Shape:
    """Return an array's shape without its padding."""
    shape = list(stored)
    for dim, size in mark.sizes:
        if size is None:
            raise unknown_size(mark.of)
        shape[dim] = size
    return tuple(shape)


def wants_true_sizes(frame: FrameType) -> bool:
    """Whether the code in a frame, or the code on whose behalf it runs, takes a leaf for the parameter."""
    while True:
        module = frame.f_globals.get("__name__", "")
        is_forwarder = frame.f_code.co_name in _FORWARDERS and module.startswith(("jax.", "numpy", "flax."))
        if not (is_forwarder or module in _TREE_MODULES) or frame.f_back is None:
            return not _uses_storage(module, frame.f_code.co_filename)
        frame = frame.f_back


@functools.cache
def _uses_storage(module: str, path: str) -> bool:
    package = module.partition(".")[0]
    return package in _STORAGE_USERS and not (package == "distcore" and is_user_code(path))


def watch() -> None:
    """Start reporting true sizes and adapting `jax.numpy`, for the rest of the process."""
    for patch in patches.SHAPES:
        patch.install(lambda stored: property(_reporting(stored.fget, lambda _, shape: shape)))
    for patch in patches.SIZES:
        patch.install(lambda stored: property(_reporting(stored.fget, lambda _, shape: math.prod(shape))))
    for patch in patches.LENGTHS:
        patch.install(lambda stored: _reporting(stored, lambda _, shape: shape[0]))
    patches.TYPEOF.install(lambda stored: _reporting(stored, lambda x, shape: x.aval.update(shape=shape)))
    patches.DCE_RULES.find()[_size_read] = lambda *arguments: ([True], arguments[-1])
    for patch in patches.MAKE_LIKE:
        patch.install(_keeping_padding)
    patches.RESHAPE.install(_reshaping_to_storage)
    patches.ARRAY_EQUAL.install(_comparing_with_storage)


def _reporting(stored: Callable[[Any], Any], from_shape: Callable[[Any, Shape], Any]) -> Callable[[Any], Any]:
    def report(x: Any) -> Any:
        if not (isinstance(x, Tracer) or mark_of(x)) or not wants_true_sizes(sys._getframe(1)):
            return stored(x)
        if mark := mark_of(x):
            return from_shape(x, true_shape(x.aval.shape, mark))
        if mark := mark_of(_private.innermost(x)):  # As under `vmap`, which hides a dimension.
            raise unknown_size(mark.of)
        if may_be_padded(getattr(x.aval, "shape", ())):
            _private.record_on(x, _size_read)
        return stored(x)

    return report


def _refuse_if_padded(array: Any) -> list[Any]:
    if mark := mark_of(array):
        raise unknown_size(mark.of)
    return []


_size_read = Primitive("size_read")
_size_read.multiple_results = True
_size_read.def_impl(_refuse_if_padded)
_size_read.def_abstract_eval(lambda array: [])
ad.primitive_jvps[_size_read] = lambda primals, tangents: (_size_read.bind(*primals), [])
batching.primitive_batchers[_size_read] = lambda operands, dims: (_size_read.bind(*operands), [])
mlir.register_lowering(_size_read, lambda context, array: [])


def padded_to_match(arguments: Any) -> Any:
    """Pad each array that has a parameter's true shape while another has its stored one. None if none has."""
    leaves, structure = jax.tree.flatten(arguments)
    shapes = [leaf.shape if isinstance(leaf, jax.Array | np.ndarray) else () for leaf in leaves]
    targets: dict[Shape, tuple[Shape, Padded]] = {}
    for (true, stored), mark in storages.items():
        tails = [start for start in range(len(true)) if true[start:] != stored[start:]]
        if any(stored[start:] in shapes for start in tails):
            for start in tails:  # The last dimensions alone are broadcast, as a bias is.
                kept = mark._replace(sizes=tuple((dim - start, n) for dim, n in mark.sizes if dim >= start))
                if stored[start:] in shapes or true[start:] not in targets:
                    targets[true[start:]] = stored[start:], kept
    padded = [
        _pad(leaf, *targets[shape]) if shape in targets and not mark_of(leaf) else leaf
        for leaf, shape in zip(leaves, shapes, strict=True)
    ]
    return None if all(a is b for a, b in zip(leaves, padded, strict=True)) else structure.unflatten(padded)


def refuse_mismatch(arguments: Any) -> None:
    """Explain a failed operation whose arrays have both the true and the stored size of a dimension."""
    sizes = {size for leaf in jax.tree.leaves(arguments) for size in getattr(leaf, "shape", ())}
    for (true, stored), mark in storages.items():
        if any({true[dim], stored[dim]} <= sizes for dim in mark.dims):
            raise counted("an operation with an array of another shape", true)


def _pad(array: Any, shape: Shape, mark: Padded) -> jax.Array:
    array = jnp.asarray(array)
    gaps = [(0, stored - true, 0) for stored, true in zip(shape, array.shape, strict=True)]
    padded = lax.pad(array, lax.full_like(array, 0, shape=()), gaps)
    if getattr(inner := _private.innermost(padded), "shape", None) == shape:
        marks.put(inner, mark)
    return padded


def _reshaping_to_storage(compute_shape: Callable[[Any, Any], Shape]) -> Callable[[Any, Any], Shape]:
    def compute(array: Any, shape: Any) -> Shape:
        try:
            return compute_shape(array, shape)
        except TypeError:
            wanted = tuple(np.ravel(shape).tolist())
            for true, stored in storages:
                if true == wanted and math.prod(stored) == array.size:
                    return stored
            if mark := mark_of(array):
                raise counted("a reshape", mark.of) from None
            raise

    return compute


def _comparing_with_storage(array_equal: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(array_equal)
    def compare(a1: Any, a2: Any, *args: Any, **kwargs: Any) -> Any:
        has_padding = any(mark_of(each) or isinstance(each, jax.core.Tracer) for each in (a1, a2))
        padded = has_padding and padded_to_match((a1, a2))
        return array_equal(*(padded or (a1, a2)), *args, **kwargs)

    return compare


def _keeping_padding(make_like: Callable[..., Any]) -> Callable[..., Any]:
    fixed = {"zeros_like": 0, "ones_like": 1}.get(make_like.__name__)

    @functools.wraps(make_like)
    def make(a: Any, *args: Any, **kwargs: Any) -> Any:
        result = make_like(a, *args, **kwargs)
        is_unknown = isinstance(a, jax.core.Tracer) and may_be_padded(a.shape)
        # In Optax's safe norms, an array of ones only stands in for an array of zeros.
        is_stand_in = fixed == 1 and sys._getframe(1).f_code.co_name.startswith("safe_")
        if not (mark_of(a) or is_unknown) or is_stand_in or result.shape != a.shape:
            return result
        fill = next(iter(args), kwargs.get("fill_value")) if fixed is None else fixed
        return _padded_like.bind(result, a, fill=float(fill) if isinstance(fill, int | float) else None)

    return make


def _mark_like(array: Any, source: Any, *, fill: float | None) -> Any:
    if mark := mark_of(source):
        marks.put(array, Padded(mark.of, mark.sizes, fill))
    return array


def _batch(operands: Any, dims: Any, *, fill: float | None) -> tuple[Any, int]:
    size = next(each.shape[dim] for each, dim in zip(operands, dims, strict=True) if dim is not None)
    stacked = (batching.bdim_at_front(each, dim, size) for each, dim in zip(operands, dims, strict=True))
    return _padded_like.bind(*stacked, fill=fill), 0


_padded_like = Primitive("padded_like")
"""Returns its first operand, and records that this has the padding of the second."""
_padded_like.def_impl(_mark_like)
_padded_like.def_abstract_eval(lambda array, source, *, fill: array)
ad.defjvp(_padded_like, lambda tangent, array, source, *, fill: tangent, None)
batching.primitive_batchers[_padded_like] = _batch
mlir.register_lowering(_padded_like, lambda context, array, source, *, fill: [array])
