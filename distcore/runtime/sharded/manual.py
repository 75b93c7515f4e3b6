"""Running a function on each device's shards."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs

from distcore.backend.sharding import Region
from distcore.control import threads
from distcore.control.checks import Description, Options
from distcore.control.checks.description import Kind, describe, outline_of, row
from distcore.errors import ArgumentError, ShardingError
from distcore.runtime.sharded.blocks import zero_padding
from distcore.runtime.sharded.closures import Closure
from distcore.runtime.sharded.guards import checksum_option
from distcore.runtime.sharded.placing import Placer
from distcore.runtime.sharded.scope import ManualScope, check_automatic
from distcore.runtime.sharded.shards import check_replicas
from distcore.runtime.sharded.variation import Variation
from distcore.sharding import ShardingSpec, Tiled
from distcore.sharding.tiled import Tiling, fold_spec
from distcore.tensors import Tensor, nest
from distcore.variables import VarWrapper
from distcore.variables.forwarding import is_stacked

_KEPT_PROGRAMS = 64

Shapes = Sequence[Sequence[int] | None]


def is_whole(node: object) -> bool:
    """Whether a node of a nest is one sharded value, not to be opened."""
    return isinstance(node, Tiled)


def find_unequal(name: str, spec: ShardingSpec, differs: Collection[str]) -> str | None:
    """Return the error for a traced value that may differ along some axes, if its spec leaves one out."""
    if (axis := next((a for a in spec.unused_axes if a in differs and spec.mesh.axes[a] > 1), None)) is None:
        return None
    return (
        f"{name} is not split over axis {axis!r}, but may differ along it, since no collective of distcore "
        f"makes it equal there. Add one, such as rt.all_reduce(x, axis={axis!r}), or name the axis in its "
        "spec. If the devices do get equal values, pass them through rt.broadcast."
    )


@attrs.frozen
class _Number:
    """A Python number among the arguments. As a tensor it would have a dtype, and widen what it meets."""

    value: bool | int | float


@attrs.frozen
class Signature:
    """All that decides how a call is traced."""

    skeleton: Any = attrs.field(eq=repr)
    """The arguments, with each tensor replaced by its position."""
    tilings: tuple[Tiling, ...]
    """Those of the tensors among the arguments, and then those of the variables."""
    dtypes: tuple[str, ...]
    wrappers: tuple[VarWrapper, ...]
    """Stacked variables among the arguments, which the function gets as they are."""
    variables: tuple[VarWrapper, ...]


class ManualFunction:
    """What `Runtime.manual` returns. It keeps a program for each signature that it is called with."""

    def __init__(
        self,
        layouts: Placer,
        function: Callable[..., Any],
        in_specs: Any,
        out_specs: Any,
        axes: str | Sequence[str] | None = None,
        out_shapes: Shapes | None = None,
        *,
        checks_replicas: bool = False,
        in_variation: Sequence[Collection[str]] | None = None,
    ) -> None:
        self.layouts = layouts
        self.function = function
        self.out_specs = out_specs
        self.out_shapes = out_shapes
        self.checks_replicas = checks_replicas
        self.in_variation = in_variation
        """The axes along which each argument may differ, if that is known better than from its spec."""
        self.out_variation: list[set[str]] = []
        """Given those, the same for each result of the latest call."""
        self.eager_calls = 0
        self.closure: Closure | None = None
        """What the user's function closes over, once the framework has recorded it with those values."""
        self._in_specs = in_specs
        specs = nest.flatten(None, (in_specs, out_specs))[0]
        if not specs or not all(isinstance(spec, ShardingSpec) for spec in specs):
            raise ShardingError(
                "manual: in_specs and out_specs are each a dc.ShardingSpec or a nest of them."
            )
        self.mesh = specs[0].mesh
        self.axes = self.mesh.axis_names if axes is None else self.mesh.names_of(axes)
        for spec in specs:
            if spec.mesh != self.mesh:
                raise ShardingError(f"manual: all specs need one mesh, not {self.mesh!r} and {spec.mesh!r}.")
            if not self.axes or not set(spec.used_axes) <= set(self.axes):
                raise ShardingError(
                    f"manual: the spec {spec.dims} may name only the manual axes, {self.axes}, of which "
                    "there must be one or more. The framework lays out the others."
                )
        layouts.backend.register(self.mesh)
        self.checker = layouts.backend.network.checker_of(self.mesh)
        self.options: Options = (
            ("mesh", self.mesh),
            ("axes", self.axes),
            ("out_specs", tuple(nest.flatten(None, out_specs)[0])),
        )
        # Kept apart by the wrappers among the arguments, so that a call does not carry earlier calls' too.
        self._variables: Any = functools.lru_cache(_KEPT_PROGRAMS)(lambda wrappers: [])
        self._trace = functools.lru_cache(_KEPT_PROGRAMS)(functools.partial(_Trace, self))

    def __call__(self, *args: Any) -> Any:
        check_automatic("Another manual function")
        threads.require_owner_thread("Computing on sharded tensors, as rt.manual and rt.mean do,")
        if not self.layouts.backend.local_ids(self.mesh):
            raise ShardingError(
                f"manual: this process has no device in {self.mesh!r}. Call it on the mesh's ranks."
            )
        ops = self.layouts.ops
        leaves, rebuild = nest.flatten(ops, args, is_whole)
        specs = [
            spec
            for spec, part in nest.match(
                ops, self._in_specs, args, is_whole, "manual: in_specs", "the arguments"
            )
            for _ in nest.flatten(ops, part, is_whole)[0]
        ]
        values = list(map(self._comparable, leaves))
        if self.checker:
            options = *self.options, ("in_specs", tuple(specs)), *checksum_option(self.checker, values)
            kinds = tuple(map(self._kind, values))
            self.checker.check(describe("manual", options, outline_of(ops, args, is_whole), kinds))
        if self.closure and self.closure.has_changed():
            self._trace.cache_clear()
        wrappers = tuple(filter(is_stacked, leaves))
        inputs: list[tuple[Tensor, Tiling]] = []
        places: list[Any] = []
        paths = nest.leaf_paths(ops, args, is_whole)
        for leaf, value, spec, path in zip(leaves, values, specs, paths, strict=True):
            name = f"manual: the argument at {path}"
            if is_stacked(leaf):
                places.append(leaf)
            elif type(leaf) in (bool, int, float):
                self.layouts.tiling((), spec, name)
                places.append(_Number(leaf))
            else:
                places.append(len(inputs))
                inputs.append(self._input(leaf if isinstance(value, str) else value, spec, name))
        skeleton, used = rebuild(places), self._variables(wrappers)
        while True:
            variables = tuple(used)
            bound = [self._input(v, self._variable_spec(v), "manual: a stacked variable") for v in variables]
            evens, tilings = [[pair[side] for pair in inputs + bound] for side in (0, 1)]
            dtypes = tuple(map(ops.dtype, evens))
            trace = self._trace(Signature(skeleton, tuple(tilings), dtypes, wrappers, variables))
            try:
                with self.layouts.exact(*evens):
                    return trace.run(evens)
            except Exception:
                # The function is pure, so it can start again with the variable that it turned out to use.
                if not trace.unbound:
                    raise
                used.append(trace.unbound[0])

    def _comparable(self, leaf: Any) -> Any:
        """Return an argument as ranks compare it: a tensor, or else the name of what it is."""
        if is_stacked(leaf):
            return f"variable of shape {leaf.shape}"
        try:
            return self.layouts.admit(leaf, "")
        except ArgumentError:  # It is raised again once the ranks have compared the call.
            return type(leaf).__name__

    def _kind(self, value: Any) -> Kind:
        return ((), value) if isinstance(value, str) else (tuple(value.shape), self.layouts.dtype(value))

    def _input(self, value: Any, spec: ShardingSpec, name: str) -> tuple[Tensor, Tiling]:
        layouts = self.layouts
        value = layouts.admit(value, name)
        target = tiling = layouts.tiling(value.shape, spec, name)
        with layouts.exact(value):
            native, held = layouts.unpack(value)
            if held is None and layouts.is_traced(value):
                if tiling.storage_shape == tiling.shape:  # The backend constrains it, along the manual axes.
                    return value, tiling
            elif held is not None and held != tiling and held.spec.mesh == self.mesh:
                target = layouts.tiling(value.shape, self._keeping_automatic_splits(tiling, held.spec), name)
            return layouts.even(native, held, target, name), tiling

    def _keeping_automatic_splits(self, tiling: Tiling, held: ShardingSpec) -> ShardingSpec:
        entries = list(tiling.spec.dims)
        for dim, size in enumerate(tiling.shape):
            axes = held.axes_of(dim)
            if (
                entries[dim] is None
                and len(axes) == 1
                and axes[0] not in self.axes
                and size % held.parts(dim) == 0
            ):
                entries[dim] = axes
        return ShardingSpec(self.mesh, entries)

    def _variable_spec(self, variable: VarWrapper) -> ShardingSpec:
        spec = variable.spec
        if spec.mesh != self.mesh or not set(spec.axes_of(0)) <= set(self.axes):
            self._variables.cache_clear()
            raise ShardingError(
                f"A variable stacked over {spec.axes_of(0)} of {spec.mesh!r} needs a function that is "
                f"manual over those axes of that mesh, not over {self.axes} of {self.mesh!r}."
            )
        splits = map(spec.axes_of, range(len(spec.dims)))
        return ShardingSpec(self.mesh, [axes if set(axes) <= set(self.axes) else None for axes in splits])


