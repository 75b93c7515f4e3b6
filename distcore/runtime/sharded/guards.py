"""Checks against mistakes with sharded tensors that would otherwise give a wrong result and no error."""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash

from distcore.control.checks import CollectiveChecker, Options
from distcore.errors import ShardingError
from distcore.sharding import ShardingSpec
from distcore.tensors import Tensor, TensorOps

_HASHED_AT_ONCE = 1 << 20
"""Elements. An array may be a view or a file that is larger than the memory."""


def checksum(ops: TensorOps, value: Tensor | np.ndarray) -> str:
    """Return a hash of an ordinary tensor's elements, which is the same for an equal array."""
    array, state = value if isinstance(value, np.ndarray) else ops.to_numpy(value), xxhash.xxh3_64()
    bits = array.view(f"u{array.itemsize}")
    for part in np.nditer(
        bits, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=_HASHED_AT_ONCE
    ):
        state.update(np.ascontiguousarray(part).data)
    return state.hexdigest()


def checksum_option(checker: CollectiveChecker, values: Sequence[Any]) -> Options:
    """Return the option by which ranks compare the values that each must pass whole, if there are any."""
    ops = checker.ops

    def is_whole(value: Any) -> bool:
        if ops.is_tensor(value):
            return not ops.is_global(value) and not ops.is_traced(value)
        return isinstance(value, np.ndarray)

    sums = tuple(checksum(ops, value) for value in values if checker.lanes.checking and is_whole(value))
    return (("checksum of the values", sums),) if sums else ()


def compare_replicas(
    checker: CollectiveChecker | None, spec: ShardingSpec, checksums: dict[int, str], name: str
) -> None:
    """Raise on all of a mesh's ranks if its replicas differ. `checksums` has this process's, by device."""
    for theirs, _ in (checker and checker.poll("comparing replicas", list(checksums.items()))) or ():
        checksums = checksums | dict(theirs)
    for first, *others in spec.mesh.groups(spec.unused_axes):
        for other in others:
            if checksums[first] != checksums[other]:
                raise ShardingError(
                    f"{name} differs between devices {first} and {other}, but the spec {spec.dims} makes "
                    f"them replicas. Split it over, or reduce it along, the axes {spec.unused_axes}."
                )


class Closure:
    """Notices when a number or a tensor that a function reads from outside itself has been replaced."""

    def __init__(self, ops: TensorOps, function: Callable[..., Any]) -> None:
        self._ops = ops
        self._function = function
        self._before = self._values()

    def has_changed(self) -> bool:
        """Whether any differs from when this was last asked."""
        before, now = self._before, self._values()
        self._before = now
        return list(map(_identity, before)) != list(map(_identity, now))

    def _values(self) -> list[Any]:
        if not inspect.isfunction(function := self._function):
            return []
        values = [function.__globals__.get(name) for name in _globals_read(function.__code__)]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The name has no value yet.
                values.append(cell.cell_contents)
        kinds = int | float | str | np.ndarray | np.generic
        return [value for value in values if isinstance(value, kinds) or self._ops.is_tensor(value)]


def _identity(value: Any) -> str | int:
    return repr(value) if isinstance(value, int | float | str | np.generic) else id(value)


@functools.lru_cache(256)
def _globals_read(code: types.CodeType) -> list[str]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = [constant for constant in code.co_consts if inspect.iscode(constant)]
    return names + [name for each in inner for name in _globals_read(each)]
