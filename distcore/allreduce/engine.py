"""A framework's own collectives, and what the core adds to make a `Group` of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

import numpy as np

from distcore.allreduce.group import Group
from distcore.allreduce.packing import map_fused
from distcore.tensors import Tensor, TensorOps
from distcore.tensors.dtypes import FLOATS, ITEM_SIZES
from distcore.tensors.shapes import stack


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


class EngineGroup(Group):
    """An engine with fusion, means, the dtypes it lacks, and NaN in min and max."""

    def __init__(self, ops: TensorOps, engine: Engine, size: int) -> None:
        self._ops = ops
        self._engine = engine
        self._size = size

    def all_reduce(self, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False) -> list[Tensor]:
        def reduce(tensor: Tensor, packed: bool) -> Tensor:
            def send(wire: Tensor, op: str) -> Tensor:
                return self._engine.all_reduce(wire, op, overwrite=overwrite or packed)

            return self._reduce(send, tensor, op)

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

    def _wire_dtype(self, dtype: str) -> str:
        if dtype in self._engine.dtypes:
            return dtype
        if dtype in FLOATS:
            return "float32"
        return "int32" if ITEM_SIZES[dtype] < 4 else "int64"

    def _move(self, send: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        dtype = self._ops.dtype(tensor)
        wire = self._wire_dtype(dtype)
        return send(tensor) if wire == dtype else self._ops.cast(send(self._ops.cast(tensor, wire)), dtype)

    def _reduce(self, send: Callable[[Tensor, str], Tensor], tensor: Tensor, op: str) -> Tensor:
        ops = self._ops
        dtype = ops.dtype(tensor)
        if op == "mean":
            # A float16 sum overflows long before the mean does.
            wide = ops.cast(tensor, "float32") if dtype == "float16" else tensor
            return ops.cast(self._reduce(send, wide, "sum") / self._size, dtype)
        if op != "sum" and dtype in FLOATS:
            return self._move(lambda wire: self._extreme(send, wire, op), tensor)
        if op != "sum" and dtype == "uint64" != self._wire_dtype(dtype):
            # Shifting by 2**63 makes signed order the same as unsigned order.
            shift = ops.from_numpy(np.array(-(2**63), np.int64), tensor)
            return self._move(lambda wire: send(wire + shift, op) + shift, tensor)
        return self._move(lambda wire: send(wire, op), tensor)

    def _extreme(self, send: Callable[[Tensor, str], Tensor], tensor: Tensor, op: str) -> Tensor:
        """Take a float min or max. Engines keep or drop a NaN by its position, so it travels as a flag."""
        ops = self._ops
        flags = ops.cast(ops.xp.isnan(tensor), ops.dtype(tensor))
        both = stack(ops, [tensor, flags if op == "max" else -flags])
        result = send(ops.transpose(both, (*range(1, len(both.shape)), 0)), op)
        values = result[..., 0]
        return ops.xp.where(result[..., 1] != 0, ops.xp.zeros_like(values) * float("nan"), values)
