"""How a parameter is stored under a layout, and the moves between its shard and its whole.

These are ordinary tensors outside autograd. A *part* is what tensor parallelism leaves to this rank: the
shard, gathered along the batch axes.
"""

from collections.abc import Sequence
from typing import Any

import torch

from distcore import UnsupportedError
from distcore.allreduce import Reduction
from distcore.backend import Layout, require_owner_thread
from distcore.sharding import ShardingSpec
from distcore_torch import _private
from distcore_torch.models.gradients import mean_gradient
from distcore_torch.models.parameters import ParameterRef
from distcore_torch.models.replicas import broadcast_tensors
from distcore_torch.models.sharded_dim import ShardedDim
from distcore_torch.sharded.dtensors import holds, placements_of
from distcore_torch.sharding import TorchSharding
from distcore_torch.transport.checks import require_all

SAME_PATH = "With sharded parameters, every rank must run the same blocks in the same order."
TO_WRITE = (
    "To write a file, call dc.checkpoint.save, or call rt.gather(model.state_dict()) on every rank and save "
    "the result on one."
)


def check_storable(ref: ParameterRef, spec: ShardingSpec) -> None:
    """Refuse a parameter that cannot become a DTensor under this spec."""
    owners = [module for module, _ in ref.owners]
    if any(isinstance(module, torch.jit.ScriptModule) for module in owners):
        raise UnsupportedError(f"distribute: {ref.path} is in a TorchScript module. Pass the Python module.")
    if spec.is_replicated:
        return
    if not owners:
        raise UnsupportedError(
            f"distribute: the plan splits {ref.path}, which is a bare tensor. Make it a parameter of a "
            "torch.nn.Module, whose forward can then gather it."
        )
    if not holds(spec, ref.tensor.shape):
        raise UnsupportedError(
            f"distribute: DTensor cannot split {ref.path}, of shape {tuple(ref.tensor.shape)}, as "
            f"{spec.dims}. Give a dimension's axes in the mesh's order, and a size that divides by them."
        )
    if any(getattr(module, "max_norm", None) is not None for module in owners):
        raise UnsupportedError(
            f"distribute: max_norm rewrites {ref.path} while the model runs, so the plan cannot split it. "
            "Leave it unsplit, or drop max_norm."
        )


class ParameterLayout:
    """A parameter's layout, which its gradient and its optimizer state have too."""

    def __init__(
        self, ref: ParameterRef, layout: Layout, sharding: TorchSharding, reduction: Reduction
    ) -> None:
        self.path = ref.path
        self.shape = shape = ref.tensor.shape
        self.reduction = reduction
        self.spec = spec = layout.specs[ref.path]
        network, mesh = sharding.network, layout.mesh
        self.everyone = network.world()
        self.batch = network.along(mesh, layout.batch_axes)
        self.mesh, self.placements = sharding.register(mesh), placements_of(spec)
        self.axes = {
            dim: axes
            for dim in range(len(shape))
            if (axes := tuple(axis for axis in spec.axes_of(dim) if mesh.axes[axis] > 1))
        }
        self.cuts = {
            dim: ShardedDim(network.along(mesh, axes), shape[dim], spec.shard_shape(shape)[dim])
            for dim, axes in self.axes.items()
        }
        self.batch_cuts = {d: c for d, c in self.cuts.items() if set(self.axes[d]) & set(layout.batch_axes)}
        self.model_cuts = {dim: cut for dim, cut in self.cuts.items() if dim not in self.batch_cuts}
        self._slices = spec.slices(shape, network.rank)
        self._natives: dict[torch.dtype, Any] = {}

    def native(self, dtype: torch.dtype) -> Any:
        """Return DTensor's description of the layout."""
        if dtype not in self._natives:
            outline = torch.empty(self.shape, dtype=dtype, device="meta")
            self._natives[dtype] = _private.dtensor_spec(self.mesh, self.placements, outline)
        return self._natives[dtype]

    def is_under(self, layout: Layout, path: str, sharding: TorchSharding) -> bool:
        """Whether a layout stores and uses the parameter as it is now."""
        batch = sharding.network.along(layout.mesh, layout.batch_axes)
        return self.spec == layout.specs[path] and self.batch is batch

    def is_like(self, other: "ParameterLayout") -> bool:
        """Whether both give every rank the same elements."""
        return (self.shape, self.placements, self.mesh) == (other.shape, other.placements, other.mesh)

    def require_all_ranks(self, action: str) -> None:
        """Raise unless all ranks are at this action. A program may use a parameter on one rank only."""
        require_owner_thread("An operation on a sharded parameter")
        remedy = f"Each rank has only a shard of it, so every rank must run this line. {TO_WRITE}"
        require_all(self.everyone, f"{action} {self.path}", remedy)

    def own(self, whole: torch.Tensor) -> torch.Tensor:
        """Return a view of this rank's elements of a tensor that broadcasts to the parameter's shape."""
        return whole.expand(self.shape)[self._slices]

    def shard(self, whole: torch.Tensor) -> torch.Tensor:
        """Return a copy of them, on the mesh's device."""
        own = self.own(whole.detach().to_dense())
        return own.to(self.mesh.device_type, memory_format=torch.contiguous_format, copy=True)

    def whole(self, shard: torch.Tensor) -> torch.Tensor:
        """Gather a shard. If nothing splits the parameter, the result is the shard's own memory."""
        if self.cuts:
            self.require_all_ranks("gather")
        for dim, cut in self.cuts.items():
            shard = cut.joined(shard, dim)
        return shard

    def part(self, shard: torch.Tensor) -> torch.Tensor:
        """Gather a shard along the batch axes."""
        if self.batch_cuts:
            require_all(self.batch, f"gather {self.path}", SAME_PATH)
        for dim, cut in self.batch_cuts.items():
            shard = cut.joined(shard, dim)
        return shard

    def shard_of_part(self, part: torch.Tensor) -> torch.Tensor:
        """Undo `part`."""
        for dim, cut in self.batch_cuts.items():
            part = cut.own(part, dim)
        return part

    def reduced(self, gradient: torch.Tensor) -> torch.Tensor:
        """Return the shard of a part's gradient. Unless a batch axis splits it, it is averaged later."""
        if self.batch_cuts:
            return self.shard_of_part(mean_gradient(self.batch, self.reduction, self.path, gradient))
        return gradient.detach().to_dense().resolve_conj().clone(memory_format=torch.contiguous_format)

    def from_rank_0(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return copies of rank 0's tensors."""
        copies = [t.detach().to_dense().clone(memory_format=torch.contiguous_format) for t in tensors]
        broadcast_tensors(self.everyone, copies, f"writing to {self.path}")
        return copies

    def terms(self, own: torch.Tensor) -> torch.Tensor:
        """Stack a small tensor from each of the distinct shards."""
        stacked = own[None]
        for cut in self.cuts.values():
            stacked = ShardedDim(cut.peers, len(stacked) * cut.peers.size, len(stacked)).joined(stacked, 0)
        return stacked
