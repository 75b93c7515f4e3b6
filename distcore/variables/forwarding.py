"""The wrappers that go around another `VarWrapper`: `TrackedVariable` and `StackedVariable`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distcore.errors import ShardingError, UnsupportedError
from distcore.sharding import Mesh, ShardingSpec, current_mesh
from distcore.tensors import Tensor
from distcore.variables.storage import Write
from distcore.variables.wrapper import VarWrapper


class Forwarding(VarWrapper):
    """A wrapper around another. It forwards every method that a subclass does not override."""

    def __init__(self, inner: VarWrapper) -> None:
        if not isinstance(inner, VarWrapper):
            raise UnsupportedError(
                f"{type(self).__name__} wraps a VarWrapper, not a {type(inner).__name__}. "
                "Pass rt.wrap(variable)."
            )
        self.inner = inner
        self.placement = inner.placement
        self.element_type = inner.element_type

    @property
    def raw_var(self) -> Any:
        return self.inner.raw_var

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inner.shape

    @property
    def spec(self) -> ShardingSpec:
        return self.inner.spec

    def value(self) -> Any:
        return self.inner.value()

    def write(self, value: Any, how: Write, read_value: bool) -> Any:
        return self.inner.write(value, how, read_value)

    def reshard(self, spec: ShardingSpec) -> None:
        self.inner.reshard(spec)

    def after(self, results: Sequence[Any], value: Tensor) -> Tensor:
        return self.inner.after(results, value)

    def __getattr__(self, name: str) -> Any:
        is_own = name.startswith("_") or name == "inner"
        return super().__getattr__(name) if is_own else getattr(self.inner, name)


class TrackedVariable(Forwarding):
    """Records the result of each assignment. The record is never cleared: make one wrapper per step."""

    def __init__(self, variable: VarWrapper) -> None:
        super().__init__(variable)
        self._results: list[Any] = []

    def write(self, value: Any, how: Write, read_value: bool) -> Any:
        result = self.inner.write(value, how, read_value)
        self._results.append(result)
        return result

    def previous_assigns(self) -> list[Any]:
        """Return what each assignment returned, oldest first."""
        return list(self._results)

    def control_after_assigns(self, value: Tensor | None = None) -> Tensor:
        """Return `value`, by default a scalar zero, as a tensor that is ready only after every assignment.

        In traced code, whatever uses the result runs after them.
        """
        token = self.placement.ops.from_numpy(np.zeros((), np.float32)) if value is None else value
        return self.after(self._results, token)


class StackedVariable(Forwarding):
    """Wraps a variable of shape ``[N, ...]`` whose slices live on N devices, such as a pipeline's stages.

    Reads and writes act on a device's own slice, without the leading dimension; `shape` stays ``[N, ...]``.
    Inside `Runtime.manual` a slice is a plain tensor, and writes reach the variable when the function
    returns. Outside, slices are a `ManualTensor`.

    A variable that is not split gets its first dimension split over `axis` of `mesh`, which defaults to the
    default mesh. Without `axis` that is devices 0 to N - 1, on an axis named ``stack``.
    """

    def __init__(self, variable: VarWrapper, axis: str | None = None, mesh: Mesh | None = None) -> None:
        super().__init__(variable)
        if is_stacked(variable):
            raise ShardingError("The variable is stacked already. Use that wrapper.")
        if not variable.shape or variable.shape[0] == 0:
            raise ShardingError(
                f"A stacked variable has shape [N, ...] with N at least 1, not {variable.shape}."
            )
        spec = variable.spec
        if not spec.used_axes and axis is None:
            spec = ShardingSpec(Mesh({"stack": variable.shape[0]}), ("stack",))
        elif not spec.used_axes:
            spec = ShardingSpec(mesh or current_mesh() or spec.mesh, (axis,))
        elif axis is not None and spec.axes_of(0) != (axis,):
            raise ShardingError(f"The variable has spec {spec.dims}, which does not stack it over {axis!r}.")
        self._check(spec)
        if spec != variable.spec:
            variable.reshard(spec)

    def value(self) -> Any:
        return self.placement.read_slice(self.inner)

    def write(self, value: Any, how: Write, read_value: bool) -> Any:
        return self.placement.write_slice(self.inner, value, how, read_value)

    def reshard(self, spec: ShardingSpec) -> None:
        self._check(spec)
        self.inner.reshard(spec)

    def _check(self, spec: ShardingSpec) -> None:
        if spec.parts(0) != self.shape[0] or not spec.axes_of(0):
            raise ShardingError(
                f"A stacked variable of shape {self.shape} needs its first dimension split {self.shape[0]} "
                f"ways, but {spec!r} splits it {spec.parts(0)} ways."
            )


def is_stacked(value: object) -> bool:
    """Whether this is a `StackedVariable`, or a wrapper around one."""
    return isinstance(value, StackedVariable) or (isinstance(value, Forwarding) and is_stacked(value.inner))
