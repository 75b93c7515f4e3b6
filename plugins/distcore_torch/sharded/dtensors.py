"""Taking DTensors apart and putting them together, differentiably. Importing this takes a second."""

import math
from collections.abc import Callable, Sequence

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from distcore import ShardingError
from distcore.allreduce import Reduction
from distcore.backend import Sharding
from distcore.sharding import Mesh, ShardingSpec
from distcore.tensors import Tensor
from distcore_torch import _private
from distcore_torch.mesh import Meshes

_SUM = Reduction("sum")


@attrs.frozen
class Layout:
    """How a DTensor is laid out, in PyTorch's terms."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: torch.Size

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.device_mesh, tensor.placements, tensor.shape)

    def fits(self, tensor: Tensor) -> bool:
        """Whether this is a DTensor laid out so."""
        return isinstance(tensor, DTensor) and Layout.of(tensor) == self

    def wrap(self, local: Tensor) -> Tensor:
        """Return the DTensor with this shard, outside autograd."""
        strides = torch.empty(self.shape, device="meta").stride()
        shard = local.detach().contiguous()
        return DTensor.from_local(shard, self.mesh, self.placements, shape=self.shape, stride=strides)


class DTensors:
    """Gradients may arrive in any layout, and leave in that of the tensor they belong to.

    A second derivative goes through a linear map's forward function, so those take any layout too.
    """

    def __init__(self, sharding: Sharding, meshes: Meshes) -> None:
        self.network = sharding.network
        self.ops = sharding.ops
        self._register = sharding.register
        self._meshes = meshes
        self._sharding = sharding

    def join(self, local: Tensor, spec: ShardingSpec, shape: Sequence[int] | None = None) -> Tensor:
        """Return the DTensor of which this is this rank's shard. `shape` is needed if it is uneven."""
        whole = [size * spec.parts(dim) for dim, size in enumerate(local.shape)] if shape is None else shape
        device = local.device
        return self.ops.linear(
            self._layout(spec, whole).wrap, lambda g: _unwrap(self.constrain(g, spec)).to(device), local
        )

    def local(self, tensor: Tensor, spec: ShardingSpec) -> Tensor:
        """Return this rank's shard under a spec that DTensor holds."""
        layout = self._layout(spec, tensor.shape)
        placed = self.constrain(tensor, spec)
        return self.ops.linear(lambda value: _unwrap(self.constrain(value, spec)), layout.wrap, placed)

    def whole(self, tensor: Tensor) -> Tensor:
        """Return all of a DTensor as an ordinary tensor."""
        return self.local(tensor, ShardingSpec(self._meshes.read(tensor.device_mesh), ()))

    def constrain(self, tensor: Tensor, spec: ShardingSpec) -> Tensor:
        """Lay a tensor out by the core's plan, since DTensor's own may gather all of it."""
        if not isinstance(tensor, DTensor):
            whole = self.join(tensor if spec.used_axes else tensor.clone(), ShardingSpec(spec.mesh, ()))
            return self.constrain(whole, spec)
        if tensor.placements == placements_of(spec) and tensor.device_mesh == self._register(spec.mesh):
            return tensor
        return self._sharding.place(tensor, spec, "The tensor")

    def describe(self, tensor: Tensor) -> tuple[Tensor, ShardingSpec]:
        """Return the tensor in a layout that a spec expresses, on the registered mesh, and the spec."""
        given, mesh = Layout.of(tensor), self._meshes.read(tensor.device_mesh)
        spec = spec_of(mesh, expressible(mesh, given.placements, given.shape)).with_ndim(tensor.ndim)
        wanted = self._layout(spec, given.shape)
        if given == wanted or self.network.rank not in mesh:
            return tensor, spec
        placed = dict(zip(mesh.axis_names, given.placements, strict=True))
        split = [axis for axis, p in placed.items() if not p.is_replicate() and not p.is_partial()]
        self._meshes.check_order(given.mesh, split)
        sums = tuple(axis for axis, p in placed.items() if type(p) is Partial and p.reduce_op == "sum")
        between = tuple(
            placed[axis] if axis in sums else p for axis, p in zip(placed, wanted.placements, strict=True)
        )

        def settle(value: Tensor) -> Tensor:
            if not given.fits(value):
                return self.constrain(value, spec)
            local = _unwrap(value if between == given.placements else value.redistribute(placements=between))
            return wanted.wrap(self.adder(mesh, sums)(local) if sums else local)

        return self.ops.linear(settle, lambda gradient: self._arrange(gradient, given), tensor), spec

    def like(self, tensor: Tensor, model: Tensor) -> Tensor:
        """Return a tensor in the layout of a DTensor of the same shape, outside autograd."""
        with torch.no_grad():
            return self._arrange(tensor, Layout.of(model))

    def copy(self, tensor: Tensor) -> Tensor:
        """Return a copy in the same layout. DTensor's own `clone` may choose another."""
        layout = Layout.of(tensor)
        return self.ops.linear(
            lambda value: Layout.of(value).wrap(_unwrap(value).clone()),
            lambda gradient: self._arrange(gradient, layout),
            tensor,
        )

    def adder(self, mesh: Mesh, axes: tuple[str, ...]) -> Callable[[Tensor], Tensor]:
        """Return a function that sums an ordinary tensor along some axes, outside autograd."""
        return lambda tensor: _SUM(self.network.along(mesh, axes), [tensor.detach()])[0]

    def _layout(self, spec: ShardingSpec, shape: Sequence[int]) -> Layout:
        return Layout(self._register(spec.mesh), placements_of(spec), torch.Size(shape))

    def _arrange(self, tensor: Tensor, layout: Layout) -> Tensor:
        """Give a tensor any layout, but with reductions done: each term of a sum has the sum's gradient."""
        if layout.fits(tensor) and not any(p.is_partial() for p in layout.placements):
            return layout.wrap(_unwrap(tensor))
        mesh = self._meshes.read(layout.mesh)
        wanted = tuple(Replicate() if p.is_partial() else p for p in layout.placements)
        nearest = expressible(mesh, wanted, layout.shape)
        result = attrs.evolve(layout, placements=nearest).wrap(self.local(tensor, spec_of(mesh, nearest)))
        return result if nearest == wanted else result.redistribute(placements=wanted)


