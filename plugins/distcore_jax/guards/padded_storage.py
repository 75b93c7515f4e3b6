"""Refusing arithmetic that would count the padding of a parameter whose size does not divide.

The pytree leaves of such a parameter are its storage, padded with zeros. Elementwise updates and norms are
right on that, and most else is not. So the padding is followed through each program that is given such
storage, by the rules in `padding_rules`.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import Literal

from distcore import ShardingError
from distcore.backend import Tiling
from distcore.sharding import Tiled
from distcore_jax import _private, jaxprs, patches
from distcore_jax.guards import padded_sizes, padding_rules
from distcore_jax.guards.padding_rules import Padded, Total, mark_of, marks, shape_of, storages, traced_marks

_writers: dict[Tiling, Callable[[jax.Array], Tiled]] = {}
"""For each padded parameter, what pads an array of its true shape and lays it out."""
_followed: weakref.WeakKeyDictionary[Any, tuple[list[Any], list[Any]]] = weakref.WeakKeyDictionary()
_inputs: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
"""The marks of the inputs for which each program was last traced."""
_has_changed_padding = False


def add(tiling: Tiling, write: Callable[[jax.Array], Tiled]) -> None:
    """Watch the storage of parameters with this tiling from now on."""
    if tiling.is_padded:
        sizes = tuple((dim, n) for dim, n in enumerate(tiling.shape) if n != tiling.storage_shape[dim])
        storages[tiling.shape, tiling.storage_shape] = Padded(tiling.shape, sizes)
        _writers[tiling] = write
        _watch()


@functools.cache
def _watch() -> None:
    padded_sizes.watch()
    patches.RESULT_SHAPES.install(lambda stored: property(functools.partial(_result_shapes, stored.fget)))


def flatten(tiled: Tiled) -> Any:
    """Return the pytree leaf of a `Tiled`, with its key, and the rest of it."""
    note_storage(tiled)
    leaf, tiling = tiled.storage, tiled.tiling
    is_abstract = isinstance(leaf, jax.ShapeDtypeStruct) and leaf.shape == tiling.storage_shape
    if is_abstract and tiling in _writers and padded_sizes.wants_true_sizes(sys._getframe(1)):
        leaf = leaf.update(shape=tiling.shape)  # type: ignore[union-attr]
    return [(jax.tree_util.GetAttrKey("storage"), leaf)], (tiling, tiled.dtype if leaf is None else None)


def unflatten(static: tuple[Tiling, Any], leaves: Any) -> Any:
    """Undo `flatten`. A leaf of the true shape is padded, unless it is a copy on the host."""
    (tiling, dtype), (leaf,) = static, leaves
    shape = getattr(leaf, "shape", None)
    if shape == tiling.shape and tiling.is_padded:
        if isinstance(leaf, np.ndarray):
            return leaf
        is_shard = bool(jax.sharding.get_abstract_mesh().manual_axes)
        if isinstance(leaf, jax.ShapeDtypeStruct):
            leaf = leaf.update(shape=tiling.storage_shape)
        elif isinstance(leaf, jax.Array) and tiling in _writers and not is_shard:
            return _writers[tiling](leaf)
    # Adafactor's state has this shape in place of each statistic that it does not keep.
    elif shape == (1,) != tiling.storage_shape and tiling.is_padded:
        raise ShardingError(
            f"A tensor of shape {tiling.shape} is stored with padding, which an optimizer such as Adafactor "
            "would average over. Pass the Optax transformation to rt.distribute as optimizer=, and use the "
            "one that it returns."
        )
    return Tiled(leaf, tiling, dtype)


def note_storage(tiled: Tiled) -> None:
    """Mark the leaf of a `Tiled`, unless more is known of it."""
    leaf = tiled.storage
    if (
        isinstance(leaf, jax.Array)
        and not isinstance(marks.get(leaf), Padded)
        and (mark := _padding_of(tiled))
    ):
        (traced_marks if isinstance(leaf, Tracer) else marks).put(leaf, mark)


def _padding_of(tiled: Tiled) -> Padded | None:
    if tiled.tiling not in _writers or not hasattr(tiled.storage, "shape"):
        return None
    shape, storage_shape = tiled.storage.shape, tiled.tiling.storage_shape  # type: ignore[union-attr]
    mark = storages[tiled.shape, storage_shape]
    lost = len(storage_shape) - len(shape)  # A scan takes the first dimension away, or adds one.
    if shape[max(-lost, 0) :] == storage_shape[max(lost, 0) :] and min(mark.dims) >= lost:
        return mark.moved(lambda dim: dim - lost)
    return None


def is_tiled(node: Any) -> bool:
    """Whether this is a `Tiled`, for a walk that takes one for a leaf."""
    return isinstance(node, Tiled)


def note_inputs(program: Any, inputs: Sequence[Any], arguments: Any) -> None:
    """Remember for `jax.eval_shape` which inputs of a traced program, from these arguments, have padding."""
    if storages:
        found = list(map(mark_of, inputs))
        if any(isinstance(each, jax.ShapeDtypeStruct) for each in inputs):  # These can carry no mark.
            nodes = filter(is_tiled, jax.tree.leaves(arguments, is_tiled))
            by_id = {id(tiled.storage): _padding_of(tiled) for tiled in nodes}
            found = [mark or by_id.get(id(each)) for mark, each in zip(found, inputs, strict=True)]
        _inputs[program] = found


def _result_shapes(stored: Callable[[Any], Any], traced: Any) -> Any:
    """Return what `jax.eval_shape` does, with the true shapes for padded results outside a `Tiled`."""
    result, program = stored(traced), traced.jaxpr
    inputs = _inputs.get(program, [])
    if not (any(inputs) or _closes_over_padding(program)) or not padded_sizes.wants_true_sizes(
        sys._getframe(1)
    ):
        return result
    nodes, structure = jax.tree.flatten(result, is_tiled)
    known = iter(_follow(program, inputs))
    for i, node in enumerate(nodes):
        mark = None if is_tiled(node) and node.storage is None else next(known)
        if isinstance(mark, Padded) and not is_tiled(node):
            nodes[i] = node.update(shape=padded_sizes.true_shape(node.shape, mark))
    return structure.unflatten(nodes)


def _closes_over_padding(program: Any) -> bool:
    return any(isinstance(marks.get(each), Padded) for each in jaxprs.constants(program))


def of_storage_shape(shape: Any) -> Padded | None:
    """Return what an array of this shape is, if it is the storage of a parameter."""
    return next((mark for (_, storage_shape), mark in storages.items() if storage_shape == shape), None)


def check(program: Any, arguments: Sequence[Any]) -> list[Any]:
    """Raise an error if a program would count padding. Return what is known of its results."""
    if not marks or _private.cuts_into_shards(program):
        return []
    found = list(map(marks.get, arguments))
    if all(mark is None for mark in found) and not _closes_over_padding(program):
        return []
    inputs = [_number(each) if mark is None else mark for mark, each in zip(found, arguments, strict=True)]
    if _followed.get(program, (None,))[0] != inputs:
        _followed[program] = inputs, _follow(program, inputs)
    return _followed[program][1]


def mark_results(program: Any, known: list[Any], arguments: Sequence[Any], results: Sequence[Any]) -> bool:
    """Mark a program's results, given what `check` found. Return whether its later calls need that too."""
    global _has_changed_padding
    if not storages:
        return False
    is_eager = _private.is_library_function(program)
    if not known:  # The same operation may be given storage next time.
        return is_eager and any(of_storage_shape(getattr(each, "shape", None)) for each in arguments)
    for result, mark in zip(results, known, strict=True):
        if (isinstance(mark, Padded | Total) and mark.of) or (is_eager and isinstance(mark, float)):
            marks.put(result, mark)
        if not (is_eager or _has_changed_padding) and isinstance(mark, Padded) and mark.fill != 0:
            _has_changed_padding = True  # As by noise. What was right on zeros has to be checked again.
            _private.forget_dispatches()
    return is_eager or _has_changed_padding


