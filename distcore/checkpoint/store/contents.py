"""What goes into a checkpoint, and what is known about it afterwards."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from distcore.checkpoint.store.header import stored_bytes
from distcore.checkpoint.store.slices import Box, Slices


def _to_shape(sizes: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(int, sizes))


@attrs.frozen(eq=False)
class TensorToSave:
    """A tensor of the whole job. All ranks describe it alike, also those that hold none of it."""

    shape: tuple[int, ...] = attrs.field(converter=_to_shape)
    dtype: str
    """A name in `DTYPES`."""
    slices: Slices
    fetch: Callable[[Box], np.ndarray]
    """Returns one of this rank's slices, without padding. It may be a view with any strides.

    It is called on the thread that asked for the save, at most once per slice and only for slices that this
    rank writes, so it must not communicate. Each array is dropped before the next is asked for.
    """
    meaning: Any = None
    """A plain value that the manifest keeps with the tensor."""


@attrs.frozen(eq=False)
class Contents:
    """Everything in a checkpoint. Each key names one thing, and all ranks give the same keys."""

    tensors: Mapping[str, TensorToSave] = attrs.field(factory=dict)
    aliases: Mapping[str, str] = attrs.field(factory=dict)
    """Further keys for tensors, such as tied weights, each mapped to a key of `tensors`."""
    values: Mapping[str, Any] = attrs.field(factory=dict)
    """Plain values (see `is_plain`). Rank 0's are stored."""
    per_rank: Mapping[str, Any] = attrs.field(factory=dict)
    """Small NumPy arrays or plain values of which each rank stores its own, such as random state."""
    meaning: Any = None
    """A plain value about the checkpoint as a whole. Rank 0's is stored."""


@attrs.frozen
class TensorInfo:
    """A stored tensor."""

    shape: tuple[int, ...]
    dtype: str
    meaning: Any = attrs.field(default=None, hash=False)
    """As it was saved. Tensors may share the object, and a file may put any plain value here."""
    slices: int = 1
    """The number of pieces in which it is stored."""

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor."""
        return stored_bytes(self.dtype, math.prod(self.shape))
