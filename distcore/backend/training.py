"""A framework's side of training."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from distcore import collectives
from distcore.allreduce import Peers, Reduction
from distcore.backend.alignment import Alignment
from distcore.backend.digests import Digests
from distcore.backend.draws import HOST, Generators
from distcore.backend.network import Network
from distcore.cluster.infeed import InfeedContext
from distcore.collectives.operands import Operands
from distcore.control import threads
from distcore.errors import ArgumentError, ShardingError, UnsupportedError
from distcore.parallel import Layout, ParallelModel
from distcore.parameters import Parameter
from distcore.plans import Plan
from distcore.sharding import ShardingSpec
from distcore.tensors import Tensor, examples, nest
from distcore.tensors.dtypes import accumulator
from distcore.variables.wrapper import Placement

_MEAN = Reduction("mean")


class Step(NamedTuple):
    """What one optimizer step saw and left, by `Parameter.path`, in values that `Runtime.gather` takes."""

    loss: Tensor
    gradients: Mapping[str, Any]
    state: Mapping[str, Any]
    """The parameters and other state, such as batch statistics, after the update. Not random state."""


class ShardedBatches:
    """What `Runtime.shard_batches` returns, unless `Training.shard_source` has replaced it."""

    remainder: str

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError


class Feed(Iterable[Any], Protocol):
    """Iterates over a source of global batches, sharding each. See `Training.shard_source`."""

    remainder: str
    position: Any
    """Has the pass's `number`, its `batches` so far, `was_loaded`, and ``seeds(training)`` for its draws.

    Its `workers` is a dict of plain values for their random state, which is saved. Replace it, never edit it.
    """
    taken: int | None
    """Set this to the count that `indices` gave, before giving that batch."""

    def positions(self, rows: int) -> list[int]:
        """Return which rows of a global batch of that many this process needs. If none, skip the batch."""

    def finish(self, own: Any, rows: int) -> Any:
        """Return the feed's item for a global batch of that many rows, from only those at `positions`."""

    def split(self, tree: Any, examples: int) -> Iterator[Any]:
        """Yield the feed's item, if it has one, for a whole batch that was collated from so many examples."""

    def indices(
        self, read: Callable[[], Iterator[list[Any]]], size: int | None, load: Callable[[list[Any]], Any]
    ) -> Iterator[tuple[list[Any], int]]:
        """Yield the batches of indices left after a checkpoint, each with the examples up to its end."""


