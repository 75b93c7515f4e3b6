"""What each operation of a JAX program does to the padding of a parameter.

An operation that is not known here is refused if it is given padding.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.core import Tracer

from distcore import ShardingError
from distcore_jax import _private
from distcore_jax.guards.marks import Marks

Shape = tuple[int, ...]
Sizes = tuple[tuple[int, int | None], ...]


class Padded(NamedTuple):
    """An array with padding."""

    of: Shape
    """The shape of its parameter."""
    sizes: Sizes
    """Each padded dimension with its true size, or with None if the padding is no longer at its end."""
    fill: float | None = 0.0
    """The value in the padding, if it is known."""
    is_positive: bool = False
    """Whether no element is below zero."""
    summed: int = 0
    """If it is a sum along another padded dimension, then of how many elements."""

    @property
    def dims(self) -> set[int]:
        return {dim for dim, _ in self.sizes}

    def moved(self, place: Callable[[int], int]) -> "Padded":
        """Return the same with each padded dimension in another place."""
        return self._replace(sizes=tuple(sorted((place(dim), size) for dim, size in self.sizes)))

    def scattered(self, ndim: int) -> "Padded":
        """Return the same with padding anywhere."""
        return self._replace(sizes=tuple((dim, None) for dim in range(ndim)))


class Total(NamedTuple):
    """A sum of `summed` elements. If they included padding, `of` is the shape of its parameter."""

    of: Shape | None
    summed: int


storages: dict[tuple[Shape, Shape], Padded] = {}
"""By the true and the stored shape of each padded parameter."""
marks: Marks[Padded | Total | float] = Marks()
"""What is known of concrete arrays. A number is the value of every element."""
traced_marks: Marks[Padded] = Marks(Tracer)
"""The traced leaves of `Tiled`s. Whether another tracer has padding shows only in the finished program."""

CARRYING = frozenset(
    """convert_element_type copy copy_p device_put layout_constraint mesh_cast name optimization_barrier
    reduce_precision reshard sharding_constraint stop_gradient""".split()  # noqa: SIM905
)
"""Each result is the operand in its place."""
_UNIFORM = "one unknown value throughout"
_RESHAPING = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})
_OF_NUMPY = """abs ceil cos cosh exp exp2 expm1 floor log log1p sign sin sinh sqrt square tan tanh cbrt
    real imag conj round""".split()  # noqa: SIM905
_OF_PYTHON = "add sub mul neg pow eq ne lt le gt ge".split()  # noqa: SIM905
_UNPREDICTED = """bitcast_convert_type complex erf erf_inv erfc integer_pow lgamma logistic nextafter rem
    rsqrt select_n shift_left shift_right_arithmetic shift_right_logical""".split()  # noqa: SIM905
_ELEMENTWISE: dict[str, Callable[..., Any] | None] = {
    **{name: getattr(np, name) for name in _OF_NUMPY},
    **{name: getattr(operator, name) for name in _OF_PYTHON},
    **{name: getattr(np, f"logical_{name}") for name in ("and", "or", "not", "xor")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "atan2", "asinh", "atanh")},
    **dict.fromkeys(_UNPREDICTED),
    "add_any": operator.add,
    "div": operator.truediv,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, value, high: np.clip(value, low, high),
    "is_finite": np.isfinite,
}
_REDUCTIONS = {
    "reduce_sum": ("a sum", 0),
    "reduce_prod": ("a product", 1),
    "reduce_or": ("a test of any element", 0),
    "reduce_and": ("a test of all elements", 1),
    "reduce_max": ("a maximum", None),
    "reduce_min": ("a minimum", None),
}
"""What each is called, and the value that makes no difference to it."""


def mark_of(array: Any) -> Padded | None:
    """Return the padding that an array, traced or not, is known to have."""
    if not isinstance(array, Tracer):
        return mark if isinstance(mark := marks.get(array), Padded) else None
    inner = _private.innermost(array)
    is_same = inner is not array and hasattr(inner, "aval") and inner.aval.shape == array.aval.shape
    return traced_marks.get(array) or (mark_of(inner) if is_same else None)


def may_be_padded(shape: Shape) -> bool:
    """Whether an array of this shape could come from a padded leaf. Any vector could hold flattened ones."""
    padded = (stored[dim] for (_, stored), mark in storages.items() for dim in mark.dims)
    return len(shape) == 1 or any(size % each == 0 for each in padded for size in shape)


def shape_of(variable: Any) -> Any:
    """Return the shape of a program's variable, if it is an array."""
    return getattr(variable.aval, "shape", None)


