"""The tensor operations in which the core writes its logic once for every framework."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from distcore.errors import ArgumentError, UnsupportedError
from distcore.tensors.buffers import empty_result
from distcore.tensors.cell import StateCell
from distcore.tensors.devices import LocalDevices
from distcore.tensors.dtypes import host_array, numpy_dtype
from distcore.tensors.sparse import Entries

Tensor: TypeAlias = Any
"""A framework's own tensor."""

Shape: TypeAlias = tuple[Any, ...]
"""Sizes are ints. One that traced code learns only when it runs is a scalar integer tensor."""

HostKernel: TypeAlias = Callable[[list[np.ndarray], list[np.ndarray]], None]
"""Reads the first arrays and fills the second. All are C-contiguous."""

ShapeRule: TypeAlias = Callable[[Shape], Shape]

Rebuild: TypeAlias = Callable[[list[Any]], Any]


class TensorOps(ABC):
    """One framework's tensors. Indexing, arithmetic and comparison use Python's operators.

    The defaults call `xp` as they would call NumPy; a backend overrides those where its framework differs.
    """

    xp: Any
    """A namespace like NumPy's, with at least abs, broadcast_to, ceil, clip, isfinite, isnan, log2, max,
    ones_like, where and zeros_like."""
    devices: LocalDevices = LocalDevices()

    # Inspection

    @abstractmethod
    def is_tensor(self, value: object) -> bool:
        """Whether this is a tensor or a variable of the framework, sharded or not."""

    def is_global(self, tensor: Tensor) -> bool:
        """Whether this is the framework's sharded type, which spans devices."""
        return False

    def is_total(self, tensor: Tensor) -> bool:
        """Whether the tensor is known to come from all rows of a batch, so that every rank has it whole."""
        return False

    def own_rows(self, tensor: Tensor) -> Tensor:
        """Return this rank's rows of a batch that only looks whole, differentiably. Others are kept."""
        return tensor

    def is_ragged(self, value: object) -> bool:
        """Whether this is a tensor with rows of any length, in `flat_values` and `nested_row_splits`."""
        return False

    def all_rows(self, tensor: Tensor) -> Tensor:
        """Gather such a batch into an ordinary tensor, differentiably. Others are kept."""
        return tensor

    def is_traced(self, tensor: Tensor) -> bool:
        """Whether the tensor stands for a value in a function being traced."""
        return False

    def is_tracing(self) -> bool:
        """Whether this thread is recording a function, so that what it asks for runs later and many times."""
        return False

    def is_in_backward(self) -> bool:
        """Whether this thread runs a backward pass, which on a GPU may be a thread of the framework's."""
        return False

    def traced_line(self) -> str | None:
        """Return the program's ``file:number`` being traced, if the framework traces a rewritten copy."""
        return None

    def on_cpu(self, tensor: Tensor) -> bool:
        """Whether `on_host` can reach the tensor without moving it off its device."""
        return True

    def dtype(self, tensor: Tensor) -> str:
        """Return the element type's NumPy name."""
        return str(tensor.dtype.name)

    def shape(self, tensor: Tensor) -> Shape:
        """Return the size of each dimension."""
        return tuple(tensor.shape)

    def children(self, node: object) -> tuple[list[Any], Rebuild] | None:
        """Open a container type that only the framework knows; return None for anything else."""
        return None

    # Conversion

    @abstractmethod
    def from_numpy(self, array: np.ndarray, like: Tensor | None = None) -> Tensor:
        """Copy an array, with its exact dtype, to the device of `like` or to this process's first."""

    @abstractmethod
    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        """Return the values of an ordinary tensor in an array of the caller's own."""

    def operand(self, tensor: Tensor) -> Tensor:
        """Return the dense value that a collective between processes sends, outside autodiff.

        Raises if such a collective cannot take the tensor.
        """
        return tensor

    def tracked(self, tensor: Tensor, inplace: bool = False) -> Tensor | None:
        """Return the dense value within autodiff, or None if no gradient can be asked of it.

        With `inplace`, a variable gives None: writing to one is an update, and no part of a computation.
        """
        return None

    def entries(self, tensor: Tensor) -> Entries | None:
        """Open a sparse tensor, outside autodiff. Return None for one that is to travel dense."""
        return None

    def from_entries(self, entries: Entries) -> Tensor:
        """Undo `entries`, keeping their order and any repeated index."""
        raise UnsupportedError("This backend has no sparse tensors.")

    def exact(self) -> contextlib.AbstractContextManager[Any]:
        """Return a scope in which the framework keeps 64-bit values as they are."""
        return contextlib.nullcontext()

    def wait(self, tensor: Tensor) -> None:  # noqa: B027
        """Block until the tensor's values exist, where the framework computes asynchronously."""

    def is_ready(self, tensor: Tensor) -> bool:
        """Whether a tensor can be used without blocking this thread."""
        return True

    # Computation

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """Convert the elements. Integers wrap around. The result may be the argument."""
        return tensor.astype(numpy_dtype(dtype), copy=False)

    def reshape(self, tensor: Tensor, shape: Sequence[Any]) -> Tensor:
        """Give the elements another shape, in row-major order."""
        return self.xp.reshape(tensor, tuple(shape))

    def transpose(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        """Put the dimensions in another order."""
        return self.xp.transpose(tensor, tuple(order))

    def concat(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        """Join tensors along a dimension."""
        return self.xp.concatenate(list(tensors), dim)

    def concat_into(self, vectors: Sequence[Tensor], spare: Tensor) -> Tensor:
        """Join vectors, in the memory of an earlier such result if tensors are mutable."""
        return self.concat(vectors)

    def split(self, flat: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Cut a vector into consecutive pieces."""
        return list(self.xp.split(flat, np.cumsum(sizes)[:-1].tolist()))

    def pad(self, tensor: Tensor, dim: int, amount: Any) -> Tensor:
        """Append zeros to a dimension."""
        return self.xp.pad(tensor, [(0, amount if d == dim else 0) for d in range(len(tensor.shape))])

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up all elements."""
        return self.xp.sum(tensor)

    def extreme(self, stacked: Tensor, op: str) -> Tensor:
        """Take the "min" or the "max" over the first dimension. A NaN wins."""
        return (self.xp.max if op == "max" else self.xp.min)(stacked, 0)

    def where(self, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        """Do what `xp.where` does, even in a dtype for which the framework has no arithmetic."""
        return self.xp.where(condition, chosen, other)

    def take(self, tensor: Tensor, indices: Tensor, dim: int) -> Tensor:
        """Pick positions of one dimension by a vector of int32 indices, all in range."""
        return self.xp.take(tensor, indices, dim)

    def put(self, tensor: Tensor, start: Tensor, rows: Tensor) -> Tensor:
        """Return a tensor with other rows from an int32 scalar position on. They fit."""
        count, places = tensor.shape[0], self.from_numpy(np.arange(tensor.shape[0], dtype=np.int32), start)
        inside = (places >= start) & (places < start + rows.shape[0])
        return self.take(
            self.concat([tensor, rows]), self.xp.where(inside, places - start + count, places), 0
        )

    def linear(
        self, forward: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor], tensor: Tensor
    ) -> Tensor:
        """Return `forward(tensor)`, whose gradient autodiff takes from `adjoint`."""
        return forward(tensor)

    def attach(
        self,
        sources: Sequence[Tensor],
        results: Sequence[Tensor],
        adjoint: Callable[[list[Tensor]], list[Tensor]],
    ) -> list[Tensor]:
        """Return results that were computed outside autodiff as functions of some `tracked` values.

        `adjoint` gets a dense gradient for each result, and gives one for each source.
        """
        return list(results)

    # Mutation

    def copy(self, tensor: Tensor) -> Tensor:
        """Return an equal tensor that later writes to the argument do not change."""
        return tensor

    def writable_range(self, tensor: Tensor) -> tuple[int, int] | None:
        """Return the addresses that `write` would touch, or None if it would make a new tensor.

        Raises `ArgumentError` for a mutable type that cannot be written, such as a broadcast view.
        """
        return None

    def write(self, target: Tensor, value: Tensor) -> Tensor:
        """Store a value in the target and return the target. An immutable one is replaced by the value."""
        return value

    def write_tracked(self, target: Tensor, value: Tensor) -> Tensor:
        """Do what `write` does within autodiff, for a target that is `tracked` in place."""
        return value

    def cell(self, like: Tensor) -> StateCell:
        """Return zeros, like a tensor of known shape, that eager and traced code can read and replace."""
        return StateCell(self.xp.zeros_like(like))

    # Host access, for the shared-memory kernel

    def view(self, tensor: Tensor) -> np.ndarray:
        """Return an array over a CPU tensor's memory, read-only if the tensor is immutable."""
        return np.asarray(tensor)

    def plain_view(self, value: object) -> np.ndarray | None:
        """Return a C-contiguous `view`, if eager code need not wait for the value or look at it again."""
        return None

    def adopt(self, array: np.ndarray, like: Tensor) -> Tensor:
        """Return a tensor over an aligned array that nothing else uses, on the device of `like`."""
        return self.from_numpy(array, like)

    def on_host(
        self,
        kernel: HostKernel,
        tensors: Sequence[Tensor],
        result_shape: ShapeRule = tuple,
        *,
        overwrite: bool = False,
    ) -> list[Tensor]:
        """Run a kernel that makes one result, of the same dtype, from each CPU tensor.

        With `overwrite` a result may be its input. A backend that traces extends this to traced tensors,
        whose kernels must run once each, in program order.
        """
        views = [view if view.flags.c_contiguous else view.copy() for view in map(self.view, tensors)]
        return self.on_views(kernel, tensors, views, result_shape)

    def on_views(
        self,
        kernel: HostKernel,
        tensors: Sequence[Tensor],
        views: list[np.ndarray],
        result_shape: ShapeRule = tuple,
        *,
        overwrite: bool = False,
    ) -> list[Tensor]:
        """Do what `on_host` does in eager code, given C-contiguous arrays of the tensors' values."""
        outputs = [empty_result(result_shape(view.shape), view.dtype) for view in views]
        kernel(views, outputs)
        return list(map(self.adopt, outputs, tensors))

    # Built from the above

    def pad_to(self, tensor: Tensor, dim: int, size: Any) -> Tensor:
        """Lengthen a dimension with zeros."""
        amount = size - self.shape(tensor)[dim]
        return tensor if isinstance(amount, int) and amount == 0 else self.pad(tensor, dim, amount)

    def cut(self, tensor: Tensor, dim: int, parts: int) -> Tensor:
        """Split a dimension into equal zero-padded parts, and stack them along a new first dimension."""
        shape = self.shape(tensor)
        part = -(-shape[dim] // parts)
        padded = self.pad_to(tensor, dim, part * parts)
        return self._move_dim(self.reshape(padded, (*shape[:dim], parts, part, *shape[dim + 1 :])), dim, 0)

    def join(self, stacked: Tensor, dim: int) -> Tensor:
        """Concatenate the parts along the first dimension in their own dimension `dim`; undoes `cut`."""
        parts, *shape = self.shape(stacked)
        shape[dim] = shape[dim] * parts
        return self.reshape(self._move_dim(stacked, 0, dim), shape)

    def _move_dim(self, tensor: Tensor, source: int, target: int) -> Tensor:
        """Move one dimension and keep the order of the others."""
        if source == target:
            return tensor
        order = [dim for dim in range(len(tensor.shape)) if dim != source]
        order.insert(target, source)
        return self.transpose(tensor, order)

    def from_host(self, value: Any, what: str) -> Tensor:
        """Return a number or an array as a tensor that collectives move. An error calls it `what`."""
        return self.from_numpy(host_array(value, what))

    @staticmethod
    def strided_range(
        start: int, shape: Sequence[int], strides: Sequence[int], item: int
    ) -> tuple[int, int] | None:
        """Return the addresses that a writable view spans, or None if it is empty. Strides are in bytes."""
        low, high = start, start + item
        for size, stride in zip(shape, strides, strict=True):
            if size == 0:
                return None
            if stride == 0 and size > 1:
                raise ArgumentError("it is a broadcast view, whose elements share memory")
            low, high = low + min(stride, 0) * (size - 1), high + max(stride, 0) * (size - 1)
        return low, high
