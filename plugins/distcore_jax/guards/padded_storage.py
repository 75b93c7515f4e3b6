"""Refusing arithmetic that would count the padding of a parameter whose size does not divide.

The pytree leaves of such a parameter are its storage, padded with zeros. Elementwise updates and norms are
right on that. A mean, a minimum or a sum of something that is not zero there is not, so each program that is
given such storage is searched for them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from distcore.errors import ShardingError
from distcore_jax.guards.marks import Marks


class Padded(NamedTuple):
    """An array with padding."""

    of: tuple[int, ...]
    """The shape of its parameter."""
    dims: frozenset[int]
    is_zero: bool = True
    """In the padding."""
    is_positive: bool = False
    """Whether no element is below zero."""


class Total(NamedTuple):
    """A sum over so many `elements`, of which some were padding."""

    of: tuple[int, ...]
    elements: int


marks: Marks[Padded | Total] = Marks()
stored: dict[Any, Padded] = {}
"""By the tiling of each padded parameter."""
_shapes: dict[tuple[tuple[int, ...], tuple[int, ...]], Padded] = {}

_CARRYING = frozenset({"convert_element_type", "copy", "sharding_constraint", "stop_gradient"})
_RESHAPING = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})
_KEEPING_ZERO = _CARRYING | {
    *("abs", "neg", "sign", "square", "sqrt", "integer_pow", "pow", "tanh", "sin", "log1p", "expm1", "round"),
    *("real", "conj", "select_n", "clamp", "div", "mul"),
}
_ADDING = frozenset({"add", "add_any", "sub"})
_LOSING_ZERO = frozenset({"exp", "log", "cos", "logistic", "rsqrt"})


def add(tiling: Any) -> None:
    """Watch the storage of parameters with this tiling from now on."""
    if tiling.is_padded:
        dims = frozenset(dim for dim, size in enumerate(tiling.shape) if size != tiling.storage_shape[dim])
        stored[tiling] = _shapes[tiling.shape, tiling.storage_shape] = Padded(tiling.shape, dims)


def of_storage_shape(shape: Any) -> Padded | None:
    """Return what an array of this shape is, if it is the storage of a parameter."""
    return next((mark for (_, storage_shape), mark in _shapes.items() if storage_shape == shape), None)


def follow(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    """Return what is known of a program's results, given that of its inputs: a mark, a number or None."""
    known = {variable: each for variable, each in zip(jaxpr.invars, inputs, strict=False) if each is not None}

    def read(variable: Any) -> Any:
        return number(variable.val) if isinstance(variable, Literal) else known.get(variable)

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if inner := _inner(equation.params):
            for program in inner:
                results = _call(program, equation, operands)
        else:
            results = [_apply(equation, operands)] if equation.outvars else []
        known.update((variable, each) for variable, each in zip(equation.outvars, results, strict=False))
    return list(map(read, jaxpr.outvars))


def number(value: Any) -> float | None:
    """Return a scalar that is on the host as a float."""
    is_real = isinstance(value, int | float) or (
        isinstance(value, np.ndarray | np.generic) and value.shape == () and value.dtype.kind in "iuf"
    )
    return float(value) if is_real else None


def _inner(params: Mapping[str, Any]) -> list[Any]:
    names = ("jaxpr", "call_jaxpr", "body_jaxpr")
    found = [*(params[name] for name in names if name in params), *params.get("branches", ())]
    return [getattr(each, "jaxpr", each) for each in found]


def _call(program: Any, equation: Any, operands: list[Any]) -> list[Any]:
    def fitting(values: Sequence[Any], ours: Sequence[Any], theirs: Sequence[Any]) -> list[Any]:
        triples = zip(values, ours, theirs, strict=False)
        return [each if _shape(left) == _shape(right) else None for each, left, right in triples]

    start = len(operands) - len(program.invars)
    if start < 0 or equation.primitive.name == "shard_map":
        return []
    if equation.primitive.name in ("scan", "while"):  # A number there may change from turn to turn.
        operands = [None if isinstance(each, float) else each for each in operands]
    results = follow(program, fitting(operands[start:], equation.invars[start:], program.invars))
    return fitting(results, equation.outvars, program.outvars)


def _shape(variable: Any) -> Any:
    return getattr(variable.aval, "shape", None)


def _apply(equation: Any, operands: list[Any]) -> Any:
    name, first = equation.primitive.name, operands[0] if operands else None
    if name == "pad":  # As in the gradient of reading a parameter.
        return _shapes.get((_shape(equation.invars[0]), _shape(equation.outvars[0])))
    padded = next((each for each in operands if isinstance(each, Padded)), None)
    if padded is None:
        return _without_padding(name, operands)
    if name in ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod"):
        return _reduce(name, padded, _shape(equation.invars[0]), equation.params["axes"])
    if name in _RESHAPING:
        return padded._replace(dims=frozenset(range(len(_shape(equation.outvars[0])))))
    pairs = list(zip(operands, equation.invars, strict=True))
    zeros = [each.is_zero for each in operands if isinstance(each, Padded)]
    if name in _KEEPING_ZERO:
        is_zero = any(zeros) if name == "mul" else all(zeros)
        if name in ("div", "pow"):
            is_zero = (not isinstance(first, Padded) and _shape(equation.invars[0]) != ()) or getattr(
                first, "is_zero", False
            )
        is_square = name in ("abs", "square") or equation.params.get("y") == 2
        return padded._replace(
            is_zero=is_zero, is_positive=is_square or (name in _CARRYING and padded.is_positive)
        )
    if name in _ADDING:
        shifts = any(_shape(variable) == () and each != 0 for each, variable in pairs)
        return Padded(padded.of, padded.dims, all(zeros) and not shifts)
    if name in ("max", "min"):
        sign = 1 if name == "max" else -1
        moves = any(isinstance(each, float) and sign * each > 0 for each in operands)
        return Padded(padded.of, padded.dims, all(zeros) and not moves)
    return Padded(padded.of, padded.dims, False) if name in _LOSING_ZERO else None


def _without_padding(name: str, operands: list[Any]) -> Any:
    if name in _CARRYING or name in _RESHAPING:
        return operands[0]
    totals = [each for each in operands if isinstance(each, Total)]
    numbers = [each for each in operands if isinstance(each, float)]
    if name == "sub" and len(numbers) == 2:
        return numbers[0] - numbers[1]
    if totals and numbers and numbers[0] and name in ("div", "mul"):
        divisor = numbers[0] if name == "div" else 1 / numbers[0]
        if math.isclose(divisor, totals[0].elements, rel_tol=1e-7):
            raise _counted("a mean", totals[0].of)
    return None


def _reduce(name: str, padded: Padded, shape: tuple[int, ...], axes: Sequence[int]) -> Any:
    if padded.dims.isdisjoint(axes):
        return padded._replace(dims=frozenset(dim - sum(axis < dim for axis in axes) for dim in padded.dims))
    if padded.is_zero and name == "reduce_sum":
        return Total(padded.of, math.prod(shape[axis] for axis in axes))
    if padded.is_zero and padded.is_positive and name == "reduce_max":
        return None
    raise _counted(
        {"sum": "a sum", "max": "a maximum", "min": "a minimum"}.get(name[7:], "a product"), padded.of
    )


def _counted(what: str, shape: tuple[int, ...]) -> ShardingError:
    return ShardingError(
        f"A parameter of shape {shape} does not divide, so it is stored with padding, which {what} here "
        "would count. For a penalty or a statistic, start with rt.untile(...). For an optimizer, pass the "
        "Optax transformation to rt.distribute as optimizer=, and use the one that it returns."
    )
