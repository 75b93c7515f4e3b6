"""Running a function on this rank's shards. Importing this takes a second."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from distcore import ShardingError
from distcore.allreduce import Group, Peers
from distcore.backend import Body, Region
from distcore.sharding import Mesh, ShardingSpec
from distcore.tensors import Tensor, TensorOps, nest
from distcore_torch.rows.calls import changed_by
from distcore_torch.sharded.dtensors import DTensors
from distcore_torch.tensors import TorchOps


class TorchRegion(Region):
    """Per-device values are ordinary tensors or, if some axes are automatic, DTensors over those."""

    def __init__(self, dtensors: DTensors, mesh: Mesh, inner: Mesh | None, ops: TensorOps) -> None:
        self._dtensors = dtensors
        self._mesh = mesh
        self._inner = inner
        self._ops = ops

    def peers(self, axes: tuple[str, ...]) -> Peers:
        def wrap(peers: Peers, group: Group) -> Group:
            return group if self._inner is None else _ShardwiseGroup(self._dtensors, group)

        peers = self._dtensors.network.along(self._mesh, axes)
        return peers.wrapped(wrap, ops=self._ops)

    def constrain(self, tensor: Tensor, spec: ShardingSpec) -> Tensor:
        inner = self._inner
        return tensor if inner is None else self._dtensors.constrain(tensor, ShardingSpec(inner, spec.dims))


class PerDevice:
    """Applies a body to the shards of global tensors, with the gradients of the global function."""

    def __init__(
        self,
        dtensors: DTensors,
        body: Body,
        mesh: Mesh,
        axes: tuple[str, ...],
        in_specs: Sequence[ShardingSpec],
        out_specs: Sequence[ShardingSpec],
    ) -> None:
        self._dtensors = dtensors
        self._body = body
        self._mesh = mesh
        self._axes = axes
        self._in_specs = in_specs
        self._out_specs = out_specs
        automatic = [axis for axis in mesh.axis_names if axis not in axes]
        self._inner = mesh.along(automatic, dtensors.network.rank) if automatic else None
        self._in_step: set[tuple[bool, ...]] = set()
        """The choices of inputs to differentiate by for which the ranks' graphs are known to match."""

    def __call__(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        dtensors, mesh, inner = self._dtensors, self._mesh, self._inner
        shards = [self._enter(tensor, spec) for tensor, spec in zip(tensors, self._in_specs, strict=True)]
        wanted = tuple(shard.requires_grad for shard in shards)
        watcher = WatchingOps(shards) if any(wanted) and wanted not in self._in_step else None
        with contextlib.nullcontext() if inner is None else _Mixing(dtensors, inner):
            groups = self._body(TorchRegion(dtensors, mesh, inner, watcher or dtensors.ops), shards)
        if watcher is not None:
            if watcher.is_alike(
                dtensors.network.along(mesh, mesh.axis_names), list(itertools.chain(*groups))
            ):
                self._in_step.add(wanted)
            else:
                groups = [[dtensors.ops.linear(torch.detach, refuse_gradient, x) for x in g] for g in groups]
        pairs = zip(groups, self._out_specs, strict=True)
        results = [[self._leave(shard, spec) for shard in group] for group, spec in pairs]
        guard_captured(shards, list(itertools.chain(*results)))
        return results

    def _enter(self, tensor: Tensor, spec: ShardingSpec) -> Tensor:
        dtensors = self._dtensors
        tensor, splits = self._automatic_splits(tensor, spec)
        local = dtensors.local(tensor, _with_splits(spec, splits))
        if local.requires_grad and (copies := self._copies(spec)):
            local = dtensors.ops.linear(torch.detach, dtensors.adder(spec.mesh, copies), local)
        return local if self._inner is None else dtensors.join(local, ShardingSpec(self._inner, splits))

    def _leave(self, shard: Tensor, spec: ShardingSpec) -> Tensor:
        dtensors = self._dtensors
        shard, splits = self._automatic_splits(shard, spec)
        if isinstance(shard, DTensor):
            if self._inner is None:
                shard = dtensors.whole(shard)
            else:
                shard = dtensors.local(shard, ShardingSpec(self._inner, splits))
        if shard.requires_grad and (copies := self._copies(spec)):
            # The copies stand for one value, so each takes a share of its gradient.
            count = spec.mesh.axis_size(copies)
            shard = dtensors.ops.linear(torch.detach, lambda gradient: gradient / count, shard)
        return dtensors.join(shard, _with_splits(spec, splits))

    def _copies(self, spec: ShardingSpec) -> tuple[str, ...]:
        """Return the manual axes along which devices hold the same values."""
        manual = spec.mesh.axis_names if self._inner is None else self._axes
        return tuple(axis for axis in manual if axis not in spec.used_axes and spec.mesh.axes[axis] > 1)

    def _automatic_splits(self, tensor: Tensor, spec: ShardingSpec) -> tuple[Tensor, list[Any]]:
        """Return the tensor, and for each dimension the automatic axes that can go on splitting it."""
        if self._inner is None or not isinstance(tensor, DTensor):
            return tensor, [None] * tensor.ndim
        tensor, held = self._dtensors.describe(tensor)
        automatic = set(self._inner.axis_names)
        return tensor, [
            axes if not spec.axes_of(dim) and set(axes) <= automatic else None
            for dim, axes in enumerate(_even_splits(held, tensor.shape))
        ]


def _with_splits(spec: ShardingSpec, splits: Sequence[Any]) -> ShardingSpec:
    if not any(splits):
        return spec
    return ShardingSpec(spec.mesh, [spec.axes_of(dim) or axes for dim, axes in enumerate(splits)])


def _even_splits(spec: ShardingSpec, shape: Sequence[int]) -> list[tuple[str, ...]]:
    return [spec.axes_of(dim) if size % spec.parts(dim) == 0 else () for dim, size in enumerate(shape)]


class _Mixing(TorchFunctionMode):
    """Lets ordinary tensors meet DTensors, as replicated ones.

    PyTorch's `implicit_replication` would have ended by the time the backward pass meets them again.
    """

    def __init__(self, dtensors: DTensors, mesh: Mesh) -> None:
        super().__init__()
        self._dtensors = dtensors
        self._whole = ShardingSpec(mesh, ())

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.reshape and len(args) == 2 and isinstance(args[0], DTensor):
            return self._reshape(*args)
        kwargs = kwargs or {}
        leaves, rebuild = nest.flatten(None, (args, kwargs))
        if any(map(_is_ordinary, leaves)) and any(isinstance(leaf, DTensor) for leaf in leaves):
            dtensors = self._dtensors
            if _is_ordinary(changed_by(function, args, kwargs)):  # It cannot turn into a DTensor.
                leaves = [dtensors.whole(x) if isinstance(x, DTensor) else x for x in leaves]
            else:
                leaves = [dtensors.join(x, self._whole) if _is_ordinary(x) else x for x in leaves]
            args, kwargs = rebuild(leaves)
        return function(*args, **kwargs)

    def _reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """Keep each split that a new dimension can take over. DTensor refuses to drop the others."""
        tensor, held = self._dtensors.describe(tensor)
        shape = torch.empty(tensor.shape, device="meta").reshape(shape).shape
        # Two dimensions start at the same place if as many rows come before each.
        starts = {math.prod(shape[:dim]): dim for dim in range(len(shape))}
        before: list[Any] = [None] * tensor.ndim
        after: list[Any] = [None] * len(shape)
        for dim, axes in enumerate(_even_splits(held, tensor.shape)):
            heir = starts.get(math.prod(tensor.shape[:dim]))
            if (
                held.parts(dim) > 1
                and tensor.numel()
                and heir is not None
                and shape[heir] % held.parts(dim) == 0
            ):
                before[dim] = after[heir] = axes
        spec = ShardingSpec(held.mesh, after)
        local = self._dtensors.local(tensor, ShardingSpec(held.mesh, before))
        return self._dtensors.join(local.reshape(spec.shard_shape(shape)), spec)


def _is_ordinary(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, DTensor)


class _ShardwiseGroup(Group):
    """Collectives on DTensors over the automatic axes. Each shard meets its peers' and keeps its place."""

    def __init__(self, dtensors: DTensors, inner: Group) -> None:
        self._dtensors = dtensors
        self._inner = inner

    def all_reduce(self, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False) -> list[Tensor]:
        return self._elementwise(lambda shards: self._inner.all_reduce(shards, op), tensors)

    def broadcast(self, tensors: Sequence[Tensor], root: int, *, overwrite: bool = False) -> list[Tensor]:
        return self._elementwise(lambda shards: self._inner.broadcast(shards, root), tensors)

    def all_gather(self, tensor: Tensor) -> Tensor:
        shard, spec = self._open(tensor)
        return self._close(self._inner.all_gather(shard), spec and spec.add_leading_dims())

    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        shard, spec = self._open(stacked, whole_dims=1)
        return self._close(self._inner.reduce_scatter(shard, op), spec and spec.remove_leading_dims())

    def all_to_all(self, stacked: Tensor) -> Tensor:
        shard, spec = self._open(stacked, whole_dims=1)
        return self._close(self._inner.all_to_all(shard), spec)

    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        shard, spec = self._open(tensor)
        return self._close(self._inner.permute(shard, pairs), spec)

    def barrier(self) -> None:
        self._inner.barrier()

    def _elementwise(
        self, collective: Callable[[Sequence[Tensor]], list[Tensor]], tensors: Sequence[Tensor]
    ) -> list[Tensor]:
        shards, specs = zip(*map(self._open, tensors), strict=True)
        return list(map(self._close, collective(shards), specs))

    def _open(self, tensor: Tensor, whole_dims: int = 0) -> tuple[Tensor, ShardingSpec | None]:
        if not isinstance(tensor, DTensor):
            return tensor, None
        tensor, held = self._dtensors.describe(tensor)
        spec = ShardingSpec(held.mesh, [()] * whole_dims + _even_splits(held, tensor.shape)[whole_dims:])
        return self._dtensors.local(tensor, spec), spec

    def _close(self, shard: Tensor, spec: ShardingSpec | None) -> Tensor:
        return shard if spec is None else self._dtensors.join(shard, spec)


# All ranks must run the same collectives in the backward pass. Autograd skips whatever a result does not
# depend on, so a function that branches on its place in the mesh would leave some ranks waiting.


class WatchingOps(TorchOps):
    """Notes the autograd node of each input of a manual function, and of each collective in it."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__(inputs[0].device)
        self._inputs = {tensor.grad_fn for tensor in inputs}
        self._nodes = [tensor.grad_fn for tensor in inputs]

    def linear(
        self, forward: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor], tensor: Tensor
    ) -> Tensor:
        result = super().linear(forward, adjoint, tensor)
        self._nodes.append(result.grad_fn)
        return result

    def is_alike(self, peers: Peers, outputs: Sequence[Tensor]) -> bool:
        """Whether the outputs depend on the same inputs and collectives on all peers. This is collective."""
        reached = _nodes_between(self._inputs, outputs)
        flags = [node in reached for node in self._nodes] + [output.requires_grad for output in outputs]
        return not peers.poll("manual", flags)


def guard_captured(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Refuse the gradient of a tensor that the function closes over: it would be only this rank's part."""
    borders = {tensor.grad_fn for tensor in inputs}
    for node in _nodes_between(borders, outputs) - borders:
        # Only the node of a leaf tensor has a variable.
        if edges := [i for i, (parent, _) in enumerate(node.next_functions) if hasattr(parent, "variable")]:
            node.register_hook(functools.partial(_refuse_captured, edges))


def _refuse_captured(edges: Sequence[int], gradients: Sequence[Tensor], _: object) -> None:
    if any(gradients[edge] is not None for edge in edges):
        raise ShardingError(
            "manual: the function closes over a tensor that needs a gradient. Pass that as an argument, with "
            "a spec, or detach it."
        )


def _nodes_between(inputs: set[Any], outputs: Sequence[Tensor]) -> set[Any]:
    reached: set[Any] = set()
    pending = [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in reached:
            reached.add(node)
            pending += [] if node in inputs else [parent for parent, _ in node.next_functions]
    return reached


def refuse_gradient(gradient: Tensor) -> NoReturn:
    """Stand in for the backward pass of a function on whose graph the ranks disagree."""
    raise ShardingError(
        "manual: the results depend on different arguments or collectives on different devices, so their "
        "backward passes would not meet. Choose between values with torch.where, not with an if."
    )
