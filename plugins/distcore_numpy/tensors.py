"""NumPy arrays as the core's tensors."""

from collections.abc import Sequence

import numpy as np

from distcore import ArgumentError
from distcore.backend import LocalDevices
from distcore.tensors import Tensor, TensorOps
from distcore_numpy.array import ShardedArray


class NumpyOps(TensorOps):
    xp = np

    def __init__(self, devices: int = 1) -> None:
        self.devices = LocalDevices(range(devices))

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, np.ndarray | np.generic | ShardedArray)

    def is_global(self, tensor: Tensor) -> bool:
        return isinstance(tensor, ShardedArray)

    def from_numpy(self, array: np.ndarray, like: Tensor | None = None) -> Tensor:
        return np.array(array)

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        return np.array(tensor)

    def concat_into(self, vectors: Sequence[Tensor], spare: Tensor) -> Tensor:
        return np.concatenate(vectors, out=spare)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.copy()

    def writable_range(self, tensor: Tensor) -> tuple[int, int] | None:
        if isinstance(tensor, np.generic):
            return None
        if not tensor.flags.writeable:
            raise ArgumentError("it is read-only")
        return self.strided_range(tensor.ctypes.data, tensor.shape, tensor.strides, tensor.itemsize)

    def write(self, target: Tensor, value: Tensor) -> Tensor:
        if isinstance(target, np.generic):
            return value
        target[...] = value
        return target
