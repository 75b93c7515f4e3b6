"""Recording and reading jaxprs, which are JAX's traced programs."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from distcore_jax.models import structure

_constants: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def record(function: Callable[..., Any], *args: Any) -> tuple[ClosedJaxpr, Callable[[Sequence[Any]], Any]]:
    """Return the program for the result's arrays, and a function that builds the result around any."""
    parts: list[Any] = []

    def arrays_only(*args: Any) -> list[Any]:
        leaves, rebuild = structure.flatten(function(*args))
        places = [i for i, leaf in enumerate(leaves) if structure.is_array(leaf)]
        parts[:] = rebuild, places, [None if structure.is_array(leaf) else leaf for leaf in leaves]
        return [leaves[i] for i in places]

    program = jax.make_jaxpr(arrays_only)(*args)
    rebuild, places, others = parts

    def build(arrays: Sequence[Any]) -> Any:
        new = dict(zip(places, arrays, strict=True))
        return rebuild([new.get(i, leaf) for i, leaf in enumerate(others)])

    return program, build


def variables(atoms: Iterable[Any]) -> list[Any]:
    """Return the operands that are not literals."""
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def constants(program: Any) -> list[Any]:
    """Return the arrays, numbers and static indices that are built into a program, at any depth.

    Those that reach neither a result nor a `jax.Ref`, such as a rank that is only printed, are left out.
    """
    if program in _constants:
        return _constants[program]
    jaxpr = getattr(program, "jaxpr", program)
    found, used = [], list(jaxpr.outvars)
    needed = set(variables(used))
    for equation in reversed(jaxpr.eqns):
        may_write = any(isinstance(each.aval, jax.ref.AbstractRef) for each in equation.invars)
        if not may_write and needed.isdisjoint(equation.outvars):
            continue
        used += equation.invars
        needed.update(variables(equation.invars))
        for value in equation.params.values():
            for each in value if isinstance(value, tuple) else [value]:
                if isinstance(each, Jaxpr | ClosedJaxpr):
                    found += constants(each)
                elif isinstance(each, int):
                    found.append(each)
    closed_over = zip(jaxpr.constvars, getattr(program, "consts", ()), strict=False)
    found += [value for variable, value in closed_over if variable in needed]
    found += [atom.val for atom in used if isinstance(atom, Literal)]
    _constants[program] = found
    return found
