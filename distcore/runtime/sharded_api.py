"""The part of the runtime that deals with meshes, sharded tensors and variables."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from distcore.control import threads
from distcore.control.checks import INNER
from distcore.control.checks.description import LEAF, describe
from distcore.errors import ArgumentError, ShardingError
from distcore.runtime.guards import Allow, allow
from distcore.runtime.parts import RuntimeBase
from distcore.runtime.sharded import shards
from distcore.runtime.sharded.guards import checksum_option
from distcore.runtime.sharded.manual import ManualFunction, Shapes
from distcore.runtime.sharded.manual_tensor import ManualTensor
from distcore.runtime.sharded.scope import current_scope
from distcore.sharding import Mesh, ShardingSpec, Tiled, annotations
from distcore.tensors import Tensor
from distcore.tensors.dtypes import FLOATS
from distcore.tensors.totals import noted
from distcore.variables import PlacedVariable, VarWrapper


class ShardedApi(RuntimeBase):
    """A sharded tensor is the framework's own global type or, where that cannot hold the layout, `Tiled`.

    Every rank makes the same calls, in the same order.
    """

    @allow(Allow.ALWAYS)
    def mesh(self, axes: Mapping[str, int] | None = None, /, **sizes: int) -> Mesh:
        """Lay the job's devices out along named axes, major first. One size may be -1, for the rest."""
        mesh = Mesh.over(self._sharder.backend.network.devices, {**(axes or {}), **sizes} or {"data": -1})
        self._sharder.latest_mesh = mesh
        return mesh

    @allow(Allow.WHILE_OPEN)
    def to_native(self, value: Mesh | ShardingSpec) -> Any:
        """Return the framework's own mesh or sharding. Give a spec one entry for each dimension."""
        backend = self._sharder.backend
        if not isinstance(value, Mesh | ShardingSpec):
            raise ArgumentError(
                f"to_native takes a dc.Mesh or a dc.ShardingSpec, not a {type(value).__name__}."
            )
        native = backend.register(value if isinstance(value, Mesh) else value.mesh)
        if native is None:
            raise ShardingError(
                f"This process has no device in {value!r}. Call to_native on the mesh's ranks."
            )
        if isinstance(value, Mesh):
            return native
        if self._sharder.folds(value):
            raise ShardingError(f"The framework has no sharding for {value.dims}. Such tensors are dc.Tiled.")
        return backend.to_native(value, len(value.dims))

    @allow(Allow.ALWAYS)
    def from_native(self, native: Any) -> Mesh | ShardingSpec:
        """Return the value for one of the framework's meshes or shardings."""
        return self._sharder.backend.from_native(native)

    # Placing

    @allow(Allow.WHILE_OPEN)
    def shard(self, array: Any, spec: ShardingSpec, *, name: str = "shard: the tensor") -> Any:
        """Split a value that every process has whole. `name` is what errors call it."""
        return self._place("shard", array, spec, name)

    @allow(Allow.WHILE_OPEN)
    def reshard(
        self,
        tensor: Any,
        spec: ShardingSpec,
        *,
        source: ShardingSpec | None = None,
        name: str = "reshard: the tensor",
    ) -> Any:
        """Move a tensor to another spec, on any mesh of the same devices.

        Traced code cannot read a native tensor's layout, so there the framework's compiler chooses the
        collectives, unless `source` gives the layout.
        """
        return self._place("reshard", tensor, spec, name, source)

    @allow(Allow.THREADS)
    def from_local_shards(
        self,
        shards: Any,
        spec: ShardingSpec,
        shape: Sequence[int] | None = None,
        *,
        check_replicas: bool = True,
    ) -> Any:
        """Assemble a sharded tensor from a shard for each of this process's devices in the mesh, by id.

        Without `shape`, the ranks work it out together. With `check_replicas`, shards that the spec makes
        copies of each other need the same bits.
        """
        if shape is None:
            threads.require_owner_thread("from_local_shards without a shape", "Or pass the shape.")
        if isinstance(spec, ShardingSpec) and (checker := self._sharder.checker_of(spec)):
            options = (
                ("spec", spec),
                ("mesh", spec.mesh),
                ("shape", shape),
                ("check_replicas", check_replicas),
            )
            checker.check(describe("from_local_shards", options))
        tensor = self._sharder.from_local_shards(shards, spec, shape)
        if check_replicas and threads.acts_for_owner() and not self._sharder.ops.is_tracing():
            self._sharder.check_replicas(tensor, "from_local_shards: the tensor")
        return tensor

    @allow(Allow.WHILE_OPEN)
    def replicate(self, tensor: Any, mesh: Mesh | None = None, *, use_sharding_op: bool = True) -> Any:
        """Put the whole tensor on every device of a mesh: by default its own, or the default mesh."""
        shape, held = self._look_at(tensor)
        mesh = mesh or (held or self._sharder.whole_spec(0)).mesh
        return self._annotate(tensor, annotations.replicate_spec(shape, mesh), use_sharding_op)

    @allow(Allow.WHILE_OPEN)
    def split(
        self,
        tensor: Any,
        dim: int,
        num_devices: int | None,
        *,
        use_sharding_op: bool = True,
        input_shape: Sequence[int] | None = None,
    ) -> Any:
        """Split one dimension over devices 0 to `num_devices` - 1. None or 1 leaves the tensor alone."""
        spec = annotations.split_spec(self._look_at(tensor)[0], dim, num_devices, input_shape=input_shape)
        return self._annotate(tensor, spec, use_sharding_op)

    @allow(Allow.WHILE_OPEN)
    def mesh_split(
        self,
        tensor: Any,
        mesh: Mesh | None,
        mapping: Sequence[Any] | None,
        *,
        use_sharding_op: bool = True,
        unspecified_dims: Sequence[int] | None = None,
    ) -> Any:
        """Split by a mapping that gives each dimension an axis, by name or position, or -1 for none.

        Enclosing `dim_prefix` scopes supply the leading entries. An unspecified dimension may stay split
        further than the mapping says. With ``use_sharding_op=False`` a variable is resharded in place.
        """
        shape, held = self._look_at(tensor)
        spec = annotations.mesh_split_spec(
            shape,
            mesh,
            mapping,
            unspecified_dims=unspecified_dims,
            use_sharding_op=use_sharding_op,
            current=held,
        )
        if spec is not None and unspecified_dims and held is None:
            return self._sharder.shard_loosely(tensor, spec, [dim % len(shape) for dim in unspecified_dims])
        return self._annotate(tensor, spec, use_sharding_op)

    @allow(Allow.WHILE_OPEN)
    def reshape_dim(self, tensor: Any, dim: int, segments: int | None) -> Any:
        """Turn a dimension of size s into two, of sizes `segments` and s / `segments`."""
        return self._sharder.reshape_dim(tensor, dim, segments)

    # Reading

    @allow(Allow.ALWAYS)
    def spec_of(self, tensor: Any) -> ShardingSpec:
        """Return how a tensor or a variable is split. An ordinary one is replicated. Not in traced code."""
        if isinstance(tensor, Tiled | VarWrapper):
            return tensor.spec
        if self._sharder.backend.is_variable(tensor):
            return self.wrap(tensor).spec
        native, tiling = shards.read_layout(self._sharder, tensor, "spec_of")
        return tiling.spec if tiling else self._sharder.whole_spec(len(native.shape))

    @allow(Allow.THREADS | Allow.CLOSED)
    def local_shards(self, tensor: Any) -> list[Tensor]:
        """Return an ordinary tensor, without padding, for each of this process's devices in the mesh."""
        return self._sharder.local_shards(tensor)

    @allow(Allow.THREADS)
    def gather(self, tree: Any) -> Any:
        """Return the whole of a tensor, or of each in a nest, as NumPy. All ranks of the job call this."""
        if self._sharder.backend.is_variable(tree):  # It may be a nest too, and would come back as one.
            tree = self._sharder.backend.as_stored(tree)
        return self._sharder.map_values(lambda value: noted(self._sharder.gather(value)), tree)

    @allow(Allow.WHILE_OPEN)
    def untile(self, tree: Any) -> Any:
        """Replace each `Tiled` in a nest by a native tensor, gathering the dimensions that need it."""
        return self._sharder.map_values(self._sharder.untile, self._training.for_use(tree))

    # Per-device code

    @allow(Allow.ALWAYS)
    def manual(
        self,
        fn: Callable[..., Any],
        in_specs: Any,
        out_specs: Any,
        *,
        axes: str | Sequence[str] | None = None,
        out_shapes: Shapes | None = None,
    ) -> Callable[..., Any]:
        """Turn a pure function of one device's shards into a differentiable function of sharded tensors.

        Inside, collectives run over devices, and `axis_index` gives the device's place. Shards are padded
        with zeros to one size.

        Args:
            in_specs: A spec for all arguments, or one entry for each: a spec, or a nest of specs.
            out_specs: The same for the result. Devices along an axis that a spec leaves out must agree.
            axes: The axes that are manual, by default all. The framework lays out the others.
            out_shapes: The true shape of each result, or None for one without padding. By default a
                dimension has the size of the inputs' dimensions with the same axes and shard size.
        """
        return ManualFunction(self._sharder, fn, in_specs, out_specs, axes, out_shapes, checks_replicas=True)

    @allow(Allow.WHILE_OPEN)
    def auto_to_manual(self, tensor: Any, spec: ShardingSpec) -> ManualTensor:
        """Return each device's padded shard of a tensor, as a value of its own."""
        return self._sharder.auto_to_manual(tensor, spec)

    @allow(Allow.WHILE_OPEN)
    def manual_to_auto(
        self, tensor: ManualTensor, spec: ShardingSpec, shape: Sequence[int] | None = None
    ) -> Any:
        """Return the tensor whose shards these are. Give `shape` to cut padding off."""
        return self._sharder.manual_to_auto(tensor, spec, shape)

    # Variables

    @allow(Allow.WHILE_OPEN)
    def variable(self, array: Any, spec: ShardingSpec | None = None, *, trainable: bool = True) -> VarWrapper:
        """Make a variable of the framework, sharded if there is a spec or the value is. Floats can train."""
        sharder, name = self._sharder, "variable: the value"
        value = sharder.admit(array, name) if spec is None else self._place("variable", array, spec, name)
        native, tiling = sharder.unpack(value)
        if native is None:
            raise ShardingError(
                f"This process has no device in {value.spec.mesh!r}. Make the variable on its ranks."
            )
        with sharder.exact(value):
            native = native if sharder.ops.is_tensor(native) else sharder.ops.from_numpy(native)
            storage = sharder.backend.new_variable(native, trainable and sharder.dtype(value) in FLOATS)
            return PlacedVariable(sharder, storage, tiling)

    @allow(Allow.ALWAYS)
    def wrap(self, native: Any) -> VarWrapper:
        """Wrap one of the framework's variables, reading its sharding. A wrapper is returned as it is."""
        if isinstance(native, VarWrapper):
            return native
        storage = self._sharder.backend.wrap_variable(native)
        if storage is None:
            raise ArgumentError(
                f"A {type(native).__name__} is not a variable of this backend. Make one with rt.variable."
            )
        stored = self._sharder.backend.as_stored(native)
        tiling = self._sharder.unpack(storage.read() if stored is native else stored)[1]
        return PlacedVariable(self._sharder, storage, tiling)

    def _place(
        self, call: str, value: Any, spec: ShardingSpec, name: str, source: ShardingSpec | None = None
    ) -> Any:
        with self._comparing(call, value, spec, name, source) as admitted:
            return self._sharder.shard(admitted, spec, name, source)

    @contextlib.contextmanager
    def _comparing(
        self, call_name: str, value: Any, spec: ShardingSpec, name: str, source: ShardingSpec | None = None
    ) -> Iterator[Any]:
        """Return the scope in which to place a value, once the mesh's ranks agree on what and where."""
        sharder = self._sharder
        if not isinstance(spec, ShardingSpec) or (checker := self._sharder.checker_of(spec)) is None:
            yield value
            return
        is_traced = sharder.ops.is_tracing()
        with INNER if is_traced else checker.call(call_name) as call:
            value = sharder.admit(value, name)
            shape, _ = sharder.fitted(value.shape, spec, name)
            if not is_traced and (held := sharder.unpack(value)[1]):
                source = held.spec
            checksum = checksum_option(checker, [value])
            options = ("spec", spec), ("mesh", spec.mesh), ("source", source), *checksum
            description = describe(call_name, options, LEAF, ((shape, sharder.dtype(value)),))
            if is_traced:
                checker.check(description)
            call.adopt(description)
            call.settle()
            yield value

    def _look_at(self, tensor: Any) -> tuple[tuple[int, ...], ShardingSpec | None]:
        if isinstance(tensor, VarWrapper):
            return tensor.shape, tensor.spec
        value = self._sharder.admit(tensor, "The tensor")
        # A per-device value's own layout, if it has one, is over the automatic axes alone.
        tiling = None if current_scope() else self._sharder.unpack(value)[1]
        return tuple(value.shape), tiling.spec if tiling else None

    def _annotate(self, tensor: Any, spec: ShardingSpec | None, use_sharding_op: bool) -> Any:
        if spec is None:
            return tensor
        wrapped = isinstance(tensor, VarWrapper)
        if use_sharding_op or not (wrapped or self._sharder.backend.is_variable(tensor)):
            return self._place("shard", tensor, spec, "The tensor")
        variable = self.wrap(tensor)
        with self._comparing("reshard", variable, spec, "The variable"):
            variable.reshard(spec)
        return variable if wrapped or isinstance(variable.value(), Tiled) else variable.raw_var
