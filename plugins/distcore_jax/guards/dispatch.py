"""Passing compiled calls and gradients through the guards.

JAX runs Python for a function's first call with some kind of arguments, and C++ alone for the later ones. The
guards see the first, and can keep a function on that slower path.
"""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from distcore_jax import _private, patches
from distcore_jax.guards import padded_rows, padded_sizes, padded_storage, read_numbers
from distcore_jax.guards.local_values import LocalValues, is_local
from distcore_jax.transport import threads

_runtimes: weakref.WeakKeyDictionary[LocalValues, None] = weakref.WeakKeyDictionary()
"""In the order of opening. Each compares a call with its peers, so all ranks need one order."""
_derivatives: weakref.WeakKeyDictionary[Any, LocalValues] = weakref.WeakKeyDictionary()
"""The linear programs that `jax.vjp` and `jax.linearize` have made for distributed parameters."""
_programs: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""The latest program of each of the user's compiled functions. One with a backward pass goes first."""


class _Gradients:
    """The backward passes of eager code and of compiled functions."""

    def __init__(self) -> None:
        self.tell: Callable[[], None] = lambda: None
        self.traced = 0
        """How many have been met while tracing."""
        self.programs: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those that contain one."""
        self.mixed: weakref.WeakSet[Any] = weakref.WeakSet()
        """The others of a function that has both kinds, as by a static flag. C++ must not dispatch them."""
        self._others: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()

    def stands_for(self, function: Any, program: Any) -> bool:
        """Whether a function's calls that C++ dispatches can from now on be taken for this program's."""
        others = self._others.setdefault(function, weakref.WeakSet())
        if program not in self.programs:
            is_mixed = function in _programs and _programs[function]() in self.programs
            (self.mixed if is_mixed else others).add(program)
            return not is_mixed
        if others:
            self.mixed |= others
            others.clear()
            _private.forget_dispatches()
        return True

    def note_call(self, program: Any) -> None:
        if program in self.programs:
            self.tell()


_gradients = _Gradients()


def watch(local_values: LocalValues) -> None:
    """Guard the calls of this process, for a runtime that has several devices."""
    _install()
    _watch_values()
    _runtimes[local_values] = None
    _private.forget_dispatches()


def watch_gradients(tell: Callable[[], None]) -> None:
    """See `Training.watch_gradients`."""
    _install()
    _gradients.tell = tell


def unwatch(local_values: LocalValues) -> None:
    """Undo `watch`."""
    _runtimes.pop(local_values, None)


@functools.cache
def _install() -> None:
    for patch, replacement in (
        (patches.TRACE_CALL, _trace_call),
        (patches.RUN_CALL, _run_call),
        (patches.LOWER, _lower),
        (patches.COMPILE, _compile),
        (patches.RUN_EXECUTABLE, _run_executable),
        (patches.JVP, _jvp),
        (patches.LINEARIZE, _linearize),
        (patches.PULL_BACK, _pull_back),
        (patches.PUSH_FORWARD, _push_forward),
    ):
        patch.install(functools.partial(_around, replacement))
    _private.call_after_fast_calls(_after_fast_call)
    _private.hide_from_source_lines(os.path.dirname(__file__))


@functools.cache
def _watch_values() -> None:
    read_numbers.watch(_parameter_shapes)
    padded_rows.watch()


def _around(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))


def _parameter_shapes() -> set[tuple[int, ...]]:
    return {shape for each in _runtimes for shape in each.parameter_shapes}


def _trace_call(original: Any, function: Any, options: Any, args: Any, kwargs: Any) -> Any:
    def trace() -> Any:
        try:
            return original(function, options, args, kwargs)
        except (TypeError, ValueError):
            # Perhaps `jax.numpy` got a padded leaf and an array of its true shape.
            if not str(getattr(function, "__module__", "")).startswith("jax._src."):
                raise
            if (padded := padded_sizes.padded_to_match((args, kwargs))) is None:
                padded_sizes.refuse_mismatch((args, kwargs))
                raise
        return original(function, options, *padded)

    gradients = _gradients.traced
    traced = None if padded_rows.are_in_use() else trace()  # This may be where batch norm first shows.
    if padded_rows.are_in_use():
        values = [_private.value_behind(leaf) for leaf in jax.tree.leaves((args, kwargs))]
        with padded_rows.scope(padded_rows.real_rows(values, _parameter_shapes())):
            traced = trace()
    found, inputs = traced or trace()
    if _gradients.traced > gradients or found.params["jaxpr"] in _gradients.programs:
        _gradients.programs.add(found.params["jaxpr"])
        _gradients.traced += 1  # For a function that calls this one, which may not be traced again.
    padded_storage.note_inputs(found.params["jaxpr"], inputs, (args, kwargs))
    is_users = not _private.is_staging() and not _private.is_library_function(found.params["jaxpr"])
    if is_users and _gradients.stands_for(function, found.params["jaxpr"]):
        _programs[function] = weakref.ref(found.params["jaxpr"])
    return found, inputs


def _run_call(original: Any, *args: Any, **params: Any) -> Any:
    threads.check_call(args, params)
    finish = _check(params["jaxpr"], args)
    results, executable, *rest = original(*args, **params)
    _gradients.note_call(params["jaxpr"])
    _note_call("python", params["jaxpr"], (args, results))
    stays_in_python = finish(results) or params["jaxpr"] in _gradients.mixed
    return results, None if stays_in_python else executable, *rest  # With no executable, JAX caches nothing.


def _after_fast_call(function: Any, values: Any) -> None:
    if function in _programs and (program := _programs[function]()) is not None:
        _gradients.note_call(program)
        _note_call("fast", program, values)


def _note_call(way: str, program: Any, values: Any) -> None:
    for each in list(_runtimes):
        each.note_call(way, program, values)


def _check(program: Any, arguments: Sequence[Any]) -> Callable[[Sequence[Any]], bool]:
    """Check a call. Return a function that marks its results, and says whether to check later calls too."""
    runtimes = list(_runtimes)
    has_local_values = sum(each.check_call(program, arguments) for each in runtimes) > 0
    known = padded_storage.check(program, arguments)

    def finish(results: Sequence[Any]) -> bool:
        has_padding = padded_storage.mark_results(program, known, arguments, results)
        if padded_rows.marks and not any(each.is_step(program) for each in runtimes):
            padded_rows.mark_results(arguments, results, _parameter_shapes())
        return has_local_values or has_padding or padded_rows.are_in_use()

    return finish


def _lower(original: Any, traced: Any, /, *args: Any, **kwargs: Any) -> Any:
    lowered = original(traced, *args, **kwargs)
    lowered.distcore_program = None if _private.is_own_function(traced.jaxpr) else traced.jaxpr
    lowered.distcore_has_gradient = traced.jaxpr in _gradients.programs
    return lowered


def _compile(original: Any, lowered: Any, /, *args: Any, **kwargs: Any) -> Any:
    compiled = original(lowered, *args, **kwargs)
    compiled.distcore_program, compiled.distcore_checks = getattr(lowered, "distcore_program", None), True
    compiled.distcore_has_gradient = getattr(lowered, "distcore_has_gradient", False)
    return compiled


def _run_executable(original: Any, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    threads.check_executable(compiled, (args, kwargs))
    program = getattr(compiled, "distcore_program", None)
    arguments = [] if program is None else jax.tree.leaves((args, kwargs))
    is_checked = program is not None and (compiled.distcore_checks or any(map(is_local, arguments)))
    if not is_checked or len(arguments) != len(program.in_avals):  # type: ignore[union-attr]
        results = original(compiled, *args, **kwargs)
    else:
        finish = _check(program, arguments)
        results = original(compiled, *args, **kwargs)
        compiled.distcore_checks = finish(jax.tree.leaves(results))
    if getattr(compiled, "distcore_has_gradient", False):
        _gradients.tell()
    if program is not None:
        _note_call("executable", program, (arguments, results))
    return results


def _runtime_of(primals: Any) -> LocalValues | None:
    runtime = next((each for each in list(_runtimes) if each.has_parameters(primals)), None)
    if runtime is not None:
        runtime.note_primals(primals)
    return runtime


def _jvp(original: Any, function: Any, primals: Any, tangents: Any, **options: Any) -> Any:
    run, runtime = functools.partial(original, function, primals, tangents, **options), _runtime_of(primals)
    return runtime.differentiate(run, tangents) if runtime else run()


def _linearize(original: Any, function: Any, *primals: Any, **options: Any) -> Any:
    run, runtime = functools.partial(original, function, *primals, **options), _runtime_of(primals)
    if runtime is None:
        return run()
    results = runtime.differentiate(run)
    _derivatives[results[2]] = runtime
    return results


def _pull_back(original: Any, pullback: Any, *cotangents: Any) -> Any:
    if _private.is_under_staging():
        _gradients.traced += 1
    else:
        _gradients.tell()
    return _apply_derivative(pullback.jaxpr, functools.partial(original, pullback), cotangents)


def _push_forward(original: Any, jaxpr: Any, *arguments: Any) -> Any:
    return _apply_derivative(jaxpr, functools.partial(original, jaxpr), arguments)


def _apply_derivative(jaxpr: Any, apply: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    run, runtime = functools.partial(apply, *arguments), _derivatives.get(jaxpr)
    return (
        runtime.differentiate(run, arguments, has_values=False) if runtime and runtime in _runtimes else run()
    )
