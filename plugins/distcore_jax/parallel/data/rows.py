"""Evaluating a function on one shard of a batch, where that provably gives the answer for the whole batch.

The function is traced twice: `whole` on the global batch and `part` on a shard. A value *has rows* in the
dimension in which its two shapes differ. Every operation on such values must treat the rows independently,
or add them up, and then the shards add up their sums. Constants come from `whole`, so that a division by
the size of the batch stays right.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from distcore.tensors import ITEM_SIZES
from distcore_jax import _private

_INDEPENDENT = frozenset(
    """abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh broadcast_in_dim cbrt ceil
    clamp convert_element_type copy cos cosh digamma div dot_general eq erf erf_inv erfc exp exp2 expm1
    floor ge gt integer_pow is_finite le lgamma log log1p logistic lt max min mul name ne neg not or pow
    reduce_and reduce_max reduce_min reduce_or reduce_precision reduce_prod reduce_sum rem round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square squeeze
    stack stop_gradient sub tan tanh transpose unstack xor""".split()  # noqa: SIM905
)
"""Operations that cannot mix rows and still have rows in their result."""
_ALONG = dict.fromkeys(("concatenate", "iota", "sort"), "dimension") | dict.fromkeys(
    ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "split", "top_k"), "axis"
)
"""Operations that mix elements along one dimension, with the parameter that names it."""
_NESTED = frozenset(("checkpoint", "remat2", "cond", "custom_jvp_call", "jit", "scan", "while"))
_OPAQUE = frozenset(("custom_vjp_call", "custom_partitioning", "shard_map", "sharding_constraint"))
"""A custom gradient need not be linear, and the others speak of the whole mesh."""
_VARYING_PARAMETERS = frozenset(("limit_indices", "new_sizes", "shape", "slice_sizes"))


class Inseparable(Exception):
    """Why a function has to see the whole batch."""


def row_dim(whole: Any, part: Any, shards: int) -> int | None:
    """Return the dimension in which a value has rows, given its variable in both traces."""
    big, small = whole.aval.shape, part.aval.shape
    if len(big) == len(small) and whole.aval.dtype == part.aval.dtype:
        dims = [dim for dim in range(len(big)) if big[dim] != small[dim]]
        if not dims:
            return None
        if len(dims) == 1 and big[dims[0]] == small[dims[0]] * shards:
            return dims[0]
    raise Inseparable(f"a value of shape {big} does not split by rows")


def check(whole: ClosedJaxpr, part: ClosedJaxpr, shards: int) -> None:
    """Raise `Inseparable` unless `evaluate` gives this shard's share of what `whole` gives."""
    if whole.effects:
        raise Inseparable("it has side effects")
    _check(whole.jaxpr, part.jaxpr, shards, [False] * len(whole.jaxpr.invars), inlined=True)