def _follow(program: Any, inputs: Sequence[Any]) -> list[Any]:
    jaxpr = getattr(program, "jaxpr", program)
    known = dict(zip(jaxpr.invars, inputs, strict=False))
    known.update(zip(jaxpr.constvars, map(marks.get, getattr(program, "consts", ())), strict=False))

    def read(atom: Any) -> Any:
        return (marks.get(atom.val) or _number(atom.val)) if isinstance(atom, Literal) else known.get(atom)

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if inner := _inner(equation.params):
            branches = [_call(program, equation, operands) for program in inner]
            results = list(map(_either, zip(*branches, strict=True)))
        else:
            results = padding_rules.apply(equation, operands)
        known.update(zip(equation.outvars, results, strict=False))
    return list(map(read, jaxpr.outvars))


def _number(value: Any) -> float | None:
    """Return a scalar that is on the host as a float."""
    is_real = isinstance(value, int | float) or (
        isinstance(value, np.ndarray | np.generic) and value.shape == () and value.dtype.kind in "biuf"
    )
    return float(value) if is_real else None


def _inner(params: Mapping[str, Any]) -> list[Any]:
    if "dimensions" in params:  # The function of a general reduction.
        return []
    names = ("jaxpr", "call_jaxpr", "body_jaxpr")
    return [*(params[name] for name in names if name in params), *params.get("branches", ())]


def _either(choices: Sequence[Any]) -> Any:
    """Return what is known of a result that comes from one of several branches."""
    padded = next((each for each in choices if isinstance(each, Padded)), None)
    if all(each == choices[0] for each in choices):
        return choices[0]
    if padded is None:
        return None
    fills = {each.fill if isinstance(each, Padded) else each for each in choices}
    return Padded(padded.of, padded.sizes, padded.fill if len(fills) == 1 else None)


def _call(program: Any, equation: Any, operands: list[Any]) -> list[Any]:
    jaxpr = getattr(program, "jaxpr", program)
    name, start = equation.primitive.name, len(operands) - len(jaxpr.invars)
    if start < 0 or name == "shard_map":  # Code for each device is written for shards, with their padding.
        like = {
            shape_of(v): e for v, e in zip(equation.invars, operands, strict=True) if isinstance(e, Padded)
        }
        return [like.get(shape_of(variable)) for variable in equation.outvars]
    if name in ("scan", "while"):  # A scalar there may change from turn to turn.
        pairs = zip(operands, equation.invars, strict=True)
        operands = [None if shape_of(variable) == () else each for each, variable in pairs]
    inputs = map(_fitted, operands[start:], equation.invars[start:], jaxpr.invars)
    results = _follow(program, list(inputs))
    if name in ("scan", "while"):
        results = [each if isinstance(each, Padded) else None for each in results]
    return list(map(_fitted, results, jaxpr.outvars, equation.outvars))


def _fitted(known: Any, old: Any, new: Any) -> Any:
    """Carry knowledge into or out of a program. A scan takes away the first dimension, and adds one."""
    if shape_of(old) == shape_of(new):
        return known
    if not isinstance(known, Padded):
        return None
    change = len(shape_of(new)) - len(shape_of(old))
    if change < 0 and 0 in known.dims:
        raise padding_rules.counted("a scan", known.of)
    return known.moved(lambda dim: dim + change)