class Training(Digests, ABC):
    """Keeps a model equal to the one that a single device would train.

    Where processes compute on their own rows, a gradient is the *mean* of theirs. A loss from `Runtime.mean`
    and a plain mean over equal shares of the batch then both give the gradient of one device.
    """

    global_batches: ClassVar[bool] = False
    """Whether a batch is a global tensor when `rows` is set. If not, each process gets its own rows."""

    def __init__(self, network: Network, placement: Placement) -> None:
        self.network = network
        self.placement = placement
        self.ops = network.ops
        self.rows: ShardingSpec | None = None
        """How the first dimension of a batch is split. None is plain data parallelism."""
        self.alignment = Alignment(network.checker(), self.generators, network.last_steps)

    # Models

    @abstractmethod
    def distribute(self, model: Any, optimizer: Any, reduction: Reduction, plan: Plan) -> tuple[Any, Any]:
        """Lay out rank 0's state as `lay_out` says, and have gradients reduced by `reduction` from now on.

        The optimizer may be None. A model that is laid out by this plan already keeps its state. Besides the
        framework's own kinds, a nest of tensors is a model, at least under a plan that splits nothing.
        """

    @abstractmethod
    def create(self, factory: Callable[[], Any], reduction: Reduction, plan: Plan) -> Any:
        """Return what distributing the factory's model would, without ever holding the whole of it."""

    def parallelize(self, model: ParallelModel, plan: Plan) -> None:
        """Resolve a plan for a model, and apply the layout technique by technique. For `distribute`."""
        model.apply(self.lay_out(plan, model.parameters()))

    def lay_out(self, plan: Plan, parameters: Sequence[Parameter]) -> Layout:
        """Apply a plan to a model's parameters, and split batches to match from now on."""
        layout = plan.apply(parameters, self.network.devices)
        self.rows = None if layout.is_data_parallel else ShardingSpec(layout.mesh, (layout.batch_axes,))
        return layout

    def for_use(self, tree: Any) -> Any:
        """Return a nest as `Runtime.untile` should see it. A compiler can be told a model's layout here."""
        return tree

    # Gradients

    @abstractmethod
    def value_and_grad(self, loss_fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
        """Return a function of (model, *args) that gives the loss and its gradients, both reduced."""

    @abstractmethod
    def stepper(
        self, model: Any, optimizer: Any, loss_fn: Callable[[Any, Any], Tensor], distributed: bool
    ) -> Callable[[Any], Step]:
        """Return a function that trains on one batch, with the framework's own autodiff and this optimizer.

        If the model is not `distributed`, only this process runs it, and nothing may communicate.
        """

    def defers(self, model: Any) -> bool:
        """Whether the model was distributed with ``defer=True``."""
        return False

    def flush(self, model: Any) -> Any:
        """See `Runtime.flush_gradients`. Called only for a model that `defers`."""
        raise UnsupportedError("This backend does not defer gradients.")

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Return a scope in which gradients that the framework accumulates are not yet reduced."""
        return contextlib.nullcontext()

    def gradients_in(self, tree: Any) -> Any:
        """Return a nest of gradients. Where parameters hold their gradients, a model stands for those."""
        return tree

    def keep_gradients(self, model: Any, gradients: Any) -> None:
        """Store gradients shaped like `value_and_grad`'s where the framework's optimizers look for them."""

    def sum_of_squares(self, gradients: Sequence[Tensor]) -> Tensor:
        """Return one scalar for reduced gradients, ordinary or global, counting each element once."""
        wide = [self.ops.cast(tensor, accumulator(self.ops.dtype(tensor))) for tensor in gradients]
        return sum(self.ops.cast(self.ops.sum(tensor * tensor), "float32") for tensor in wide)

    def scale(self, gradient: Tensor, factor: Tensor) -> Tensor:
        """Multiply a gradient by a scalar made from `sum_of_squares`, in place if parameters hold it."""
        return gradient * self.ops.cast(factor, self.ops.dtype(gradient))

    # Batches

    @property
    def batch_shards(self) -> int:
        """The number of equal parts into which a batch is cut."""
        return self.network.world_size if self.rows is None else self.rows.parts(0)

    @property
    def batches_look_whole(self) -> bool:
        """Whether the tensors of a sharded batch have the whole batch's shape, as its lists then must."""
        return self.global_batches and self.rows is not None

    def shards_of(self, rank: int) -> list[int]:
        """Return which of those parts a process holds, in ascending order."""
        if self.rows is None:
            each = self.batch_shards // self.network.world_size
            return list(range(rank * each, (rank + 1) * each))
        mesh, axes = self.rows.mesh, self.rows.axes_of(0)
        return sorted({mesh.index(device.id, axes) for device in self.network.devices if device.rank == rank})

    def infeed(self) -> InfeedContext:
        """Return this process's place among the groups of processes that hold the same rows."""
        shares = sorted({tuple(self.shards_of(rank)) for rank in range(self.network.world_size)})
        if sum(map(len, shares)) != self.batch_shards or len(set(map(len, shares))) > 1:
            raise ShardingError(
                f"Under {self.rows!r} processes hold overlapping parts of a batch, so they cannot each read "
                "a share of the input. Change the mesh or the devices per process, or pass global batches."
            )
        return InfeedContext(shares.index(tuple(self.shards_of(self.network.rank))), len(shares))

    def batch_peers(self) -> Peers:
        """Return this process and those with the other rows of a batch."""
        if self.rows is None:
            return self.network.world()
        return self.network.along(self.rows.mesh, self.rows.axes_of(0))

    def shard_rows(self, rows: Tensor | np.ndarray) -> Tensor:
        """Place one tensor of a global batch. Its rows divide by `batch_shards`, or it is a scalar."""
        if self.rows is not None and self.global_batches:
            return self.placement.shard(rows, ShardingSpec(self.rows.mesh, self.rows.dims[: len(rows.shape)]))
        if len(rows.shape):
            mine = self.shards_of(self.network.rank)
            share = (self.ops.shape(rows) if self.ops.is_tensor(rows) else rows.shape)[0] // self.batch_shards
            rows = rows[mine[0] * share : (mine[-1] + 1) * share]
        return rows if self.ops.is_tensor(rows) else self.ops.from_numpy(rows)

    def join_rows(self, own: Tensor | np.ndarray) -> Tensor:
        """Return what `shard_rows` would, from only the parts that this process holds, concatenated."""
        if self.rows is None or not self.global_batches:
            return own if self.ops.is_tensor(own) else self.ops.from_numpy(own)
        return self.join_global_rows(own, self.rows)

    def join_global_rows(self, own: Tensor | np.ndarray, rows: ShardingSpec) -> Tensor:
        """Make a global tensor from this process's parts of a batch."""
        mine = self.shards_of(self.network.rank)
        share = own.shape[0] // len(mine)
        places = [mine.index(rows.mesh.index(d.id, rows.axes_of(0))) for d in self.network.local_devices]
        parts = [own[place * share : (place + 1) * share] for place in places]
        return self.placement.from_local_shards(parts, rows, (share * self.batch_shards, *own.shape[1:]))

    def place_whole(self, value: Tensor | np.ndarray) -> Tensor:
        """Place a tensor of a batch that is not split, such as one example's."""
        return value if self.ops.is_tensor(value) else self.ops.from_numpy(value)

    def traced_fingerprints(self, field: Any) -> list[Tensor]:
        """Return numeric tensors by which ranks compare a batch's field whenever the traced function runs."""
        return []

    def generators(self) -> Generators:
        """Return the generators that unseeded calls draw from. A backend adds its framework's."""
        return HOST

    def align_generators(self) -> None:
        """Give all ranks rank 0's state of the `generators`, in one small exchange if they have it already.

        Every rank must call this. It does nothing on an input thread, or while code is traced.
        """
        if threads.is_owner_thread() and not self.ops.is_tracing():
            self.alignment.poll("aligning the random generators")

    def mark_fields(self, tensors: Mapping[str, Any]) -> None:
        """Tell a batch's placed tensors their paths, if the backend compares what ranks do with each."""

    def mark_padding(self, batch: Any, real: np.ndarray) -> Any:
        """Return a sharded batch whose padding batch norm will leave out.

        `real` has a bool for each row of the global batch, and at least one is false.
        """
        return batch

    def per_rank(self) -> contextlib.AbstractContextManager[None]:
        """See `Runtime.per_rank`. This default suits a backend whose batches are global tensors."""
        if self.network.world_size > 1:
            raise UnsupportedError(
                "per_rank: this backend's batches are global tensors. Use rt.manual for code that runs on "
                "each device's own rows."
            )
        return contextlib.nullcontext()

    def watch_gradients(self, tell: Callable[[], None]) -> None:
        """From now on, call a function for each backward pass, also each time that compiled code runs one.

        That shows a feed which of its batches have been trained on. Every feed passes the same function.
        """

    def shard_source(self, source: Any, feed: Feed) -> Any:
        """Return the feed, or something better for one of the framework's own input pipelines."""
        return feed

    def watch_order(self, source: Any, shares: int) -> Callable[[], int]:
        """Return a function that gives a checksum of how a pipeline shuffles before it takes one of `shares`.

        It is called for each batch of one pass, and the ranks' results go to `require_one_order`.
        """
        return lambda: 0

    @staticmethod
    def require_one_order(checksums: Sequence[int]) -> None:
        """Raise an error unless the results of `watch_order` show that the ranks' shares cannot overlap."""
        if len(set(checksums)) > 1:
            raise ArgumentError(
                "Ranks have a dataset in different orders before each takes its share, so the shares would "
                "overlap. Shuffle after taking the share. Or keep the order deterministic, give a shuffle "
                "and list_files one seed on all ranks, and iterate over the dataset equally often on each."
            )

    def terms_of_mean(self, values: Any, weight: Any) -> tuple[Callable[[Tensor], Tensor], Any, Any]:
        """Return how to add up the ranks' terms of a mean, and the values and weights of this rank's."""
        return self.sum_over_batch, values, weight

    def checked_copy(self, mean: Tensor) -> Tensor:
        """Return the mean of a replicated tensor, where a backend may check that the copies were alike."""
        return mean

    def sum_over_batch(self, partial: Tensor) -> Tensor:
        """Add up, differentiably, what each shard of the batch computed."""
        peers = self.batch_peers()

        def total(tensor: Tensor) -> Tensor:
            with peers.routine():
                return Reduction("sum")(peers, [self.ops.operand(tensor)])[0]

        return partial if peers.size == 1 else self.ops.linear(total, total, partial)

    def first_ranks(self) -> list[int]:
        """Return, for each rank, the first one that holds the same rows."""
        shares = [tuple(self.shards_of(rank)) for rank in range(self.network.world_size)]
        first = {share: rank for rank, share in reversed(list(enumerate(shares)))}
        return [first[share] for share in shares]

    @staticmethod
    def is_per_rank() -> bool:
        """Whether this thread is inside `Runtime.per_rank`."""
        return examples.is_per_rank()

    # Losses

    def split_loss(self, output: Any, has_aux: bool, is_loss: Callable[[Any], bool]) -> tuple[Tensor, Any]:
        """Return the loss and auxiliary values in a function's output. `is_loss` knows a float scalar."""
        if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            raise ArgumentError("value_and_grad: with has_aux=True, the function must return (loss, aux).")
        loss, aux = output if has_aux else (output, None)
        if not is_loss(loss):
            found = type(loss).__name__
            if self.ops.is_tensor(loss):
                found = f"{self.ops.dtype(loss)} of shape {tuple(self.ops.shape(loss))}"
            raise ArgumentError(
                f"value_and_grad: the loss is a {found}. Return a floating scalar, such as rt.mean gives, "
                "or (loss, aux) with has_aux=True."
            )
        return loss, aux

    def average_scalars(self, tree: Any, is_own: Callable[[Any], bool]) -> Any:
        """Average over the ranks those leaves of a nest that `is_own` picks, unless they are global."""
        ops = self.ops
        leaves, rebuild = nest.flatten(ops, tree)
        own = {
            i: x for i, x in enumerate(leaves) if is_own(x) and not (ops.is_tensor(x) and ops.is_global(x))
        }
        with (world := self.network.world()).routine():
            means = collectives.all_reduce(world, Operands(ops, "value_and_grad", own), _MEAN)
        return rebuild([means.get(i, leaf) for i, leaf in enumerate(leaves)])
