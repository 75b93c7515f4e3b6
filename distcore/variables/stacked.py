"""A variable of which each device sees its own slice."""

from typing import Any

from distcore.errors import ShardingError
from distcore.sharding import Mesh, ShardingSpec, current_mesh
from distcore.variables.storage import Write
from distcore.variables.wrapper import Forwarding, VarWrapper


class StackedVariable(Forwarding):
    """Wraps a variable of shape ``[N, ...]`` whose slices live on N devices, such as a pipeline's stages.

    Reads and writes concern a device's own slice, without the leading dimension; `shape` stays ``[N, ...]``.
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
        if not spec.used_axes:
            spec = _first_split(variable.shape[0], axis, mesh or current_mesh() or spec.mesh)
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


def _first_split(count: int, axis: str | None, mesh: Mesh) -> ShardingSpec:
    return ShardingSpec(Mesh({"stack": count}), ("stack",)) if axis is None else ShardingSpec(mesh, (axis,))
