"""Showing the core how values flow through per-device code, and the labels that it puts on them."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from distcore.backend import Flow
from distcore_jax import _private

_CALLS = ("checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2")
_MAKING_EQUAL = ("all_gather", "all_gather_invariant", "pmax", "pmin", "psum", "psum_invariant")

_label = Primitive("label")
_label.def_impl(lambda value, *, name: value)
_label.def_abstract_eval(lambda value, *, name: value)
ad.deflinear2(_label, lambda cotangent, value, *, name: [cotangent])
batching.defvectorized(_label)
mlir.register_lowering(_label, lambda context, value, *, name: [value])

Place = tuple[int, ...]
"""Which call of an inner function a variable belongs to. JAX uses one jaxpr for many."""


def label(tensor: jax.Array, name: str) -> jax.Array:
    """See `Region.label`."""
    return _label.bind(tensor, name=name) if isinstance(tensor, jax.Array) else tensor


def read(results: Sequence[jax.Array], axes: Sequence[str]) -> tuple[list[Hashable], list[Flow]]:
    """See `Region.dataflow`. `axes` are those of the mesh."""
    atoms, equations = _private.recorded_so_far(results)
    return _keys((), atoms), list(_flows((), equations, axes))


def _keys(place: Place, atoms: Sequence[Any]) -> list[Hashable]:
    return [None if isinstance(atom, Literal) else (place, atom) for atom in atoms]


def _flows(place: Place, equations: Sequence[JaxprEqn], axes: Sequence[str]) -> Iterator[Flow]:
    for number, equation in enumerate(equations):
        inputs, outputs = _keys(place, equation.invars), _keys(place, equation.outvars)
        name, params, whole = equation.primitive.name, equation.params, (place, number)
        inner = list(jaxprs_in_params(params))
        ends = {}
        for index, jaxpr in enumerate(inner):
            within = (*place, number, index)
            ends[jaxpr] = _keys(within, jaxpr.invars), _keys(within, jaxpr.outvars)
            yield from _flows(within, jaxpr.eqns, axes)
        references = [(place, x) for x in equation.invars if isinstance(x.aval, jax.ref.AbstractRef)]
        if references or not (name in ("cond", "scan", "while") or (name in _CALLS and len(inner) == 1)):
            # Any result may come from any input, and from anything that is computed inside.
            inside = [key for starts, _ in ends.values() for key in starts]
            sources = [*inputs, *inside, *(key for _, results in ends.values() for key in results)]
            targets = [*outputs, *inside, *(references if name != "get" else ())]
            differs, equal = (axes, ()) if references and inner else _effect(equation, axes)
            yield Flow(sources, [whole], differs, equal)
            yield Flow([whole], targets, label=params["name"] if equation.primitive is _label else "")
        elif name == "while":
            (tested, verdict), (taken, given) = (
                ends[_opened(params[k])] for k in ("cond_jaxpr", "body_jaxpr")
            )
            first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            yield from Flow.paired([*inputs[second:], *given], outputs * 2)
            yield from Flow.paired(
                [*inputs[:first], *outputs, *inputs[first:second], *outputs], tested + taken
            )
            yield Flow(verdict, outputs)
        else:
            for taken, given in ends.values():
                yield from Flow.paired([*inputs[name == "cond" :], *given], taken + outputs)
                if name == "scan":
                    fixed, carried = _private.scan_sizes(equation)
                    carry = taken[fixed : fixed + carried]
                    yield from Flow.paired([*given[:carried], *carry], carry + outputs[:carried])
            if name == "cond":
                yield Flow(inputs[:1], outputs)


def _effect(equation: JaxprEqn, axes: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Return the axes along which an operation may make values differ, and those along which it ends that."""
    name, params = equation.primitive.name, equation.params
    if name in ("buffer_callback", "io_callback", "linear_map"):  # What they do is hidden.
        return axes, ()
    named = [axis for axis in jax.tree.leaves(params.get("axis_name", params.get("axes"))) if axis in axes]
    return ((), named) if name in _MAKING_EQUAL and not params.get("axis_index_groups") else (named, ())


def _opened(program: Any) -> Any:
    return getattr(program, "jaxpr", program)
