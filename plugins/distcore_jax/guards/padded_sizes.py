"""Reporting the true sizes of a padded leaf to the program, while JAX itself gets the stored ones.

Under `jit` it is not yet known whether a value has padding, unless it is the leaf of a `Tiled`. So reading
its size adds a `size_read` equation to the program, which is refused if the value turns out to have some.
"""

import functools
import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from jax.core import Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from distcore.backend import is_user_code
from distcore_jax import _private, patches
from distcore_jax.guards.padding_rules import Padded, Shape, mark_of, may_be_padded, unknown_size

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


@functools.cache
def watch() -> None:
    """Start reporting true sizes, for the rest of the process."""
    for patch in patches.SHAPES:
        patch.install(lambda stored: property(_reporting(stored.fget, lambda _, shape: shape)))
    for patch in patches.SIZES:
        patch.install(lambda stored: property(_reporting(stored.fget, lambda _, shape: math.prod(shape))))
    for patch in patches.LENGTHS:
        patch.install(lambda stored: _reporting(stored, lambda _, shape: shape[0]))
    patches.TYPEOF.install(lambda stored: _reporting(stored, lambda x, shape: x.aval.update(shape=shape)))
    patches.DCE_RULES.find()[_size_read] = lambda *arguments: ([True], arguments[-1])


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