def counted(what: str, shape: Shape) -> ShardingError:
    """Return the error for an operation whose result would depend on padding."""
    return ShardingError(
        f"A parameter of shape {shape} does not divide, so it is stored with padding, which {what} here "
        "would count. For a penalty or a statistic, start with rt.untile(...). For an optimizer, pass the "
        "Optax transformation to rt.distribute as optimizer=, and use the one that it returns."
    )


def unknown_size(shape: Shape) -> ShardingError:
    """Return the error for a size that would include padding."""
    return ShardingError(
        f"A parameter of shape {shape} does not divide, so it is stored with padding. The program asks for "
        "the shape or size of an array that has this padding, and would count it. Ask the parameter's own "
        "leaf, or start with rt.untile(...). For an optimizer, pass the Optax transformation to "
        "rt.distribute as optimizer=, and use the one that it returns."
    )


def apply(equation: Any, operands: list[Any]) -> list[Any]:
    """Return what is known of an operation's results: a mark, the value of every element, or None."""
    name = equation.primitive.name
    if name in CARRYING or name.startswith("debug_"):
        return operands
    if name == "padded_like":
        mark, fill = operands[1], equation.params["fill"]
        return [Padded(mark.of, mark.sizes, fill) if isinstance(mark, Padded) else operands[0]]
    if name == "size_read":
        if isinstance(operands[0], Padded):
            raise unknown_size(operands[0].of)
        return []
    _refuse_a_mean(name, operands)
    padded = next((each for each in operands if isinstance(each, Padded)), None)
    if padded is None:
        return [_without_padding(equation, operands)]
    if name in _ELEMENTWISE:
        return [_elementwise(equation, operands, padded)]
    if name in _REDUCTIONS:
        return [_reduce(equation, padded)]
    if name in _RESHAPING:
        return [_reshape(equation, padded)]
    if name in _OTHERS and (results := _OTHERS[name](equation, operands, padded)):
        return results
    raise counted(f"the operation {name}", padded.of)


def _refuse_a_mean(name: str, operands: list[Any]) -> None:
    total = next((each for each in operands if isinstance(each, Padded | Total) and each.summed), None)
    factor = next((each for each in operands if isinstance(each, float)), None)
    if not (total and total.of and factor and name in ("div", "mul")):
        return
    if math.isclose(factor if name == "div" else 1 / factor, total.summed, rel_tol=1e-7):
        raise counted("a mean", total.of)


def _without_padding(equation: Any, operands: list[Any]) -> Any:
    name, totals = equation.primitive.name, [each for each in operands if isinstance(each, Total)]
    if name in _RESHAPING:
        is_single = operands[0] is None and math.prod(shape_of(equation.invars[0])) == 1
        return _UNIFORM if is_single else operands[0]
    if name == "pad":  # As in the gradient of reading a parameter, or one layer of a stack.
        shapes = shape_of(equation.invars[0]), shape_of(equation.outvars[0])
        for (true, stored), mark in storages.items():
            lost = len(true) - len(shapes[0])
            if lost >= 0 and (true[lost:], stored[lost:]) == shapes and true[:lost] == stored[:lost]:
                return mark.moved(lambda dim, lost=lost: dim - lost)  # type: ignore[misc]
    if name == "reduce_sum":
        return Total(None, math.prod(shape_of(equation.invars[0])[axis] for axis in equation.params["axes"]))
    if name == "add" and totals:
        return Total(next((each.of for each in totals if each.of), None), sum(t.summed for t in totals))
    return _value(equation, operands) if name in _ELEMENTWISE else None


