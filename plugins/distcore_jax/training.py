"""Training on JAX: parameters laid out on a `Mesh` by their `ShardingSpec`s, and batches split by rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from distcore import PerExample, Plan, UnsupportedError
from distcore.allreduce import Reduction
from distcore.backend import Network, Placement, Step, Training, require_owner_thread
from distcore.sharding import Mesh, ShardingSpec
from distcore.tensors import Tensor
from distcore_jax import _private
from distcore_jax.collectives import line_mesh
from distcore_jax.guards import dispatch, padded_rows
from distcore_jax.guards.local_values import LocalValues, is_local
from distcore_jax.models import replicas, stepping, structure, trees
from distcore_jax.models.exchange import Exchanges
from distcore_jax.models.sharded_init import ShardedInit
from distcore_jax.models.sharded_parameter import ParameterLayout, is_staged
from distcore_jax.models.trees import Path
from distcore_jax.parallel.data import warn_if_chosen
from distcore_jax.parallel.data.gradients import DATA, ShardedGradients, delay_reduced
from distcore_jax.parallel.data.rows import Inseparable
from distcore_jax.parallel.fsdp import schedule_gathers
from distcore_jax.parallel.model import JaxModel
from distcore_jax.parallel.registry import Registry
from distcore_jax.sharded import arrays

# So that a batch with such a list passes into a compiled function.
jax.tree_util.register_pytree_node(
    PerExample, lambda each: (list(each), each.positions), lambda rows, entries: PerExample(entries, rows)
)


class JaxTraining(Training):
    global_batches = True

    def __init__(self, network: Network, placement: Placement, devices: Sequence[jax.Device]) -> None:
        super().__init__(network, placement)
        self._mesh = line_mesh(devices, DATA)
        self._local = LocalValues(self)
        self._sharded = ShardedGradients(network, self._mesh, self._local)
        self._batch_rows: set[int] = set()
        self._native_mesh = functools.cache(self._make_mesh)
        on_cpus = network.world_size == len(devices) > 1 and devices[0].platform == "cpu"
        self._registry = Registry(self._mesh, self._local, on_cpus)
        if len(devices) > 1:
            dispatch.watch(self._local)

    def close(self) -> None:
        """Stop comparing the arguments of compiled functions."""
        dispatch.unwatch(self._local)

    def watch_gradients(self, tell: Callable[[], None]) -> None:
        dispatch.watch_gradients(tell)

    def distribute(self, model: Any, optimizer: Any, reduction: Reduction, plan: Plan) -> tuple[Any, Any]:
        structure.check_model(model)
        if self._registry.holds_gradients(structure.parameters(model)):
            raise UnsupportedError(
                "distribute: a model with the same names and shapes defers its gradients, and JAX's traced "
                "code cannot tell the two apart. Call rt.flush_gradients on that one if it is finished, or "
                "distribute both in one nest and differentiate them together."
            )
        self._compare("distribute", (), {"model": model, "optimizer": optimizer}, always=True)
        handle = self._handle(model, optimizer, reduction)
        self.parallelize(handle, plan)
        return handle.model, handle.optimizer

    def create(self, factory: Callable[[], Any], reduction: Reduction, plan: Plan) -> Any:
        if plan.splits_model:
            init = ShardedInit(factory)
            outline = self._handle(init.model, None, reduction)
            outline.layout = self.lay_out(plan, outline.parameters())
            if outline.layouts is not None:
                factory = functools.partial(init.build, outline.layouts, self.network, self._local)
        return self.distribute(factory(), None, reduction, plan)[0]

    def defers(self, model: Any) -> bool:
        return self._registry.defers(structure.parameters(model))

    def flush(self, model: Any) -> Any:
        params = structure.parameters(model)
        reduction = self._registry.reduction(params)
        self._registry.flushed(params)
        held = delay_reduced(reduction, self._mesh, jax.tree.map(jax.numpy.zeros_like, params))
        return jax.tree.map(arrays.lay_out_like, held, params)

    def for_use(self, tree: Any) -> Any:
        layouts = self._registry.layouts(tree)
        is_traced = layouts and any(map(is_staged, jax.tree.leaves(tree)))
        return self._registry.for_use(tree, layouts) if is_traced else tree

    def stepper(
        self, model: Any, optimizer: Any, loss_fn: Callable[[Any, Any], Tensor], distributed: bool
    ) -> Callable[[Any], Step]:
        value_and_grad = functools.partial(self.value_and_grad, has_aux=False) if distributed else None
        return stepping.stepper(model, optimizer, loss_fn, value_and_grad)

    @property
    def batch_shards(self) -> int:
        return int(self._mesh.size) if self.rows is None else self.rows.parts(0)

    @property
    def batches_look_whole(self) -> bool:
        return True

    def place_whole(self, value: Tensor | np.ndarray) -> Tensor:
        return (
            value
            if self.ops.is_traced(value)
            else replicas.place(value, self._batch_sharding(0), "shard_batch")
        )

    def fingerprint(self, tensor: Tensor) -> Any:
        return replicas.fingerprint(tensor, self.sample)

    def shard_rows(self, rows: Tensor | np.ndarray) -> Tensor:
        sharding = self._batch_sharding(rows.ndim)
        self._batch_rows.update(rows.shape[:1])
        if self.ops.is_traced(rows):
            self._local.note_step()
            require_owner_thread("Compiled code that calls shard_batch")
            return jax.lax.with_sharding_constraint(rows, sharding)
        self._local.drift.note_batch()
        return replicas.place(rows, sharding, "shard_batch")

    def join_rows(self, own: Tensor | np.ndarray) -> Tensor:
        self._local.drift.note_batch()
        mine, sharding = self.shards_of(self.network.rank), self._batch_sharding(1)
        share, parts = own.shape[0] // len(mine), {}
        for device, (index,) in sharding.addressable_devices_indices_map((self.batch_shards,)).items():
            start = mine.index(index.start or 0) * share
            parts[device] = slice(start, start + share)
        shape = (share * self.batch_shards, *own.shape[1:])
        self._batch_rows.add(shape[0])
        return replicas.place_parts(own, parts, shape, sharding, "shard_batches")

    def mark_padding(self, batch: Any, real: np.ndarray) -> Any:
        padded_rows.mark(jax.tree.leaves(batch), real)
        return batch

    def checked_copy(self, mean: Tensor) -> Tensor:
        self._local.note_step()
        copy = None if self.ops.is_tracing() else _private.concrete_value(mean)
        if copy is not None and copy.sharding.num_devices == self._mesh.size:
            self._local.check_mean(copy)
        return mean

    def sum_over_batch(self, partial: Tensor) -> Tensor:
        if self.ops.is_tracing():
            require_owner_thread("Compiled code that calls mean")
            self._local.note_step()
        if self.network.world_size == 1 or _is_global(partial):
            return partial
        if _private.concrete_value(partial) is None:
            # A value that comes from two meshes names neither, but a program with one global input is global.
            kinds = (getattr(kind, "sharding", None) for kind in _private.program_inputs())
            if any(sharding is not None and sharding.mesh.size > 1 for sharding in kinds):
                return partial
            raise UnsupportedError(
                "mean: under jax.jit the values must come from global arrays. Pass the batch through "
                "rt.shard_batch, or call rt.mean outside jax.jit."
            )
        return super().sum_over_batch(partial)

    def value_and_grad(self, loss_fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
        @functools.wraps(loss_fn)
        def evaluate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            layouts = self._registry.layouts(structure.parameters(model))

            def on_values(model: Any, /, *args: Any, **kwargs: Any) -> Any:
                args, kwargs = self._registry.for_use((args, kwargs), {})
                return loss_fn(self._registry.for_use(model, layouts), *args, **kwargs)

            objective = structure.Objective(on_values, has_aux, model, args, kwargs)
            with padded_rows.scope(padded_rows.real_rows(objective.arguments, self._local.parameter_shapes)):
                (loss, (aux, changes)), gradients = self._differentiate(objective, layouts)
            objective.commit(changes)
            if not (layouts and _private.is_staging()):
                gradients = jax.tree.map(arrays.lay_out_like, gradients, objective.params)
            return ((loss, aux) if has_aux else loss), gradients

        return evaluate

    def _differentiate(self, objective: structure.Objective, layouts: dict[Path, ParameterLayout]) -> Any:
        reduction = self._registry.reduction(objective.params)
        inputs = objective.params, objective.arguments, objective.state
        plain = jax.value_and_grad(objective, has_aux=True)

        def by_compiler() -> Any:
            value, gradients = plain(*inputs)
            if reduction.defer:
                gradients = delay_reduced(reduction, self._mesh, gradients)
            return value, gradients

        if self._mesh.size == 1:
            return by_compiler()
        if not any(_is_global(leaf) for leaf in jax.tree.leaves(inputs) if self.ops.is_tensor(leaf)):
            return self._average_processes(plain(*inputs), reduction.stateless())
        self._check_local(objective.arguments)
        arrays_in = {
            "model": objective.params,
            "arguments": [each for each in objective.arguments if each.ndim],
        }
        with self.network.world().routine():
            self._compare("value_and_grad", reduction.options, arrays_in)
        if layouts:
            return schedule_gathers(plain, layouts, self._exchanges(reduction), *inputs)
        try:
            if not (_private.is_eager() or _private.is_staging()):
                raise Inseparable("it runs under a transformation other than jax.jit")
            if not all(map(self._is_data_parallel, jax.tree.leaves(inputs))):
                raise Inseparable("it takes arrays on a mesh of their own")
            return self._sharded(objective, self._find_rows(objective.arguments), reduction)
        except Inseparable as reason:
            warn_if_chosen(reduction, f"The loss function cannot run shard by shard: {reason}.")
        return by_compiler()

    def _exchanges(self, reduction: Reduction) -> Callable[..., Exchanges] | None:
        """Return what moves a step's collectives to the shared-memory kernel, or None if XLA keeps them."""
        exchanges = self._registry.exchanges
        if exchanges is None or reduction.transport == "native" or not self._registry.may_share_memory:
            return None
        return functools.partial(exchanges, self.network, self._batch_rows)

    def _compare(self, name: str, options: Any, tree: Any, *, always: bool = False) -> None:
        """Check that all ranks pass arrays of the same shapes, which XLA assumes."""
        if self.network.world_size > 1:
            found = [entry for entry in trees.entries(tree) if trees.is_tensor(entry.value)]
            kinds = [(".".join(e.path), (tuple(e.value.shape), str(e.value.dtype))) for e in found]
            self.network.world().compare(name, kinds, options, always=always)

    def _check_local(self, arguments: list[Any]) -> None:
        """Compare what only this process has, now or whenever the function that is being traced runs."""
        self._local.note_step()
        values = dict(enumerate(map(_private.value_behind, arguments)))
        local = {f"array {i} of its arguments": each for i, each in values.items() if is_local(each)}
        if local and not self.ops.is_tracing():
            self._local.require_same("value_and_grad", local)

    def _is_data_parallel(self, leaf: Any) -> bool:
        if not self.ops.is_tensor(leaf) or not _is_global(leaf):
            return True
        if (value := _private.concrete_value(leaf)) is None:
            return bool(jax.typeof(leaf).sharding.mesh.shape_tuple == self._mesh.shape_tuple)
        return _private.device_order(value.sharding) == tuple(self._mesh.devices.flat)

    def _find_rows(self, arguments: list[Any]) -> int:
        for argument in arguments:
            if (
                argument.ndim
                and argument.shape[0] in self._batch_rows
                and not argument.shape[0] % self._mesh.size
            ):
                return int(argument.shape[0])
        raise Inseparable("none of its arguments comes from shard_batch")

    def _average_processes(self, result: Any, reduction: Reduction) -> Any:
        """Finish a call in which nothing is global, so that each process has worked on its own batch."""
        (loss, extra), gradients = result
        peers = self.network.world()
        if peers.size == 1 or _is_global(loss):
            return result
        if _private.is_staging():
            raise UnsupportedError(
                "value_and_grad: under jax.jit the batch must be global. Pass it through rt.shard_batch."
            )
        leaves, treedef = jax.tree.flatten(gradients)
        (loss,) = reduction.for_scalars("mean")(peers, [self.ops.operand(loss)])
        return (loss, extra), treedef.unflatten(reduction(peers, leaves))

    def _handle(self, model: Any, optimizer: Any, reduction: Reduction) -> JaxModel:
        return JaxModel(self.network, self._registry, self._native_mesh, model, optimizer, reduction)

    def _make_mesh(self, mesh: Mesh) -> jax.sharding.Mesh:
        return self.placement.shard(np.zeros((), np.float32), ShardingSpec.replicated(mesh)).sharding.mesh

    def _batch_sharding(self, ndim: int) -> NamedSharding:
        if self.rows is None:
            return NamedSharding(self._mesh, PartitionSpec(*(DATA,)[:ndim]))
        return NamedSharding(self._native_mesh(self.rows.mesh), PartitionSpec(*self.rows.dims[:ndim]))


def _is_global(tensor: jax.Array) -> bool:
    """Whether a value, traced or not, lies on several devices. Its type names the mesh, if not the layout."""
    value = _private.concrete_value(tensor)
    return bool((jax.typeof(tensor).sharding.mesh.size if value is None else value.sharding.num_devices) > 1)
