"""A framework's own collectives, and what the core adds to make a `Group` of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

from distcore.comm.group import Group, Peers
from distcore.comm.packing import map_fused
from distcore.comm.topology import Groups
from distcore.comm.widening import Widening
from distcore.tensors import Tensor, TensorOps
from distcore.tensors.dtypes import ITEM_SIZES


class Engine(ABC):
    """A framework's collectives among fixed members, one non-empty tensor at a time.

    Each method means what its namesake in `Group` does, with `op` one of sum, min and max. A result is on
    the device its input came from. A failure is raised as a `CommunicationError`.
    """

    dtypes: Collection[str] = tuple(ITEM_SIZES)
    """What it can both move and reduce: at least float32, float64, int32 and int64."""

    @abstractmethod
    def all_reduce(self, tensor: Tensor, op: str, *, overwrite: bool = False) -> Tensor: ...

    @abstractmethod
    def broadcast(self, tensor: Tensor, root: int, *, overwrite: bool = False) -> Tensor: ...

    @abstractmethod
    def all_gather(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor: ...

    @abstractmethod
    def all_to_all(self, stacked: Tensor) -> Tensor: ...

    @abstractmethod
    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor: ...

    @abstractmethod
    def barrier(self) -> None: ...

    def as_peers(
        self, ops: TensorOps, size: int, index: Any, split: Callable[[Groups], Peers] | None = None
    ) -> Peers:
        """Return the members as `Region.peers` does. `split` gives this one's group among smaller ones."""
        return Peers(ops, size, index, EngineGroup(ops, self, size), split=split)

    def as_group(self, ops: TensorOps, size: int) -> Group:
        """Return this engine of `size` members with fusion, means and every dtype, for `Peers.over`."""
        return EngineGroup(ops, self, size)


class EngineGroup(Group):
    """An engine with fusion, means, the dtypes it lacks, and NaN in min and max."""

    def __init__(self, ops: TensorOps, engine: Engine, size: int) -> None:
        self._ops = ops
        self._engine = engine
        widening = Widening(ops, engine.dtypes, size)
        self._move, self._reduce = widening.move, widening.reduce

    def all_reduce(self, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False) -> list[Tensor]:
        def reduce(tensor: Tensor, packed: bool) -> Tensor:
            def send(wire: Tensor, op: str) -> Tensor:
                return self._engine.all_reduce(wire, op, overwrite=overwrite or packed)

            return self._reduce(send, tensor, op, overwrite or packed)

        return map_fused(self._ops, reduce, tensors)

    def broadcast(self, tensors: Sequence[Tensor], root: int, *, overwrite: bool = False) -> list[Tensor]:
        def send(tensor: Tensor, packed: bool) -> Tensor:
            return self._move(
                lambda t: self._engine.broadcast(t, root, overwrite=overwrite or packed), tensor
            )

        return map_fused(self._ops, send, tensors)

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._move(self._engine.all_gather, tensor)

    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        return self._reduce(self._engine.reduce_scatter, stacked, op)

    def all_to_all(self, stacked: Tensor) -> Tensor:
        return self._move(self._engine.all_to_all, stacked)

    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        return self._move(lambda wire: self._engine.permute(wire, pairs), tensor)

    def barrier(self) -> None:
        self._engine.barrier()