class _Trace:
    """The program for one signature, and the layouts of its results, which tracing finds."""

    def __init__(self, owner: ManualFunction, signature: Signature) -> None:
        self._owner = owner
        self._signature = signature
        self._layouts = layouts = owner.layouts
        count = len(signature.tilings) - len(signature.variables)
        self._arguments, self._stacked = signature.tilings[:count], signature.tilings[count:]
        self.unbound: list[VarWrapper] = []
        self._skeleton: Any = None
        self._results: list[Tiling] = []
        self._recorded: Description | None = None
        """The collectives of the body, if the framework has recorded it instead of running it."""
        self._variation: list[set[str]] | None = None
        """Once it is traced, the axes along which each result, and then each written variable, may differ."""
        self._unchecked = self._in_traced_code = False
        out_specs = nest.flatten(None, owner.out_specs)[0]
        out_specs += [tiling.spec for tiling in self._stacked]
        self._program = layouts.backend.per_device(
            self._body,
            owner.mesh,
            owner.axes,
            [tiling.storage_spec for tiling in signature.tilings],
            [fold_spec(spec) if layouts.folds(spec) else spec for spec in out_specs],
        )

    def run(self, evens: Sequence[Tensor]) -> Any:
        self._unchecked, self._in_traced_code = True, self._layouts.ops.is_tracing()
        self._compare()
        groups, layouts, variables = self._program(evens), self._layouts, self._signature.variables
        split = len(groups) - len(variables)
        results = list(map(layouts.from_even, itertools.chain(*groups[:split]), self._results))
        writes = [
            (variable, layouts.from_even(even, tiling), tiling)
            for variable, tiling, written in zip(variables, self._stacked, groups[split:], strict=True)
            for even in written
        ]
        if self._owner.checks_replicas:
            named = [(f"manual: result {n}", each, self._results[n]) for n, each in enumerate(results)]
            self._check_replicas(named + [("manual: a variable's new value", *each[1:]) for each in writes])
        self._owner.out_variation = self._variation or [set(self._owner.axes)] * len(results)
        for variable, value, _ in writes:
            variable.assign(value, read_value=False)
        return nest.map_leaves(layouts.ops, results.__getitem__, self._skeleton)

    def _check_replicas(self, outputs: Sequence[tuple[str, Any, Tiling]]) -> None:
        """Refuse values that differ, or in traced code may differ, along an axis that their specs omit."""
        owner, pairs = self._owner, zip(outputs, self._variation or (), strict=False)
        doubts = [doubt for (name, _, t), differs in pairs if (doubt := find_unequal(name, t.spec, differs))]
        if self._in_traced_code or any(self._layouts.is_traced(value) for _, value, _ in outputs):
            if doubts:
                raise ShardingError(doubts[0])
            return
        owner.eager_calls += 1
        is_due = owner.eager_calls.bit_count() == 1  # Calls 1, 2, 4 and so on, as this waits for devices.
        if is_due or doubts or self._variation is None:
            for name, value, _ in outputs:
                check_replicas(self._layouts, value, name)

    def _compare(self) -> None:
        """Compare the body once in each run: beforehand if it is known, and else as soon as it is."""
        if self._unchecked and self._recorded and (checker := self._owner.checker):
            self._unchecked = False
            checker.check(self._recorded, traced=self._in_traced_code)

    def _body(self, region: Region, stored: list[Tensor]) -> list[list[Tensor]]:
        owner, signature, ops = self._owner, self._signature, self._layouts.ops
        shards = [
            zero_padding(
                ops, region, ops.reshape(shard, tiling.shard_shape) if tiling.folded else shard, tiling
            )
            for shard, tiling in zip(stored, signature.tilings, strict=True)
        ]
        is_followed = owner.checks_replicas or owner.in_variation is not None
        is_first_trace = ops.is_tracing() and self._variation is None
        variation = Variation(region, owner.mesh) if is_followed and is_first_trace else None
        differing = [*(owner.in_variation or ())]
        differing += [tiling.spec.used_axes for tiling in signature.tilings[len(differing) :]]
        if variation:
            shards = list(map(variation.differing, shards, differing))
        slices = {
            variable: ops.reshape(shard, ops.shape(shard)[1:])
            for variable, shard in zip(signature.variables, shards[len(self._arguments) :], strict=True)
        }
        has_padding = any(tiling.is_padded for tiling in signature.tilings)
        devices = self._layouts.backend.network.devices
        scope = ManualScope(
            region, devices, owner.mesh, owner.axes, has_padding, slices, self.unbound, variation
        )

        def argument(place: Any) -> Any:
            if isinstance(place, _Number):
                return place.value
            return shards[place] if isinstance(place, int) else place

        args = nest.map_leaves(ops, argument, signature.skeleton)
        with scope.entered():
            result = owner.function(*args)
            listed = isinstance(owner.out_specs, list | tuple) and not isinstance(result, list | tuple)
            results = [result] if listed and len(owner.out_specs) == 1 else result
            parts = nest.match(ops, owner.out_specs, results, is_whole, "manual: out_specs", "the results")
            outputs = [
                [(self._tensor(leaf), spec) for leaf in nest.flatten(ops, part)[0]] for spec, part in parts
            ]
        tilings: list[Tiling] = []
        groups: list[list[Tensor]] = []
        for group in outputs:
            groups.append([])
            for shard, spec in group:
                tilings.append(self._result_tiling(shard, spec, len(tilings)))
                groups[-1].append(self._stored(region, shard, tilings[-1]))
        for variable, tiling in zip(signature.variables, self._stacked, strict=True):
            changed = [ops.reshape(slices[variable], tiling.shard_shape)] if variable in scope.written else []
            groups.append([self._stored(region, shard, tiling) for shard in changed])
        self._skeleton, self._results = nest.flatten(ops, result)[1](list(range(len(tilings)))), tilings
        if variation:
            values = [shard for group in outputs for shard, _ in group]
            values += [slices[variable] for variable in signature.variables if variable in scope.written]
            unreduced = set(itertools.chain(*differing)) - scope.collective_axes
            found = variation.of(values) or [unreduced] * len(values)
            self._variation = [axes & set(owner.axes) for axes in found]
        if owner.checks_replicas and ops.is_tracing():
            owner.closure = owner.closure or Closure(ops, owner.function)
            owner.closure.remember()
        if owner.checker and ops.is_tracing():
            steps = tuple((f"collective #{n}", call.summary()) for n, call in enumerate(scope.calls, 1))
            kinds = tuple((tiling.shape, "result") for tiling in tilings)
            self._recorded = describe("manual", (*owner.options, *steps), row(len(kinds)), kinds)
            self._compare()
        return groups

    def _tensor(self, leaf: Any) -> Tensor:
        value = self._layouts.admit(leaf, "manual: a result")
        return value if self._layouts.ops.is_tensor(value) else self._layouts.ops.from_numpy(value)

    def _stored(self, region: Region, shard: Tensor, tiling: Tiling) -> Tensor:
        shard = zero_padding(self._layouts.ops, region, shard, tiling)
        return self._layouts.ops.reshape(shard, tiling.storage_shard_shape) if tiling.folded else shard

    def _result_tiling(self, shard: Tensor, spec: ShardingSpec, number: int) -> Tiling:
        name = f"manual: result {number}"
        local = self._layouts.tiling(shard.shape, spec, f"{name} on one device").shape
        shapes = self._owner.out_shapes
        if shapes is None:
            return self._layouts.tiling(
                [self._size(spec, *pair, name) for pair in enumerate(local)], spec, name
            )
        given = shapes[number] if number < len(shapes) else None
        shape = [size * spec.parts(dim) for dim, size in enumerate(local)] if given is None else given
        tiling = self._layouts.tiling(shape, spec, name)
        if tiling.shard_shape != local:
            raise ShardingError(
                f"{name} should have shape {tiling.shape}, whose shards under {spec.dims} are "
                f"{tiling.shard_shape}, but the function made a shard of {local}."
            )
        return tiling

    def _size(self, spec: ShardingSpec, dim: int, local: int, name: str) -> int:
        """Return a result's true size: that of the inputs' dimensions with the same axes and shard size."""
        sizes = {
            size
            for tiling in self._signature.tilings
            for d, size in enumerate(tiling.shape)
            if tiling.spec.axes_of(d) == spec.axes_of(dim) and tiling.shard_shape[d] == local
        }
        if len(sizes) > 1:
            raise ShardingError(
                f"{name} has shards of {local} in dimension {dim}, which may mean any of the inputs' sizes "
                f"{sorted(sizes)}. Pass out_shapes."
            )
        return sizes.pop() if sizes else local * spec.parts(dim)