def evaluate(
    whole: Jaxpr, part: Jaxpr, values: Sequence[Any], add_up: Callable[[Any], Any], shards: int
) -> list[Any]:
    """Run a checked function on its constants and one shard's arguments. `add_up` sums over the shards."""
    whole, part = _without_reshards(whole), _without_reshards(part)
    known = dict(zip([*whole.constvars, *whole.invars], values, strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [each.val if isinstance(each, Literal) else known[each] for each in variables]

    for big, small in zip(whole.eqns, part.eqns, strict=True):
        operands = read(big.invars)
        if big.primitive.name == "jit":
            inner = big.params["jaxpr"]
            operands = [*inner.consts, *operands]
            results = evaluate(inner.jaxpr, small.params["jaxpr"].jaxpr, operands, add_up, shards)
        else:
            results = _private.apply_equation(small, operands)
            if _sums_rows(big, small, shards):
                results = [add_up(results[0])]
        known.update(zip(big.outvars, results, strict=True))
    return read(whole.outvars)


def _check(whole: Jaxpr, part: Jaxpr, shards: int, from_sums: list[bool], *, inlined: bool) -> list[bool]:
    """Compare two traces. Take and return which inputs and outputs depend on a sum over rows.

    `evaluate` steps through what is `inlined`. The rest runs as in `part`, constants included.
    """
    whole, part = _without_reshards(whole), _without_reshards(part)
    twins: dict[Any, Any] = {}
    summed = {variable for variable, flag in zip(whole.invars, from_sums, strict=True) if flag}

    def define(bigs: Sequence[Any], smalls: Sequence[Any]) -> list[int | None]:
        _require(len(bigs) == len(smalls))
        twins.update(zip(bigs, smalls, strict=True))
        return [row_dim(big, small, shards) for big, small in zip(bigs, smalls, strict=True)]

    def use(bigs: Sequence[Any], smalls: Sequence[Any]) -> list[bool]:
        _require(len(bigs) == len(smalls))
        for big, small in zip(bigs, smalls, strict=True):
            if isinstance(big, Literal):
                _require(isinstance(small, Literal) and row_dim(big, small, shards) is None)
                _require(inlined or _equal(big.val, small.val))
            else:
                _require(twins[big] is small)
        return [not isinstance(big, Literal) and big in summed for big in bigs]

    _require(all(dim is None for dim in define(whole.constvars, part.constvars)))
    _require(len(whole.eqns) == len(part.eqns))
    define(whole.invars, part.invars)
    for big, small in zip(whole.eqns, part.eqns, strict=True):
        name = big.primitive.name
        _require(big.primitive is small.primitive)
        flags = use(big.invars, small.invars)
        outputs = define(big.outvars, small.outvars)
        if name == "jit" and inlined:
            inner = big.params["jaxpr"].jaxpr, small.params["jaxpr"].jaxpr
            flags = _check(*inner, shards, flags, inlined=True)
        elif inlined and _sums_rows(big, small, shards):
            _require(big.params["axes"] == small.params["axes"])
            if big.outvars[0].aval.dtype.name not in ITEM_SIZES:
                raise Inseparable(f"it sums {big.outvars[0].aval.dtype} values over the batch")
            flags = [True]
        else:
            # The gradient of such a sum would differ between shards, and need a sum of its own.
            if any(flags) and any(dim is not None for dim in outputs):
                raise Inseparable("it feeds a sum over the batch back into the rows")
            _check_operation(big, small, shards, outputs)
            flags = [any(flags)] * len(outputs)
        summed.update(variable for variable, flag in zip(big.outvars, flags, strict=True) if flag)
    return use(whole.outvars, part.outvars)


def _check_operation(big: JaxprEqn, small: JaxprEqn, shards: int, outputs: list[int | None]) -> None:
    name = big.primitive.name
    if name in _OPAQUE:
        raise Inseparable(f"it uses {name}")
    inputs = [row_dim(*pair, shards) for pair in zip(big.invars, small.invars, strict=True)]
    has_rows = any(dim is not None for dim in inputs + outputs)
    if has_rows and name not in _NESTED and (None in outputs or not _keeps_rows(big, inputs, outputs[0])):
        raise Inseparable(f"its {name} may work across the rows of the batch")
    for key, value in big.params.items():
        if not (has_rows and key in _VARYING_PARAMETERS) and "sharding" not in key and key != "ctx_mesh":
            _require(_equal(value, small.params[key]))
    for pair in zip(jaxprs_in_params(big.params), jaxprs_in_params(small.params), strict=True):
        _check(*pair, shards, [False] * len(pair[0].invars), inlined=False)


def _keeps_rows(equation: JaxprEqn, inputs: list[int | None], output: Any) -> bool:
    """Whether each row of the result, which has rows in dimension `output`, comes from that row alone."""
    name, params = equation.primitive.name, equation.params
    if name in _INDEPENDENT:
        return True
    if name in _ALONG:
        return bool(params[_ALONG[name]] != output)
    if name == "gather" and inputs[0] is None:
        return True
    if not inputs or (dim := inputs[0]) is None:
        return False
    before, after = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    if name == "reshape":
        return params["dimensions"] is None and math.prod(before[:dim]) == math.prod(after[:output])
    if before[dim] != after[output]:
        return False
    match name:
        case "slice" | "dynamic_slice":
            return True
        case "rev":
            return dim not in params["dimensions"]
        case "pad":
            return not any(params["padding_config"][dim])
        case "gather":
            batched = dim in params["dimension_numbers"].operand_batching_dims
            return batched or (inputs[1] is None and params["slice_sizes"][dim] == before[dim])
        case "conv_general_dilated":
            return dim == params["dimension_numbers"].lhs_spec[0] and params["batch_group_count"] == 1
        case "reduce_window_max" | "reduce_window_min" | "reduce_window_sum":
            return params["window_dimensions"][dim] == 1 and not any(params["padding"][dim])
    return False


def _without_reshards(jaxpr: Jaxpr) -> Jaxpr:
    """Drop changes of layout and notes on padding, which a trace on a shard may lack."""
    sources: dict[Any, Any] = {}

    def resolve(variables: Sequence[Any]) -> list[Any]:
        return [each if isinstance(each, Literal) else sources.get(each, each) for each in variables]

    equations = []
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("reshard", "padded_like", "size_read"):
            sources.update(zip(equation.outvars, resolve(equation.invars), strict=False))
        else:
            equations.append(equation.replace(invars=resolve(equation.invars)))
    return jaxpr.replace(eqns=equations, outvars=resolve(jaxpr.outvars))


def _sums_rows(big: JaxprEqn, small: JaxprEqn, shards: int) -> bool:
    if big.primitive.name != "reduce_sum":
        return False
    return row_dim(big.invars[0], small.invars[0], shards) in big.params["axes"]


def _equal(big: Any, small: Any) -> bool:
    """Compare two constants or parameters, apart from the code in them."""
    if big is small or isinstance(big, Jaxpr) or callable(big) or hasattr(big, "call_wrapped"):
        return True
    if isinstance(big, ClosedJaxpr):
        return _equal(big.consts, small.consts)
    if isinstance(big, tuple | list):
        return isinstance(small, tuple | list) and len(big) == len(small) and all(map(_equal, big, small))
    if hasattr(big, "shape") or isinstance(big, float):
        return bool(np.array_equal(big, small, equal_nan=True))
    return bool(big == small)


def _require(same: bool) -> None:
    if not same:
        raise Inseparable("its steps depend on the size of the batch")
