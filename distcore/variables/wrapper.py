"""The interface to a variable."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from distcore.errors import UnsupportedError
from distcore.sharding import ShardingSpec
from distcore.sharding.tiled import Tiling
from distcore.tensors import Tensor, TensorOps, nest
from distcore.variables.storage import Write


class Placement(Protocol):
    """The operations on sharded tensors that variables and plugins need. The runtime implements them."""

    ops: TensorOps

    def shard(self, value: Any, spec: ShardingSpec) -> Any: ...
    def from_local_shards(self, pieces: Any, spec: ShardingSpec, shape: Sequence[int] | None) -> Any: ...
    def dtype(self, value: Any) -> str: ...
    def gather(self, value: Any) -> np.ndarray: ...
    def untile(self, value: Any) -> Tensor: ...
    def unpack(self, value: Any) -> tuple[Tensor, Tiling | None]: ...
    def pack(self, native: Tensor, tiling: Tiling) -> Any: ...
    def whole_spec(self, ndim: int) -> ShardingSpec: ...
    def check_automatic(self, action: str) -> None: ...
    def check_same(self, call: str, value: Any, spec: ShardingSpec) -> None: ...
    def read_slice(self, stacked: "VarWrapper") -> Any: ...
    def write_slice(self, stacked: "VarWrapper", value: Any, how: Write, read_value: bool) -> Any: ...


class UnsupportedAttributeError(UnsupportedError, NotImplementedError):
    """A method of the native variable would bypass the wrapper."""


def _operator(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "VarWrapper", *others: Any) -> Any:
        operands = [x.as_tensor() if isinstance(x, VarWrapper) else x for x in (self, *others)]
        return function(*operands[:: -1 if reflected else 1])

    return method


class VarWrapper(ABC):
    """A variable of any framework, sharded or not.

    This is one of the five core interfaces. A backend implements it through `Storage`, which reads and writes
    the framework's own variable.

    Arithmetic and the framework's functions use its value. Attributes that it lacks are
    looked up on the native variable.
    """

    placement: Placement
    element_type: str
    """The NumPy name of its dtype. `dtype` is the framework's own."""

    @property
    @abstractmethod
    def raw_var(self) -> Any:
        """The framework's own variable. It is padded or reshaped if the value is `Tiled`."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole variable, without padding."""

    @property
    @abstractmethod
    def spec(self) -> ShardingSpec:
        """How it is split. An ordinary variable counts as replicated."""

    @abstractmethod
    def value(self) -> Any:
        """Return the current value, through which gradients reach the variable."""

    @abstractmethod
    def write(self, value: Any, how: Write, read_value: bool) -> Any:
        """Carry out `assign`, `assign_add` or `assign_sub`."""

    @abstractmethod
    def reshard(self, spec: ShardingSpec) -> None:
        """Give the variable another spec. Where the framework cannot do that in place, `raw_var` changes."""

    @abstractmethod
    def after(self, results: Sequence[Any], value: Tensor) -> Tensor:
        """Return `value` so that it is ready only once the writes with these results have happened."""

    def read_value(self) -> Any:
        """Return `value()`."""
        return self.value()

    def assign(
        self, value: Any, use_locking: bool = False, name: str | None = None, read_value: bool = True
    ) -> Any:
        """Replace the value. Returns the new one or, without `read_value`, the framework's own result."""
        return self.write(value, Write("assign", use_locking, name), read_value)

    def assign_add(
        self, delta: Any, use_locking: bool = False, name: str | None = None, read_value: bool = True
    ) -> Any:
        """Add to the value, and return what `assign` does."""
        return self.write(delta, Write("add", use_locking, name), read_value)

    def assign_sub(
        self, delta: Any, use_locking: bool = False, name: str | None = None, read_value: bool = True
    ) -> Any:
        """Subtract from the value, and return what `assign` does."""
        return self.write(delta, Write("subtract", use_locking, name), read_value)

    def as_tensor(self) -> Tensor:
        """Return the value as a native tensor, without padding."""
        return self.placement.untile(self.value())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("placement", "raw_var", "inner"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name.startswith(("scatter", "gather")):
            raise UnsupportedAttributeError(f"{name} would bypass the wrapper. Use value() and assign().")
        return getattr(self.raw_var, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, spec={self.spec!r})"

    # NumPy and the frameworks call these to convert an object to a tensor. None needs an import.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.placement.gather(self.value()), dtype)

    def __jax_array__(self) -> Tensor:
        return self.as_tensor()

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Tensor:
        return self.as_tensor()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = nest.map_leaves(
            None, lambda x: x.as_tensor() if isinstance(x, VarWrapper) else x, (args, kwargs or {})
        )
        return function(*args, **kwargs)

    __neg__, __getitem__ = _operator(operator.neg), _operator(operator.getitem)
    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, reflected=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, reflected=True)
    __matmul__, __rmatmul__ = _operator(operator.matmul), _operator(operator.matmul, reflected=True)
    __iter__ = None  # Python would otherwise iterate by indexing, and some frameworks clamp an index.
