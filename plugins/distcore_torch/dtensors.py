"""Taking DTensors apart and putting them together, differentiably. Importing this takes a second."""

from collections.abc import Callable, Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from distcore.allreduce import Reduction
from distcore.backend import Sharding
from distcore.errors import ShardingError
from distcore.runtime.sharded.layouts import Layouts
from distcore.runtime.sharded.placing import Placer
from distcore.sharding import Mesh, ShardingSpec
from distcore.tensors import Tensor
from distcore_torch.mesh import Meshes
from distcore_torch.placements import expressible, placements_of, spec_of

_SUM = Reduction("sum")


class DTensors:
    """Gradients may arrive in any layout, and leave in that of the tensor they belong to."""

    def __init__(self, sharding: Sharding, meshes: Meshes) -> None:
        self.network = sharding.network
        self.ops = sharding.ops
        self._register = sharding.register
        self._meshes = meshes
        self._placer = Placer(Layouts(sharding))

    def join(self, local: Tensor, spec: ShardingSpec, shape: Sequence[int] | None = None) -> Tensor:
        """Return the DTensor of which this is this rank's shard. `shape` is needed if it is uneven."""
        whole = [size * spec.parts(dim) for dim, size in enumerate(local.shape)] if shape is None else shape
        native, placements, device = self._register(spec.mesh), placements_of(spec), local.device
        return self.ops.linear(
            lambda shard: _wrap(shard, native, placements, whole),
            lambda gradient: _unwrap(self.constrain(gradient, spec)).to(device),
            local,
        )

    def local(self, tensor: Tensor, spec: ShardingSpec) -> Tensor:
        """Return this rank's shard under a spec that DTensor holds."""
        return self._local(self.constrain(tensor, spec))

    def constrain(self, tensor: Tensor, spec: ShardingSpec) -> Tensor:
        """Lay a tensor out by the core's plan, since DTensor's own may gather all of it."""
        if not isinstance(tensor, DTensor):
            whole = self.join(tensor if spec.used_axes else tensor.clone(), ShardingSpec(spec.mesh, ()))
            return self.constrain(whole, spec)
        if tensor.placements == placements_of(spec) and tensor.device_mesh == self._register(spec.mesh):
            return tensor
        return self._placer.place(tensor, spec, "The tensor")

    def describe(self, tensor: Tensor) -> tuple[Tensor, ShardingSpec]:
        """Return the tensor in a layout that a spec expresses, on the registered mesh, and the spec."""
        mesh = self._meshes.read(tensor.device_mesh)
        if (native := self._register(mesh)) is None:
            raise ShardingError(f"This process has no device in the DTensor's {mesh!r}. Use it on its ranks.")
        placed = list(zip(mesh.axis_names, tensor.placements, strict=True))
        if tensor.device_mesh is not native:
            split = [axis for axis, p in placed if not p.is_replicate() and not p.is_partial()]
            self._meshes.check_order(tensor.device_mesh, split)
        wanted = expressible(mesh, tensor.placements, tensor.shape)
        spec = spec_of(mesh, wanted).with_rank(tensor.ndim)
        if tensor.placements == wanted and tensor.device_mesh == native:
            return tensor, spec
        pending = tuple(axis for axis, p in placed if type(p) is Partial and p.reduce_op == "sum")
        between = tuple(p if axis in pending else new for (axis, p), new in zip(placed, wanted, strict=True))
        local = self._local(
            tensor if between == tensor.placements else tensor.redistribute(placements=between)
        )
        if pending:
            local = self.ops.linear(self.adder(mesh, pending), torch.detach, local)
        return self.join(local, spec, tensor.shape), spec

    def like(self, tensor: Tensor, model: Tensor) -> Tensor:
        """Return a tensor in the layout of a DTensor of the same shape, outside autograd."""
        mesh, placements = self._meshes.read(model.device_mesh), _reduced(model.placements)
        nearest = expressible(mesh, placements, model.shape)
        with torch.no_grad():
            local = self.local(tensor, spec_of(mesh, nearest))
            result = _wrap(local, model.device_mesh, nearest, model.shape)
            return result if nearest == placements else result.redistribute(placements=placements)

    def whole(self, tensor: Tensor) -> Tensor:
        """Return all of a DTensor as an ordinary tensor."""
        return self.local(tensor, ShardingSpec(self._meshes.read(tensor.device_mesh), ()))

    def copy(self, tensor: Tensor) -> Tensor:
        """Return a copy in the same layout. DTensor's own `clone` may choose another."""
        native, placements = tensor.device_mesh, tensor.placements
        return self.ops.linear(
            lambda t: _wrap(_unwrap(t).clone(), native, placements, t.shape),
            lambda gradient: self.like(gradient, tensor),
            tensor,
        )

    def adder(self, mesh: Mesh, axes: tuple[str, ...]) -> Callable[[Tensor], Tensor]:
        """Return a function that sums an ordinary tensor along some axes, outside autograd."""
        return lambda tensor: _SUM(self.network.along(mesh, axes), [tensor.detach()])[0]

    def _local(self, tensor: Tensor) -> Tensor:
        # The gradient of a term of a pending sum is that of the sum.
        native, placements, shape = tensor.device_mesh, _reduced(tensor.placements), tensor.shape
        mesh = self._meshes.read(native)

        def unwrap(value: Tensor) -> Tensor:
            # A second derivative comes here too, in any layout.
            same = isinstance(value, DTensor) and value.placements == given
            return _unwrap(value if same else self.constrain(value, spec_of(mesh, placements)))

        given = tensor.placements
        return self.ops.linear(unwrap, lambda gradient: _wrap(gradient, native, placements, shape), tensor)


def _wrap(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> Tensor:
    strides = torch.empty(tuple(shape), device="meta").stride()
    return DTensor.from_local(
        local.detach().contiguous(), mesh, placements, shape=torch.Size(shape), stride=strides
    )


def _unwrap(tensor: Tensor) -> Tensor:
    local = tensor.to_local()
    # After one of DTensor's collectives, this may be a stand-in for values that are still on their way.
    return (local.wait() if hasattr(local, "wait") else local).detach()


def _reduced(placements: Sequence[Placement]) -> tuple[Placement, ...]:
    return tuple(Replicate() if placement.is_partial() else placement for placement in placements)