def _value(equation: Any, operands: Sequence[Any]) -> float | None:
    """Return the result of an elementwise operation on values, of which some may be unknown."""
    name = equation.primitive.name
    values = [each if isinstance(each, float) else None for each in operands]
    if name == "select_n":
        choices = set(values[1:] if values[0] is None else [values[1 + int(values[0])]])
        return choices.pop() if len(choices) == 1 else None
    if name == "integer_pow":
        name, values = "pow", [values[0], float(equation.params["y"])]
    if None in values:
        factors = {"mul": values, "and": values, "div": values[:1], "pow": values[:1]}.get(name, ())
        return 0.0 if 0.0 in factors else None
    if (function := _ELEMENTWISE[name]) is None:
        return None
    with np.errstate(all="ignore"):
        return float(function(*map(np.float64, values)))


def _elementwise(equation: Any, operands: list[Any], padded: Padded) -> Padded:
    name, marks = equation.primitive.name, [each for each in operands if isinstance(each, Padded)]
    sizes = {dim: size for mark in marks for dim, size in mark.sizes}
    fills = [
        (each.fill if each.dims == set(sizes) else None) if isinstance(each, Padded) else each
        for each in operands
    ]
    if name in ("max", "min", "clamp"):  # A bound that is only known later, as in clipping, leaves zeros.
        pairs = zip(fills, equation.invars, strict=True)
        fills = [0.0 if shape_of(v) == () and not isinstance(each, float) else each for each, v in pairs]
    if name == "select_n" and (fills[0] is _UNIFORM or shape_of(equation.invars[0]) == ()):
        fills = [None, *(mark.fill for mark in marks)]  # A stand-in for the whole array, as in a safe norm.
    fill = _value(equation, fills)
    if name == "mul" and set(sizes) == {dim for mark in marks if mark.fill == 0 for dim in mark.dims}:
        fill = 0.0
    is_square = name in ("abs", "square") or equation.params.get("y") == 2
    is_square |= name == "mul" and equation.invars[0] is equation.invars[1]
    return Padded(padded.of, tuple(sorted(sizes.items())), fill, is_square)


def _reduce(equation: Any, padded: Padded) -> Any:
    name, axes, shape = equation.primitive.name, equation.params["axes"], shape_of(equation.invars[0])
    what, neutral = _REDUCTIONS[name]
    rest = padded._replace(sizes=tuple(entry for entry in padded.sizes if entry[0] not in axes))
    rest = rest.moved(lambda dim: dim - sum(axis < dim for axis in axes))
    if padded.dims.isdisjoint(axes):
        return rest if neutral in (None, padded.fill) else rest._replace(fill=None)
    if name == "reduce_max" and padded.is_positive:
        neutral = 0
    if neutral is None or padded.fill != neutral:
        raise counted(what, padded.of)
    summed = math.prod(shape[axis] for axis in axes) if name == "reduce_sum" else 0
    return rest._replace(summed=summed) if rest.sizes else Total(padded.of, summed) if summed else None


def _reshape(equation: Any, padded: Padded) -> Padded:
    name, old, new = equation.primitive.name, shape_of(equation.invars[0]), shape_of(equation.outvars[0])
    if name == "transpose":
        return padded.moved(equation.params["permutation"].index)
    if name == "broadcast_in_dim":
        return padded.moved(equation.params["broadcast_dimensions"].__getitem__)
    # A dimension stays itself if as many elements come before it.
    places = {(math.prod(new[:dim]), size): dim for dim, size in enumerate(new)}
    found = {dim: places.get((math.prod(old[:dim]), old[dim])) for dim in padded.dims}
    if any(size is None for _, size in padded.sizes):  # As when a flat vector is taken apart again.
        mark = next((mark for (_, stored), mark in storages.items() if stored == new), None)
        return mark._replace(fill=padded.fill) if mark else padded.scattered(len(new))
    if None not in found.values():
        return padded.moved(found.__getitem__)  # type: ignore[arg-type]
    # Dimensions may be merged. Cutting them anew would put other elements together than on one device.
    if not {before for before, _ in places} <= {math.prod(old[:dim]) for dim in range(len(old) + 1)}:
        raise counted("a reshape", padded.of)
    return padded.scattered(len(new))


