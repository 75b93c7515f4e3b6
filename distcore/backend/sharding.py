"""A framework's side of sharded tensors."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from distcore.allreduce import Peers
from distcore.backend.network import Network
from distcore.errors import ShardingError
from distcore.sharding import Mesh, ShardingSpec, Tiled
from distcore.tensors import Tensor
from distcore.variables import Storage


class _Running(threading.local):
    def __init__(self) -> None:
        self.scope: Any = None


RUNNING = _Running()
"""The scope of the manual function that each thread is in."""


class Flow(NamedTuple):
    """An operation in traced per-device code. Its values are known by keys, which must not be integers."""

    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    differs: Collection[str] = ()
    """The axes along which the outputs may differ between devices, even if the inputs do not."""
    equal: Collection[str] = ()
    """Those along which they are equal, even if the inputs are not."""
    label: str = ""
    """Starts with the name given to `Region.label`, if that made the operation."""

    @classmethod
    def paired(cls, sources: Sequence[Hashable], targets: Sequence[Hashable]) -> Iterator["Flow"]:
        """Pass each source on to the target in the same position, as a call does its arguments."""
        return (cls([source], [target]) for source, target in zip(sources, targets, strict=True))


class Region(ABC):
    """What one device's code can reach while it runs under `Sharding.per_device`."""

    @abstractmethod
    def peers(self, axes: tuple[str, ...]) -> Peers:
        """Return the devices that differ from this one only along some manual axes, major first.

        Their groups need not be differentiable: the core pairs them through `TensorOps.linear`.
        """

    @abstractmethod
    def constrain(self, tensor: Tensor, spec: ShardingSpec) -> Tensor:
        """Lay a per-device value out over axes that are not manual. The backend holds the spec."""

    def label(self, tensor: Tensor, name: str) -> Tensor:
        """Return the same traced value, from an operation that `dataflow` shows with this name."""
        return tensor

    def dataflow(self, results: Sequence[Tensor]) -> tuple[list[Hashable], list[Flow]] | None:
        """Return the keys of traced results, and the operations so far, with those of inner functions.

        The core finds from them whether replicas are equal. None means that the framework cannot show them.
        """
        return None

    @staticmethod
    def is_entered() -> bool:
        """Whether this thread is running one device's code."""
        return RUNNING.scope is not None


Body: TypeAlias = Callable[[Region, list[Tensor]], list[list[Tensor]]]
"""From one device's shard of each input to, for each output spec, its shards of any number of outputs."""

Program: TypeAlias = Callable[[Sequence[Tensor]], list[list[Tensor]]]
"""The same, on global tensors."""


