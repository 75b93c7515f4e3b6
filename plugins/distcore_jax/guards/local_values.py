"""Refusing process-local values that differ between ranks, where they meet a distributed model.

JAX takes such a value for a copy that all ranks have alike. Nothing is then reduced, and replicas diverge.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from distcore import ArgumentError
from distcore.backend import Training
from distcore_jax import _private
from distcore_jax.guards.marks import Marks

_REMEDY = (
    "JAX takes it for the same on all ranks, so nothing would be reduced. Pass the whole batch through "
    "rt.shard_batch, or give rt.shard_batches a function that reads each process's share. Make other values, "
    "such as random keys, alike on all ranks."
)


def is_local(value: Any) -> bool:
    """Whether this is a concrete array or number that only this process has."""
    if isinstance(value, jax.Array):
        return not isinstance(value, jax.core.Tracer) and value.is_fully_addressable
    return isinstance(value, np.ndarray | np.generic | int | float) or hasattr(value, "__array__")


class LocalValues:
    """One runtime's checks."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._peers = training.network.world()
        self._models: list[collections.Counter[Any]] = []
        self.parameter_shapes: set[tuple[int, ...]] = set()
        self._inputs_of_steps: set[Any] = set()
        self._checked: set[Any] = set()
        self._digests: Marks[int] = Marks()

    def add_model(self, parameters: Any) -> None:
        """Note a distributed model, so that a function that returns such parameters counts as a step."""
        leaves = [leaf for leaf in jax.tree.leaves(parameters) if isinstance(leaf, jax.Array)]
        shapes = collections.Counter(
            leaf.shape for leaf in leaves if jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating)
        )
        self.parameter_shapes.update(shapes)
        if shapes and shapes not in self._models:
            self._models.append(shapes)

    def note_step(self) -> None:
        """Note that all ranks run the function that is being traced."""
        self._inputs_of_steps.update(_private.first_inputs())

    def is_step(self, program: Any) -> bool:
        """Whether a program calls distcore on a batch, differentiates parameters, or returns them all."""
        if not self._inputs_of_steps.isdisjoint(program.jaxpr.invars):
            return True
        if _private.is_library_function(program) or _private.is_own_function(program):
            return False
        taken, given = (
            collections.Counter(getattr(aval, "shape", None) for aval in avals)
            for avals in (program.in_avals, program.out_avals)
        )
        return any(model <= taken and model <= given for model in self._models)

    def check_call(self, program: Any, arguments: Sequence[Any]) -> bool:
        """Check the arguments of a compiled function. Return whether its later calls need that too."""
        if not self._peers.can_compare:
            return False
        spread = [each for each in arguments if isinstance(each, jax.Array) and not each.is_fully_addressable]
        noted = not self._inputs_of_steps.isdisjoint(program.jaxpr.invars)
        names = _private.argument_names(program)
        local = {
            f"the argument {name}": each
            for name, each in zip(names, arguments, strict=True)
            if is_local(each)
        }
        has_batch = any(map(_could_be_rows, local.values()))
        if not (spread or noted) or not self.is_step(program):
            return False
        constants = [each for each in program.consts if is_local(each)]
        # One rank may run a function of replicated arrays alone.
        is_joint = noted or has_batch or not all(each.is_fully_replicated for each in spread)
        key = program.jaxpr.debug_info.func_src_info, tuple(program.in_avals), tuple(local)
        if key not in self._checked:  # Ranks may trace again at different times, so this is not by program.
            local |= {
                f"a constant of shape {np.shape(each)}, number {i}": each for i, each in enumerate(constants)
            }
        elif not has_batch:
            return False
        if local and is_joint:
            self.require_same(f"The compiled function {program.jaxpr.debug_info.func_name}", local)
            self._checked.add(key)
        return has_batch

    def check_gradient(self, primals: Any, loss: Any, backward: Any) -> None:
        """Check a call of `jax.grad`, if it differentiates distributed parameters.

        An eager one may have closed over the batch, so the loss is compared, with what `backward` has saved.
        """
        arrays = (each for each in jax.tree.leaves(primals) if isinstance(each, jax.Array))
        if not any(each.shape in self.parameter_shapes and _spans_processes(each) for each in arrays):
            return
        if _private.is_under_staging():
            self.note_step()
        elif self._peers.can_compare:
            saved = [each for each in jax.tree.leaves(backward) if is_local(each) and _could_be_rows(each)]
            self.require_same(
                "jax.grad", {f"an input of shape {x.shape}, number {i}": x for i, x in enumerate(saved)}
            )
            value = _private.value_behind(loss)
            if isinstance(value, jax.Array) and value.shape == ():
                self.require_close("jax.grad", value)

    def require_same(self, caller: str, values: Mapping[str, Any]) -> None:
        """Raise on all ranks unless they have the same values."""
        if self._peers.size == 1:
            return
        digests = {name: self._digest(each) for name, each in values.items()}
        if found := self._peers.first_difference("comparing process-local arrays", digests):
            raise ArgumentError(f"{caller}: {found[0]} differs between rank 0 and rank {found[1]}. {_REMEDY}")

    def require_close(self, caller: str, copy: jax.Array) -> None:
        """Raise unless an array that is said to be replicated is that, up to rounding."""
        said = self._peers.poll(caller, np.asarray(copy, np.float64).tolist()) if self._peers.size > 1 else []
        for rank, theirs in enumerate(said):
            if not np.allclose(theirs, said[0], rtol=1e-3, atol=1e-6, equal_nan=True):
                raise ArgumentError(
                    f"{caller}: the values come from a process-local array that differs between rank 0 and "
                    f"rank {rank}. {_REMEDY}"
                )

    def _digest(self, value: Any) -> int:
        if (digest := self._digests.get(value)) is None:
            digest = self._training.digest(value if isinstance(value, jax.Array) else np.asarray(value))
            self._digests.put(value, digest)
        return digest


def _spans_processes(array: jax.Array) -> bool:
    value = _private.concrete_value(array)
    return jax.typeof(array).sharding.mesh.size > 1 if value is None else not value.is_fully_addressable


def _could_be_rows(value: Any) -> bool:
    """Whether a value could be part of a batch, unlike a scalar or a random key."""
    return np.ndim(value) > 0 and not (value.dtype == np.uint32 and value.shape == (2,))