def _unwrap(tensor: Tensor) -> Tensor:
    return _private.arrived(tensor.to_local()).detach()


# Specs as DTensor's placements, one for each axis of a mesh


def placements_of(spec: ShardingSpec) -> tuple[Placement, ...]:
    """Return the placements for a spec that DTensor holds."""
    dims = {axis: dim for dim in range(len(spec.dims)) for axis in spec.axes_of(dim)}
    return tuple(Shard(dims[axis]) if axis in dims else Replicate() for axis in spec.mesh.axis_names)


def spec_of(mesh: Mesh, placements: Sequence[Placement]) -> ShardingSpec:
    """Return the spec for sizes that divide, once any pending reduction is done."""
    if len(placements) != len(mesh.shape) or not all(isinstance(p, Placement) for p in placements):
        raise ShardingError(f"{mesh!r} needs one placement for each axis, not {placements!r:.200}.")
    splits: dict[int, list[str]] = {}
    for axis, placement in reversed(list(zip(mesh.axis_names, placements, strict=True))):
        if placement.is_replicate() or placement.is_partial():
            continue
        dim, pieces = _private.split_of(placement)
        axes = splits.setdefault(dim, [])
        # A strided shard is cut after the later axes that make its pieces, and so is minor to them.
        majors = [math.prod(mesh.axes[name] for name in axes[:count]) for count in range(len(axes) + 1)]
        if dim < 0 or pieces not in majors:
            raise ShardingError(
                f"No spec expresses {placement!r} in {tuple(placements)}. Pass the DTensor to rt.spec_of."
            )
        axes.insert(majors.index(pieces), axis)
    return ShardingSpec(mesh, [splits.get(dim) for dim in range(max(splits, default=-1) + 1)])


def holds(spec: ShardingSpec, shape: Sequence[int]) -> bool:
    """Whether DTensor, which cuts by one axis after another in the mesh's order, cuts as the spec does."""
    mesh = spec.mesh
    for dim, size in enumerate(shape):
        if len(axes := spec.axes_of(dim)) > 1:
            nested = [size]
            for axis in axes:
                nested = [part for whole in nested for part in _lengths(whole, mesh.axes[axis])]
            if list(axes) != sorted(axes, key=mesh.axis_names.index) or nested != _lengths(size, len(nested)):
                return False
    return True


def expressible(mesh: Mesh, placements: Sequence[Placement], shape: Sequence[int]) -> tuple[Placement, ...]:
    """Return the placements with `Replicate` for each one that a spec held by DTensor cannot express."""
    kept: list[Placement] = [Replicate()] * len(placements)
    for position, placement in enumerate(placements):
        if type(placement) is Shard:
            kept[position] = placement
            if not holds(spec_of(mesh, kept), shape):
                kept[position] = Replicate()
    return tuple(kept)


def _lengths(size: int, parts: int) -> list[int]:
    step = -(-size // parts)
    return [min(step, max(size - index * step, 0)) for index in range(parts)]