class Sharding(ABC):
    """Meshes and global tensors in a framework's own types.

    The core pads, folds and plans the resharding. Apart from `holds`, `describe`, `pad` and `unpad`, a
    backend sees only specs that it holds, sizes that divide, and meshes in which this process has a device.
    """

    tiled: type[Tiled] = Tiled
    """The class of `Tiled` tensors, which the framework's tracer must be able to pass in and out."""
    place: Callable[[Any, ShardingSpec, str], Any]
    """Shards or reshards a value to a spec, differentiably, given its name for errors. The core sets this."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.ops = network.ops
        self._natives: dict[Mesh, Any] = {}
        self._lock = threading.RLock()

    def register(self, mesh: Mesh) -> Any:
        """Return the framework's mesh, making it the first time. The mesh's ranks all call this."""
        with self._lock:
            if mesh not in self._natives:
                self.check_fits(mesh)
                self._natives[mesh] = self.make_mesh(mesh) if self.local_ids(mesh) else None
            return self._natives[mesh]

    def check_fits(self, mesh: Mesh) -> None:
        """Refuse a mesh that names a device which the job lacks."""
        if max(mesh.device_ids) >= (count := len(self.network.devices)):
            raise ShardingError(
                f"{mesh!r} needs device {max(mesh.device_ids)}, but the job has {count}, numbered from 0. "
                "Use a smaller mesh, or start more processes or devices per process."
            )

    def local_ids(self, mesh: Mesh) -> list[int]:
        """Return this process's devices in a mesh, in ascending order."""
        return [device.id for device in self.network.local_devices if device.id in mesh]

    # Conversions

    @abstractmethod
    def make_mesh(self, mesh: Mesh) -> Any:
        """Build the framework's mesh, without the help of ranks outside it."""

    @abstractmethod
    def to_native(self, spec: ShardingSpec, ndim: int) -> Any:
        """Return the framework's description of a spec."""

    @abstractmethod
    def from_native(self, native: Any) -> Mesh | ShardingSpec:
        """Return the value for a native mesh or sharding. One that `make_mesh` built gives the same mesh."""

    @abstractmethod
    def holds(self, spec: ShardingSpec, shape: tuple[int, ...]) -> bool:
        """Whether the framework's global type can place a tensor exactly as the spec does.

        It must, when each dimension has at most one axis and divides by it, unless the tensor is empty and
        split.
        """

    # Global tensors

    def as_stored(self, value: Any) -> Any:
        """Return the sharded value that a model's parameter stores, if reading it gives another layout."""
        return value

    @abstractmethod
    def describe(self, tensor: Tensor) -> tuple[Tensor, ShardingSpec] | None:
        """Return a global tensor, or a variable's value, and its spec. None if it is ordinary or cannot tell.

        A layout that no spec expresses, such as a pending sum, is first changed into one that does.
        """

    @abstractmethod
    def from_shards(self, shards: Sequence[Tensor | np.ndarray], spec: ShardingSpec) -> Tensor:
        """Make a global tensor from a shard for each of `local_ids`. Arrays are copied to their devices."""

    @abstractmethod
    def shards(self, tensor: Tensor, spec: ShardingSpec) -> list[Tensor]:
        """Return a global tensor's shard under this spec on each of `local_ids`, as ordinary tensors.

        Storage that the framework has laid out otherwise is constrained first.
        """

    @abstractmethod
    def constrain(self, tensor: Tensor, spec: ShardingSpec, free_dims: Sequence[int] = ()) -> Tensor:
        """Lay out, differentiably, a traced tensor or an ordinary one that all processes hold alike.

        The framework may split `free_dims`, which the spec does not, as it sees fit.
        """

    @abstractmethod
    def per_device(
        self,
        body: Body,
        mesh: Mesh,
        axes: tuple[str, ...],
        in_specs: Sequence[ShardingSpec],
        out_specs: Sequence[ShardingSpec],
    ) -> Program:
        """Return a differentiable, traceable function that runs `body` on each device. The core keeps it.

        The body sees one shard along `axes`, and whole tensors along the mesh's other axes, which the specs
        leave to the framework. An input laid out otherwise than its spec says is constrained first. Devices
        along an axis that an output's spec leaves out return equal values. If all axes are manual, an
        output's spec may be on another mesh of the same devices: each device keeps the shard it made.
        """

    def pad(self, tensor: Tensor, spec: ShardingSpec) -> Tensor:
        """Fill up the short shards of an uneven global tensor with zeros, differentiably."""
        raise ShardingError(
            f"This backend holds no uneven tensors, but {tuple(tensor.shape)} is under {spec}."
        )

    def unpad(self, tensor: Tensor, spec: ShardingSpec, shape: tuple[int, ...]) -> Tensor:
        """Undo `pad`. Only a backend that holds uneven sizes needs the two."""
        raise ShardingError(f"This backend holds no uneven tensors, but {shape} is under {spec}.")

    # Variables

    @abstractmethod
    def new_variable(self, value: Tensor, trainable: bool) -> Storage:
        """Make the framework's variable from an ordinary or a global tensor."""

    @abstractmethod
    def wrap_variable(self, native: object) -> Storage | None:
        """Return access to one of the framework's variables, or None if this is not one."""

    def is_variable(self, native: object) -> bool:
        """Whether this is a variable by its type. A framework with mutable tensors can wrap more."""
        return self.wrap_variable(native) is not None