def _slice(equation: Any, operands: list[Any], padded: Padded) -> list[Any]:
    old, new = shape_of(equation.invars[0]), shape_of(equation.outvars[0])
    if not isinstance(operands[0], Padded):
        return []
    limits = equation.params.get("limit_indices") or [
        start + size if isinstance(start, float) else math.inf
        for start, size in zip(operands[1:], new, strict=True)
    ]
    if any(new[dim] != old[dim] and (size is None or limits[dim] > size) for dim, size in padded.sizes):
        return []
    sizes = tuple((dim, size) for dim, size in padded.sizes if new[dim] == old[dim])
    return [padded._replace(sizes=sizes) if sizes else None]


def _gather(equation: Any, operands: list[Any], padded: Padded) -> list[Any]:
    """Only the dimensions without padding may be indexed."""
    numbers, old = equation.params["dimension_numbers"], shape_of(equation.invars[0])
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [dim for dim in range(len(old)) if dim not in dropped]
    is_whole = all(dim in kept and equation.params["slice_sizes"][dim] == old[dim] for dim in padded.dims)
    if isinstance(operands[1], Padded) or not is_whole:
        return []
    return [padded.moved(lambda dim: numbers.offset_dims[kept.index(dim)])]


def _concatenate(equation: Any, operands: list[Any], padded: Padded) -> list[Any]:
    marks = [each for each in operands if isinstance(each, Padded)]
    fill = padded.fill if all(mark.fill == padded.fill for mark in marks) else None
    joined = Padded(padded.of, padded.sizes, fill, all(getattr(e, "is_positive", False) for e in operands))
    is_stack = equation.params["dimension"] not in padded.dims
    is_stack &= all(isinstance(each, Padded) and each.sizes == padded.sizes for each in operands)
    return [joined if is_stack else joined.scattered(len(shape_of(equation.outvars[0])))]


def _split(equation: Any, operands: list[Any], padded: Padded) -> list[Any]:
    if equation.params["axis"] not in padded.dims:
        return [padded] * len(equation.outvars)
    stored = {math.prod(shape) for _, shape in storages}
    pieces = [padded if math.prod(shape_of(each)) in stored else None for each in equation.outvars]
    return pieces if padded.sizes == ((0, None),) and any(pieces) else []


def _product(equation: Any, operands: list[Any], padded: Padded) -> list[Any]:
    """Zeros add nothing to a contraction. The result has the batch dimensions, then each operand's others."""
    contracted, batch = equation.params["dimension_numbers"]
    sizes: dict[int, int | None] = {}
    needed: set[int] = set()
    harmless: set[int] = set()
    zeros, start = True, len(batch[0])
    for side, (mark, variable) in enumerate(zip(operands, equation.invars, strict=True)):
        free = [dim for dim in range(len(shape_of(variable))) if dim not in (*contracted[side], *batch[side])]
        for dim, size in mark.sizes if isinstance(mark, Padded) else ():
            if dim in contracted[side]:
                (harmless if mark.fill == 0 else needed).add(list(contracted[side]).index(dim))
            else:
                sizes[start + free.index(dim) if dim in free else list(batch[side]).index(dim)] = size
                zeros &= mark.fill == 0
        start += len(free)
    if needed - harmless:
        return []
    return [Padded(padded.of, tuple(sorted(sizes.items())), 0.0 if zeros else None) if sizes else None]


_OTHERS: dict[str, Callable[[Any, list[Any], Padded], list[Any]]] = {
    "slice": _slice,
    "dynamic_slice": _slice,
    "gather": _gather,
    "concatenate": _concatenate,
    "split": _split,
    "dot_general": _product,
}
"""Each returns no results if the operation would count padding."""
