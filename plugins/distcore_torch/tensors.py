"""PyTorch tensors as the core's tensors."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from distcore import ArgumentError
from distcore.backend import Entries, Heap
from distcore.tensors import ITEM_SIZES, HostKernel, Shape, ShapeRule, Tensor, TensorOps, numpy_dtype
from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.devices import TorchDevices
from distcore_torch.rows import arrays
from distcore_torch.rows.scope import mixes_rows, note_own_rows, now
from distcore_torch.rows.tensor import Rows
from distcore_torch.rows.total import Total, ordinary

DTYPES = {name: getattr(torch, name) for name in ITEM_SIZES}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
"""Stand-ins for the dtypes that PyTorch 2.12 cannot select from."""
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_REUSED_BYTES = 256 << 10
"""From this size a result takes the memory of an earlier one, and so its storage cannot be resized."""


class _Memory(ctypes.c_char * (sys.maxsize // 2)):  # type: ignore[misc]
    """The bytes from some address on, and the tensor that keeps them alive."""

    owner: torch.Tensor


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Callable[..., Any], adjoint: Callable[..., Any]) -> Tensor:
        ctx.reverse = adjoint, forward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        again = torch.is_grad_enabled()  # Only a gradient of this gradient needs the record.
        return _Linear.apply(gradient, *ctx.reverse) if again else ctx.reverse[0](gradient), None, None


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, adjoint: Callable[..., Any], results: Sequence[Tensor], *sources: Tensor) -> Any:
        ctx.adjoint = adjoint
        # Autograd would forbid changing a view in place, and these are the caller's own.
        return tuple(result.data for result in results)

    @staticmethod
    @untraced
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *ctx.adjoint([gradient.to_dense() for gradient in gradients])


class TorchOps(TensorOps):
    xp = torch

    def __init__(self, *devices: torch.device) -> None:
        self.device = devices[0]
        self.devices = TorchDevices(devices)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def is_in_backward(self) -> bool:
        return _private.backward_id() >= 0

    def is_global(self, tensor: Tensor) -> bool:
        if type(tensor) in _PLAIN:
            return False
        # The module is slow to import, and there is no DTensor until something has.
        module = sys.modules.get("torch.distributed.tensor")
        return module is not None and isinstance(tensor, module.DTensor)

    def is_total(self, tensor: Tensor) -> bool:
        return type(tensor) is Total and not now.local

    def own_rows(self, tensor: Tensor) -> Tensor:
        if type(tensor) is Rows:
            mixes_rows()
            note_own_rows()
            arrays.take_back([tensor])
            return tensor.part
        return ordinary(tensor) if type(tensor) is Total else tensor

    def all_rows(self, tensor: Tensor) -> Tensor:
        return tensor.whole(asked=True) if type(tensor) is Rows and not now.local else self.own_rows(tensor)

    def on_cpu(self, tensor: Tensor) -> bool:
        return tensor.is_cpu

    def dtype(self, tensor: Tensor) -> str:
        return _NAMES.get(tensor.dtype) or str(tensor.dtype).removeprefix("torch.")

    @untraced
    def from_numpy(self, array: np.ndarray, like: Tensor | None = None) -> Tensor:
        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
        if array.dtype.name in DTYPES:
            self.view(tensor)[...] = array
        else:  # Only checkpoints hold these.
            tensor.view(-1).view(torch.uint8).numpy().view(array.dtype)[...] = array.reshape(-1)
        return tensor.to(self.device if like is None else like.device, non_blocking=True)

    @untraced
    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        if self.is_global(tensor):
            raise ArgumentError(
                "to_numpy: the tensor is a DTensor. Pass its full_tensor() or its to_local()."
            )
        dense = self.operand(self.own_rows(tensor)).cpu()
        if dense.is_complex():
            return np.array(dense.numpy(force=True))
        if dense.dtype not in _NAMES:
            raise ArgumentError(f"to_numpy: NumPy has no {dense.dtype}. Convert the tensor first.")
        return self.view(dense).copy()

    def operand(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta or tensor.is_nested:
            kind = "A meta tensor has no values" if tensor.is_meta else "A nested tensor has no single shape"
            raise ArgumentError(f"{kind}. Pass an ordinary tensor.")
        if tensor.requires_grad:
            tensor = tensor.detach()
        return tensor.resolve_neg() if tensor.layout is torch.strided else tensor.to_dense()

    def tracked(self, tensor: Tensor, inplace: bool = False) -> Tensor | None:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return None
        if inplace and (tensor.is_leaf or _private.viewed(tensor).is_leaf):
            return None
        return tensor if tensor.layout is torch.strided else tensor.to_dense()

    def entries(self, tensor: Tensor) -> Entries | None:
        if tensor.layout is torch.strided:
            return None
        coo = tensor.detach().to_sparse_coo()
        indices, values = _private.sparse_parts(coo)
        return Entries(indices.T, values, tuple(coo.shape))

    def from_entries(self, entries: Entries) -> Tensor:
        return torch.sparse_coo_tensor(entries.indices.T, *entries[1:], check_invariants=False)

    def wait(self, tensor: Tensor) -> None:
        if tensor.is_cuda:
            torch.cuda.synchronize(tensor.device)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(DTYPES[dtype])

    def transpose(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        return tensor.permute(tuple(order))

    def concat_into(self, vectors: Sequence[Tensor], spare: Tensor) -> Tensor:
        if (
            spare.device != vectors[0].device
            or spare.is_inference()
            or any(v.requires_grad for v in (spare, *vectors))
        ):
            return self.concat(vectors)
        return torch.cat(list(vectors), out=spare)

    def split(self, flat: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        # Autograd forbids changing the results of Tensor.split in place; these pieces are the caller's own.
        return [piece.clone() if flat.requires_grad else piece.data for piece in flat.split(list(sizes))]

    def pad(self, tensor: Tensor, dim: int, amount: Any) -> Tensor:
        zeros = tensor.new_zeros((*tensor.shape[:dim], amount, *tensor.shape[dim + 1 :]))
        return torch.cat([tensor, zeros], dim)

    def extreme(self, stacked: Tensor, op: str) -> Tensor:
        return stacked.amax(0) if op == "max" else stacked.amin(0)

    def where(self, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        if (signed := _SIGNED.get(chosen.dtype)) is None:
            return torch.where(condition, chosen, other)
        return torch.where(condition, chosen.view(signed), other.view(signed)).view(chosen.dtype)

    def take(self, tensor: Tensor, indices: Tensor, dim: int) -> Tensor:
        return tensor.index_select(dim, indices)

    def linear(
        self, forward: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor], tensor: Tensor
    ) -> Tensor:
        return _Linear.apply(tensor, forward, adjoint)

    @untraced
    def attach(
        self,
        sources: Sequence[Tensor],
        results: Sequence[Tensor],
        adjoint: Callable[[list[Tensor]], list[Tensor]],
    ) -> list[Tensor]:
        return list(_Attached.apply(adjoint, list(results), *sources))

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def writable_range(self, tensor: Tensor) -> tuple[int, int] | None:
        if tensor.layout is not torch.strided:
            raise ArgumentError("it is sparse")
        start = tensor.data_ptr()
        if tensor.is_contiguous():
            return (start, start + tensor.nbytes) if start else None
        item = tensor.element_size()
        return self.strided_range(start, tensor.shape, [stride * item for stride in tensor.stride()], item)

    def write(self, target: Tensor, value: Tensor) -> Tensor:
        if value is target or (value.data_ptr() == target.data_ptr() and value.stride() == target.stride()):
            # It was written behind autograd's back, which must still notice that saved values are gone.
            torch.autograd.graph.increment_version(target)
        else:
            with torch.inference_mode(target.is_inference()):
                target.detach().copy_(value)
        return target

    def write_tracked(self, target: Tensor, value: Tensor) -> Tensor:
        return target.copy_(value)

    def view(self, tensor: Tensor) -> np.ndarray:
        # Tensor.numpy refuses bfloat16, and forbids resizing the tensor's storage ever after.
        dtype, address = _numpy_dtype(tensor.dtype), tensor.data_ptr()
        if not address:
            if tensor.numel():
                raise ArgumentError(f"This {type(tensor).__name__} has no memory. Pass an ordinary tensor.")
            return np.empty(tensor.shape, dtype)
        memory = _Memory.from_address(address)
        memory.owner = tensor
        strides = None if tensor.is_contiguous() else [stride * dtype.itemsize for stride in tensor.stride()]
        return np.ndarray(tensor.shape, dtype, memory, 0, strides)

    @untraced
    def plain_view(self, value: Any) -> np.ndarray | None:
        if type(value) not in _PLAIN or value.layout is not torch.strided or value.dtype not in _NAMES:
            return None
        if not value.is_cpu or value.is_nested or value.is_neg() or not value.is_contiguous():
            return None
        try:
            return self.view(value)
        except (ArgumentError, RuntimeError):  # It has no memory, as under vmap.
            return None

    @untraced
    def on_host(
        self,
        kernel: HostKernel,
        tensors: Sequence[Tensor],
        result_shape: ShapeRule = tuple,
        *,
        overwrite: bool = False,
    ) -> list[Tensor]:
        sources = [tensor.contiguous() for tensor in tensors]
        return self.on_views(
            kernel, sources, list(map(self.view, sources)), result_shape, overwrite=overwrite
        )

    @untraced
    def on_views(
        self,
        kernel: HostKernel,
        tensors: Sequence[Tensor],
        views: list[np.ndarray],
        result_shape: ShapeRule = tuple,
        *,
        overwrite: bool = False,
    ) -> list[Tensor]:
        if overwrite:
            kernel(views, views)
            return list(tensors)
        results = [
            _empty(tensor, result_shape(view.shape)) for tensor, view in zip(tensors, views, strict=True)
        ]
        kernel(views, list(map(self.view, results)))
        return results


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return numpy_dtype(_NAMES[dtype])


def _empty(like: torch.Tensor, shape: Shape) -> torch.Tensor:
    if math.prod(shape) * like.element_size() < _REUSED_BYTES:
        return like.new_empty(shape)
    return torch.from_numpy(Heap.empty(shape, np.dtype(f"i{like.element_size()}"), pooled=True)).view(
        like.dtype
    )
