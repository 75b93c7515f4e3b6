"""Refusing process-local values that differ between ranks, where they meet a distributed model.

JAX takes such a value for a copy that all ranks have alike. Nothing is then reduced, and replicas diverge.
"""

import collections
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distcore import ArgumentError
from distcore.backend import Training, first_difference
from distcore_jax import _private, jaxprs
from distcore_jax.guards.drift import DriftChecks, rank_apart, sample_of
from distcore_jax.guards.marks import Marks

_BUILT_IN = "an array or a number that it closes over"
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
        self._program_digests: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.drift = DriftChecks(training.network)
        self._steps: weakref.WeakKeyDictionary[Any, dict[Any, tuple[list[int], list[int]]]]
        self._steps = weakref.WeakKeyDictionary()
        """The programs that all ranks run on parameters, with where their calls have those."""
        self._met: dict[str, set[int]] | None = None
        """While a derivative is taken eagerly, the digests of the local values that have met global ones."""
        self._means: list[jax.Array] = []
        """The replicated means in that derivative, which are compared with those."""

    def add_model(self, parameters: Any) -> None:
        """Note a distributed model, so that a function that returns such parameters counts as a step."""
        leaves = [leaf for leaf in jax.tree.leaves(parameters) if isinstance(leaf, jax.Array)]
        shapes = collections.Counter(
            leaf.shape for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)
        )
        self.parameter_shapes.update(shapes)
        self.drift.forget_step()
        if shapes and shapes not in self._models:
            self._models.append(shapes)

    def has_parameters(self, values: Any) -> bool:
        """Whether any leaf looks like a distributed parameter."""
        arrays = (each for each in _private.leaves(values) if isinstance(each, jax.Array))
        return any(each.shape in self.parameter_shapes and _spans_processes(each) for each in arrays)

    def note_primals(self, primals: Any) -> None:
        """Note the parameters by which a derivative is about to be taken."""
        if self._met is None and self._peers.can_compare and not _private.is_under_staging():
            values = list(map(_private.value_behind, _private.leaves(primals)))
            self._check_drift(values)
            self._note_parameters("derivative", values, self._find_parameters(values))

    def note_call(self, way: str, program: Any, values: Any) -> None:
        """Note a call's inputs and results, if it is a step. This runs in every step, so it does little."""
        if (known := self._steps.get(program)) is not None:
            leaves = jax.tree.leaves(values)
            if (key := (way, len(leaves))) not in known:
                known[key] = self._find_parameters(leaves)
            self._note_parameters(way, leaves, known[key])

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
        """Check the inputs of a compiled function. Return whether its later calls need that too."""
        spread = [each for each in arguments if isinstance(each, jax.Array) and not each.is_fully_addressable]
        is_noted = not self._inputs_of_steps.isdisjoint(program.jaxpr.invars)
        if not (spread or is_noted):
            return False
        if not self._peers.can_compare:  # The program may yet make the same call itself.
            return _private.is_library_function(program)
        named = zip(_private.argument_names(program), arguments, strict=True)
        local = {f"the argument {name}": each for name, each in named if is_local(each)}
        if self._met is not None:
            self._met[_BUILT_IN].add(self.digest_of_constants(program))
            self._note_met(local.values())
            return bool(local)
        devices = len(self._training.network.devices)
        is_split = any(not x.is_fully_replicated and x.sharding.num_devices == devices for x in spread)
        if _private.is_library_function(program):
            return is_split and self._check_operation(program, local, spread)
        if is_step := self.is_step(program):
            # One rank may run a function of replicated arrays and scalars alone, as for a moving average.
            is_joint = is_noted or is_split or any(map(_is_more_than_scalar, local.values()))
        else:
            is_joint = is_split and not _private.is_own_function(program)
        if not is_joint:
            return False
        if is_step:
            self._check_drift(spread)
            self._steps.setdefault(program, {})
        # One rank may trace a function again by itself, so a program is known by its contents.
        key = tuple(program.in_avals), self.digest_of_constants(program)
        if local or (jaxprs.constants(program) and key not in self._checked):
            self.require_same(f"The compiled function {program.jaxpr.debug_info.func_name}", local, program)
            self._checked.add(key)
        return bool(local)

    def differentiate(self, run: Callable[[], Any], seeds: Any = (), *, has_values: bool = True) -> Any:
        """Check and return a derivative by distributed parameters, given its tangents or cotangents.

        If it `has_values`, the first result is the function's own. An eager function may have closed over the
        batch, so each of its operations goes through `check_call`.
        """
        if _private.is_under_staging():
            self.note_step()
            return run()
        if not self._peers.can_compare or self._met is not None:
            return run()
        values = list(map(_private.value_behind, _private.leaves(seeds)))
        met = self._met = collections.defaultdict(set)
        means = self._means
        try:
            self._note_met(filter(is_local, values))
            _private.forget_dispatches()
            results = run()
        finally:
            self._met, self._means = None, []
            _private.forget_dispatches()  # Outside a derivative, more calls need to be seen each time.
        digests = {name: sorted(each) for name, each in sorted(met.items())}
        if has_values:
            values += map(_private.value_behind, _private.leaves(results[0]))
        copies = [*filter(_is_replica, values), *means]
        if has_values or any(map(np.ndim, values)):
            self._compare("A derivative by distributed parameters", digests, copies)
        else:  # The backward pass from a loss. What its forward pass met has been compared.
            self.drift.note_scalars([each for some in digests.values() for each in some], copies)
        return results

    def require_same(self, caller: str, values: Mapping[str, Any], program: Any = None) -> None:
        """Raise on all ranks unless they have the same values, and the same constants in a program."""
        if self._peers.size > 1:
            digests = {name: self._digest(each) for name, each in values.items()}
            if program is not None:
                digests[_BUILT_IN] = self.digest_of_constants(program)
            self._compare(caller, digests)

    def check_mean(self, mean: jax.Array) -> None:
        """Raise unless a mean that JAX takes to be replicated is that, up to rounding."""
        if self._met is not None:
            self._means.append(mean)
        elif self._peers.size > 1:
            self._compare("mean", {}, [mean])

    def digest_of_constants(self, program: Any) -> int:
        """Return a digest of the local arrays and the numbers that are built into a program."""
        if program not in self._program_digests:
            local = filter(is_local, jaxprs.constants(program))
            self._program_digests[program] = self._training.digest(list(map(_comparable, local)))
        return self._program_digests[program]

    def _check_operation(self, program: Any, local: Mapping[str, Any], spread: Sequence[jax.Array]) -> bool:
        """Check an eager operation on a split array. An earlier layer may have replicated own rows."""
        caller = "An operation on an array that is split between processes"
        arrays = {name: each for name, each in local.items() if _is_more_than_scalar(each)}
        replicas = list(filter(_is_replica, spread))
        copies = [x for x in replicas if x.ndim and x.shape not in self.parameter_shapes]
        if arrays or copies:
            self._compare(caller, {name: self._digest(each) for name, each in arrays.items()}, copies)
        digests = [self._digest(each) for name, each in local.items() if name not in arrays]
        digests += [each.params["y"] for each in program.jaxpr.eqns if each.primitive.name == "integer_pow"]
        scalars = [x for x in replicas if not x.ndim]
        if digests or scalars:
            self.drift.note_scalars(digests, scalars)
        return bool(arrays or copies or digests or scalars)

    def _check_drift(self, values: Iterable[Any]) -> None:
        self.drift.check_replicas(x for x in values if _is_replica(x) and x.shape in self.parameter_shapes)

    def _find_parameters(self, values: Sequence[Any]) -> tuple[list[int], list[int]]:
        """Return the positions of the arrays that look like parameters, and of the small ones among them."""
        found = [
            i for i, x in enumerate(values) if _is_global_float(x) and x.aval.shape in self.parameter_shapes
        ]
        return found, self.drift.to_keep({i: values[i] for i in found})

    def _note_parameters(self, way: str, values: Sequence[Any], places: tuple[list[int], list[int]]) -> None:
        if places[0] and _is_global_float(values[places[0][0]]):
            kind = type(values[places[0][0]])
            self.drift.note_step(
                way, *([values[i] for i in some if type(values[i]) is kind] for some in places)
            )

    def _note_met(self, values: Iterable[Any]) -> None:
        for value in values:
            self._met[f"an input of shape {np.shape(value)}"].add(self._digest(value))  # type: ignore[index]

    def _compare(self, caller: str, digests: Mapping[str, Any], copies: Sequence[jax.Array] = ()) -> None:
        """Compare the digests of local values and, up to rounding, replicas, in one exchange."""
        said = self._peers.poll("comparing process-local arrays", [digests, list(map(sample_of, copies))])
        if found := first_difference([theirs for theirs, _ in said]):
            raise ArgumentError(f"{caller}: {found[0]} differs between rank 0 and rank {found[1]}. {_REMEDY}")
        if (rank := rank_apart([samples for _, samples in said])) is not None:
            raise ArgumentError(
                f"{caller}: the values come from a process-local array that differs between rank 0 and "
                f"rank {rank}. {_REMEDY}"
            )

    def _digest(self, value: Any) -> int:
        if (digest := self._digests.get(value)) is None:
            digest = self._training.digest(_comparable(value))
            self._digests.put(value, digest)
        return digest


def _comparable(value: Any) -> Any:
    if isinstance(value, jax.Array | int | float):
        return value
    return None if getattr(value, "dtype", None) == jax.dtypes.float0 else np.asarray(value)


def _spans_processes(array: jax.Array) -> bool:
    value = _private.concrete_value(array)
    return jax.typeof(array).sharding.mesh.size > 1 if value is None else not value.is_fully_addressable


def _is_more_than_scalar(value: Any) -> bool:
    """Whether a value could be part of a batch, or is a random key."""
    return np.ndim(value) > 0 or jnp.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)


def _is_replica(value: Any) -> bool:
    """Whether this is an array of floats of which JAX believes that all processes have the same copy."""
    return _is_global_float(value) and value.is_fully_replicated


def _is_global_float(value: Any) -> bool:
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_concrete and not value.is_fully_addressable and jnp.issubdtype(value.dtype, jnp.floating)
