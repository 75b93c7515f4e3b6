"""Bringing the calls of compiled functions before the guards.

JAX runs Python for a function's first call with some kind of arguments, and C++ alone for the later ones. The
guards see the first, and can keep a function on that slower path.
"""

import weakref
from collections.abc import Callable
from typing import Any

import jax

from distcore_jax import _private
from distcore_jax.guards import padded_rows, padded_storage, read_numbers
from distcore_jax.guards.local_values import LocalValues

_runtimes: weakref.WeakSet[LocalValues] = weakref.WeakSet()


def watch(local_values: LocalValues) -> None:
    """Guard the calls of this process, for a runtime that has several devices."""
    _private.intercept_calls(_trace, _run)
    read_numbers.watch()
    _runtimes.add(local_values)


def unwatch(local_values: LocalValues) -> None:
    """Undo `watch`."""
    _runtimes.discard(local_values)


def parameter_shapes() -> set[tuple[int, ...]]:
    """Return the shapes of all distributed parameters."""
    return {shape for each in _runtimes for shape in each.parameter_shapes}


def _trace(trace: Callable[[], Any], arguments: Any) -> Any:
    traced = None if padded_rows.are_in_use() else trace()  # This may be where batch norm first shows.
    if not padded_rows.are_in_use():
        return trace() if traced is None else traced
    values = [_private.value_behind(leaf) for leaf in jax.tree.leaves(arguments)]
    with padded_rows.scope(padded_rows.real_rows(values, parameter_shapes())):
        return trace()


def _run(run: Callable[[], tuple[list[Any], Any]], program: Any, arguments: Any) -> tuple[Any, bool]:
    """Return what `run` gives, and whether later calls must come here too."""
    runtimes = list(_runtimes)
    stays = sum(each.check_call(program, arguments) for each in runtimes) > 0
    known = padded_storage.check(program, arguments)
    answer = run()
    if padded_storage.stored:
        stays |= padded_storage.hand_on(program, known, arguments, answer[0])
    if padded_rows.marks and not any(each.is_step(program) for each in runtimes):
        padded_rows.hand_on(arguments, answer[0], parameter_shapes())
    return answer, stays or padded_rows.are_in_use()
