"""Checks against mistakes with sharded tensors that would otherwise give a wrong result and no error."""

from collections.abc import Sequence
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
