"""JAX arrays as the core's tensors."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import make_single_device_sharding

from distcore import ArgumentError, UnsupportedError, VarWrapper
from distcore.backend import Entries, Heap, LocalDevices
from distcore.tensors import HostKernel, ShapeRule, Tensor, TensorOps, numpy_dtype
from distcore_jax import _private
from distcore_jax._private import is_under_staging
from distcore_jax.sharded.linear import linear
from distcore_jax.transport.ordering import kernel_axis, run_in_turn

_SPARSE = "jax.experimental.sparse"
_NOT_UNDER_JIT = (
    "Collectives between processes run eagerly, not under jax.jit or another transformation. Call this "
    "outside it, or use rt.value_and_grad for gradients and rt.mean for means."
)


def refuse_under_jit() -> None:
    """Keep a collective from running once, with the trace, and never with the compiled code."""
    if _private.is_staging():
        raise UnsupportedError(_NOT_UNDER_JIT)


def return_to(result: jax.Array, like: jax.Array) -> jax.Array:
    """Put a result on the device of a process-local array, and commit it only if that one is committed."""
    if result.devices() != like.devices():
        result = jax.device_put(result, *like.devices())
    return result if like.committed else _private.uncommit(result)


class JaxOps(TensorOps):
    xp = jnp

    def __init__(self, devices: LocalDevices) -> None:
        self.devices = devices
        self._device = device = devices.natives[0]
        self._sharding = make_single_device_sharding(device)
        self._cpu_only = device.platform == "cpu"
        self._concrete = type(self.adopt(own_copy(np.zeros(1), np.dtype(np.float32)), None))

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, jax.Array) or _is_sparse(value)

    def is_global(self, tensor: Tensor) -> bool:
        tensor = tensor if isinstance(tensor, jax.Array) else tensor.data
        return not isinstance(tensor, Tracer) and tensor.sharding.num_devices > 1

    def is_traced(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Tracer)

    def is_tracing(self) -> bool:
        return is_under_staging()

    def on_cpu(self, tensor: Tensor) -> bool:
        if self._cpu_only or isinstance(tensor, Tracer):
            return self._cpu_only
        return all(device.platform == "cpu" for device in tensor.devices())

    def dtype(self, tensor: Tensor) -> str:
        return _dtype_name(tensor.dtype)

    def children(self, node: object) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
        if isinstance(node, VarWrapper) or _is_sparse(node):
            return None
        children, structure = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
        if len(children) == 1 and children[0] is node:
            return None
        # The core opens the standard containers itself, so that ranks agree on the order of a dict's keys.
        return None if type(node).__module__ == "collections" else (children, structure.unflatten)

    def from_numpy(self, array: np.ndarray, like: Tensor | None = None) -> Tensor:
        if isinstance(like, Tracer):
            return jnp.array(array)
        return self.adopt(
            own_copy(array, array.dtype), None if like is None or self.is_global(like) else like
        )

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        tensor = _dense(tensor)
        if isinstance(tensor, Tracer):
            raise ArgumentError("to_numpy: the value is being traced. Return it from the function first.")
        if not (tensor.is_fully_addressable or tensor.is_fully_replicated):
            raise ArgumentError(
                f"to_numpy: the array of shape {tensor.shape} is split between processes. Reduce it with "
                "rt.mean, or read this process's part from its addressable_shards."
            )
        return np.array(tensor)

    def operand(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Tracer) or _private.is_staging():
            raise UnsupportedError(_NOT_UNDER_JIT)
        return _dense(tensor)

    def entries(self, tensor: Tensor) -> Entries | None:
        if isinstance(tensor, jax.Array) or type(tensor).__name__ != "BCOO" or tensor.n_batch:
            return None
        return Entries(self.operand(tensor.indices), self.operand(tensor.data), tensor.shape)

    def from_entries(self, entries: Entries) -> Tensor:
        return importlib.import_module(_SPARSE).BCOO((entries.values, entries.indices), shape=entries.shape)

    def exact(self) -> contextlib.AbstractContextManager[Any]:
        return jax.enable_x64(True)

    def wait(self, tensor: Tensor) -> None:
        tensor.block_until_ready()

    def is_ready(self, tensor: Tensor) -> bool:
        return all(part.is_ready() for part in jax.tree.leaves(tensor))

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor if self.dtype(tensor) == dtype else tensor.astype(numpy_dtype(dtype))

    def concat(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        return self.copy(tensors[0]) if len(tensors) == 1 else super().concat(tensors, dim)

    def copy(self, tensor: Tensor) -> Tensor:
        """An array never changes, but a compiled function to which it is donated deletes it."""
        if isinstance(tensor, Tracer) or not isinstance(tensor, jax.Array) or _private.is_staging():
            return tensor
        if self.on_cpu(tensor) and not self.is_global(tensor) and tensor.is_ready():
            return self.from_numpy(np.asarray(tensor), tensor)  # This compiles nothing.
        with self.exact():
            return tensor.copy()

    def put(self, tensor: Tensor, start: Tensor, rows: Tensor) -> Tensor:
        return jax.lax.dynamic_update_slice_in_dim(tensor, rows, start, 0)

    def linear(
        self, forward: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor], tensor: Tensor
    ) -> Tensor:
        return linear(forward, adjoint, tensor) if isinstance(tensor, Tracer) else forward(tensor)

    def plain_view(self, value: Any) -> np.ndarray | None:
        if type(value) is not self._concrete or not self._cpu_only or value.sharding.num_devices > 1:
            return None
        if value.is_deleted() or not value.is_ready() or not _private.is_eager():
            return None
        view = np.asarray(value)
        return view if view.flags.c_contiguous else None

    def adopt(self, array: np.ndarray, like: Tensor | None) -> Tensor:
        if like is None:
            return _private.adopt(array, self._sharding, self._device, False)
        (device,) = like.sharding.device_set
        sharding = self._sharding if device is self._device else make_single_device_sharding(device)
        return _private.adopt(array, sharding, device, like.committed)

    def on_host(
        self,
        kernel: HostKernel,
        tensors: Sequence[Tensor],
        result_shape: ShapeRule = tuple,
        *,
        overwrite: bool = False,
    ) -> list[Tensor]:
        if (axis := kernel_axis()) is not None:
            return run_in_turn(axis, kernel, tensors, result_shape)
        refuse_under_jit()
        return super().on_host(kernel, tensors, result_shape)


def _is_sparse(value: object) -> bool:
    # The module is slow to import, and there is no sparse array until something has.
    return _SPARSE in sys.modules and isinstance(value, sys.modules[_SPARSE].JAXSparse)


def _dense(tensor: Tensor) -> jax.Array:
    return tensor if isinstance(tensor, jax.Array) else tensor.todense()


def own_copy(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Return a copy that JAX can use as it is. Given the original, JAX might share the caller's memory."""
    copy = Heap.empty(array.shape, dtype)
    np.copyto(copy, array, casting="unsafe")
    return copy


@functools.cache
def _dtype_name(dtype: Any) -> str:
    """NumPy spends microseconds on working a name out."""
    return str(dtype.name)
