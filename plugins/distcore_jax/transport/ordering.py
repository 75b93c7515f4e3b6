"""Running the shared-memory kernel from compiled code, in its turn among XLA's own collectives.

XLA runs an operation as soon as its inputs are ready, which is in another order on each rank. Only
collectives start in one order everywhere, and so does control flow that contains one. Each call of the kernel
therefore sits in a loop or a branch beside a collective that never runs. Nothing there may be long enough for
XLA to hand it to another thread, such as a copy, or the next collective would start meanwhile.

XLA orders only the start of a loop or a branch. If one of the program's own has a call inside, a later call
beside it may come between any two of its turns, and between other ones on each rank. A traced function may be
used again anywhere, so whether that can happen is decided only when the whole program is lowered.
"""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import mlir

from distcore.allreduce import Group
from distcore.tensors import HostKernel, ShapeRule, Tensor
from distcore_jax import _private

Axis: TypeAlias = str | tuple[str, ...]

_axis: contextvars.ContextVar[Axis | None] = contextvars.ContextVar("axis", default=None)
kernel_axis = _axis.get
"""The axis of the `KernelGroup` whose collective is being traced, if any."""
_CONTROL_FLOW = ("cond", "scan", "while")
_keeps_order = Primitive("keeps_order")
"""A constant of the compiled program: whether its calls of the kernel run in one order on all ranks."""
_CALLS = (_keeps_order.name, "linear_map")
"""A linear map shows what it holds only as it is lowered."""


class KernelGroup(Group):
    """Devices along an axis, each the only one of its process, which share memory.

    XLA's collectives stand in under `jax.vmap`, for derivatives that the caller does not define, and in a
    program whose own loops or branches would put the calls out of order.
    """

    def __init__(self, processes: Group, native: Group, axis: Axis) -> None:
        self._processes = processes
        self._native = native
        self._axis = axis

    def all_reduce(self, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False) -> list[Tensor]:
        return self._trace(lambda group, each: group.all_reduce(each, op), list(tensors))

    def broadcast(self, tensors: Sequence[Tensor], root: int, *, overwrite: bool = False) -> list[Tensor]:
        return self._trace(lambda group, each: group.broadcast(each, root), list(tensors))

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._trace(lambda group, own: group.all_gather(own), tensor)

    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        return self._trace(lambda group, own: group.reduce_scatter(own, op), stacked)

    def all_to_all(self, stacked: Tensor) -> Tensor:
        return self._trace(lambda group, own: group.all_to_all(own), stacked)

    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        return self._trace(lambda group, own: group.permute(own, pairs), tensor)

    def barrier(self) -> None:
        self._native.barrier()

    def _trace(self, collective: Callable[[Group, Any], Any], operand: Any) -> Any:
        def natively(operand: Any) -> Any:
            return collective(self._native, operand)

        def by_kernel(operand: Any) -> Any:
            previous = _axis.set(self._axis)
            try:
                return collective(self._processes, operand)
            finally:
                _axis.reset(previous)

        @jax.custom_batching.custom_vmap
        def fastest(operand: Any) -> Any:
            return lax.cond(_keeps_order.bind(), by_kernel, natively, operand)

        @fastest.def_vmap
        def mapped(size: int, batched: list[Any], operand: Any) -> Any:
            dims = jax.tree.map(lambda flag: 0 if flag else None, batched)
            result = jax.vmap(natively, tuple(dims), axis_size=size)(operand)
            return result, jax.tree.map(lambda _: True, result)

        run = jax.custom_jvp(fastest)
        run.defjvp(lambda primals, tangents: (run(*primals), jax.jvp(natively, primals, tangents)[1]))
        return run(operand)


def run_in_turn(
    axis: Axis, kernel: HostKernel, tensors: Sequence[Tensor], result_shape: ShapeRule
) -> list[Tensor]:
    """Trace a call of the kernel in per-device code."""
    given = [tensor.shape for tensor in tensors]
    shapes = list(map(result_shape, given))
    in_place = shapes == given

    def callback(context: Any, outputs: list[Any], *inputs: Any) -> None:
        np.asarray(outputs[0])[...] = 0
        views = [np.asarray(each).reshape(shape) for each, shape in zip(inputs[1:], given, strict=True)]
        kernel(views, [np.asarray(each) for each in outputs[1:]])

    def call(flag: jax.Array, *operands: Tensor) -> list[Tensor]:
        """Return a flag of 0, and the results. XLA cannot tell that no flag is ever negative."""
        kinds = map(jax.ShapeDtypeStruct, [(), *shapes], [each.dtype for each in (flag, *operands)])
        aliases = {i: i for i in range(len(shapes) + 1)} if in_place else {}
        return buffer_callback(callback, list(kinds), input_output_aliases=aliases)(flag, *operands)

    def collective(flag: jax.Array) -> jax.Array:
        return lax.psum(flag, axis)

    def turn(state: list[Tensor]) -> list[Tensor]:
        return call(lax.cond(state[0] < 0, collective, jnp.asarray, state[0]), *state[1:])

    if in_place:  # XLA copies an input that is still needed ahead of a loop, but inside a branch.
        return lax.while_loop(lambda state: state[0] != 0, turn, [jnp.int32(1), *tensors])[1:]
    # A vector has only one layout, so XLA transposes nothing inside the branch.
    index, vectors = lax.axis_index(axis), [tensor.ravel() for tensor in tensors]
    return lax.cond(index < 0, lambda: call(collective(index), *vectors), lambda: call(index, *vectors))[1:]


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
