"""`Mesh`: converting to and from PyTorch's `DeviceMesh`. A device's id is its process's rank."""

from collections.abc import Sequence

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from distcore import ShardingError
from distcore.backend import Network
from distcore.sharding import Mesh
from distcore_torch import _private
from distcore_torch.cluster import ProcessGroups
from distcore_torch.transport.routing import add_route


class Meshes:
    """Converts meshes both ways, and remembers which `DeviceMesh` stands for which `Mesh`."""

    def __init__(self, groups: ProcessGroups, network: Network, device_type: str) -> None:
        self._groups = groups
        self._network = network
        self._rank = network.rank
        self._device_type = device_type
        self._known: dict[DeviceMesh, Mesh] = {}
        self._theirs: dict[Mesh, DeviceMesh] = {}

    def make(self, mesh: Mesh) -> DeviceMesh:
        """Return a `DeviceMesh` whose groups number their ranks in the mesh's order.

        DTensor takes a rank's place now from the mesh and now from a group, so the two must agree.
        """
        if mesh in self._theirs:  # Results then mix with the program's own tensors.
            return self._theirs[mesh]
        device_type = {None: self._device_type, "gpu": "cuda"}.get(mesh.device_type, mesh.device_type)
        if device_type not in ("cpu", self._device_type):
            raise ShardingError(f"This job has no {device_type} devices. Leave the mesh's device_type out.")
        if not dist.is_initialized():
            raise ShardingError("torch.distributed has no default group. Shard inside an open runtime.")
        if self._network.world_size == 1 < dist.get_world_size():
            raise ShardingError(
                "A one-process runtime cannot shard while PyTorch's default group has "
                f"{dist.get_world_size()} ranks. Close that job first, or use another process."
            )
        groups = [self._group(mesh.along(axis, self._rank).device_ids) for axis in mesh.axis_names]
        native = DeviceMesh.from_group(
            groups, device_type, mesh.array.tolist(), mesh_dim_names=mesh.axis_names
        )
        if not _ascending(mesh) or self._read(native) != mesh:
            _private.set_apart(native, repr((mesh.name, mesh.device_type)))
        self._known[native] = mesh
        return native

    def read(self, native: DeviceMesh) -> Mesh:
        """Return the mesh that a `DeviceMesh` stands for. Axes without names are axis0, axis1 and so on."""
        if native not in self._known:
            mesh = self._known[native] = self._read(native)
            if _ascending(mesh):
                self._theirs.setdefault(mesh, native)
        return self._known[native]

    def check_order(self, native: DeviceMesh, axes: Sequence[str]) -> None:
        """Refuse axes along which PyTorch's own operations disagree about who holds which shard."""
        mesh = self.read(native)
        for axis in axes:
            ranks = dist.get_process_group_ranks(native.get_group(mesh.axis_names.index(axis)))
            if tuple(ranks) != (line := mesh.along(axis, self._rank).device_ids):
                raise ShardingError(
                    f"Axis {axis!r} of the DTensor's DeviceMesh has ranks {list(line)} and its process group "
                    f"{ranks}, so the order of the shards is ambiguous. Make the mesh with rt.to_native."
                )

    def _read(self, native: DeviceMesh) -> Mesh:
        ids = native.mesh.tolist()
        names = native.mesh_dim_names or Mesh.from_array(ids).axis_names
        device_type = None if native.device_type == self._device_type else native.device_type
        return Mesh(dict(zip(names, native.shape, strict=True)), ids, device_type=device_type)

    def _group(self, ranks: Sequence[int]) -> dist.ProcessGroup:
        """Return the one group of these ranks in this order. It lasts as long as PyTorch's default group."""
        name = f"distcore_{hash(tuple(ranks)):x}"  # It is in the store's keys, which may have 8 KiB.
        add_route(self._network, name, ranks)
        return _private.find_group(name) or self._groups.register(ranks, name)


def _ascending(mesh: Mesh) -> bool:
    """Whether the groups that PyTorch would make, which sort their ranks, follow the mesh."""
    return all(list(group) == sorted(group) for axis in mesh.axis_names for group in mesh.groups(axis))
