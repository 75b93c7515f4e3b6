"""Telling whether XLA runs a program's calls of the shared-memory kernel in the same order on all ranks.

It orders only the start of a loop or a branch. If one has a call inside, a later call beside it may come
between any two of its turns, and between other ones on each rank. A traced function may be used again
anywhere, so the question waits until the whole program is lowered.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import mlir

from distcore_jax import _private

_CONTROL_FLOW = ("cond", "scan", "while")
_keeps_order = Primitive("keeps_order")
_CALLS = (_keeps_order.name, "linear_map")
"""A linear map shows what it holds only as it is lowered."""


def keeps_order() -> jax.Array:
    """Return that as a constant of the compiled program. Each call of the kernel branches on it."""
    return _keeps_order.bind()


def _calls(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the calls of the kernel, and the outermost loops and branches that hold any."""
    for equation in jaxpr.eqns:
        inner = (call for part in jaxprs_in_params(equation.params) for call in _calls(part))
        if equation.primitive.name in _CALLS:
            yield equation
        elif equation.primitive.name not in _CONTROL_FLOW:
            yield from inner
        elif next(inner, None) is not None:
            yield equation


def _is_ordered(jaxpr: Jaxpr) -> bool:
    calls = list(_calls(jaxpr))
    if not any(call.primitive.name in _CONTROL_FLOW for call in calls):
        return True
    return len(calls) == 1 and all(map(_is_ordered, jaxprs_in_params(calls[0].params)))


def _answer(context: Any) -> list[Any]:
    program = _private.program_being_lowered()
    return [mlir.ir_constant(np.array(program is not None and _is_ordered(program)))]


_keeps_order.def_impl(lambda: np.False_)
_keeps_order.def_abstract_eval(lambda: jax.core.ShapedArray((), np.bool_))
mlir.register_lowering(_keeps_order, _answer)
