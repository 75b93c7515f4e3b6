"""Noticing that all ranks read the same examples, although random changes make their batches differ.

The ranks' shares of a dataset can have equal labels too, if those are constant, sorted or periodic, or if
each rank shuffles a share of sorted data with the same seed. So equal labels count only if they follow no
pattern, and only if nothing that the dataset holds differs between ranks.
"""

import inspect
import itertools
import os
import zlib
from collections.abc import Sequence
from typing import Any

import attrs
import keras
import numpy as np
import tensorflow as tf

from distcore.allreduce import Peers
from distcore.backend.copies import checksum
from distcore_tensorflow import _private
from distcore_tensorflow.models.replicas import gather

_ENOUGH = 4
"""How many unforeseeable labels ranks must have in common."""
_REMEMBERED = 4096
_SAMPLED = 1 << 16
"""How many elements of a large array are compared."""
_MODULUS = 1 << 62


@attrs.define
class _Field:
    """One tensor of each batch, followed through an epoch."""

    batches: int = 0
    """The sum of a checksum of each batch."""
    rows: int = 0
    """The sum of a checksum of each row."""
    surprises: int = 0
    """How often a run of equal rows was not what had followed the run before it last time."""
    successors: dict[Any, Any] = attrs.Factory(dict)

    def add(self, tensor: tf.Tensor, digests: np.ndarray) -> None:
        self.batches = (self.batches + checksum([digests])) % _MODULUS
        self.rows = (self.rows + int(digests.sum())) % _MODULUS
        if self.surprises >= _ENOUGH or len(self.successors) >= _REMEMBERED:
            return
        runs = [(value, len(list(run))) for value, run in itertools.groupby(digests.tolist())]
        is_first = not self.successors
        is_measured = tensor.dtype.is_floating and len(runs) == len(digests) and not is_first
        for before, run in itertools.pairwise(runs[1:-1]):  # A batch may cut the first and the last.
            # Floats that keep being new, such as the targets of a regression, follow no pattern either.
            self.surprises += self.successors.get(before, None if is_measured else run) != run
            self.successors[before] = run


class Repeats:
    """The evidence from one epoch or evaluation. All ranks call each method together."""

    def __init__(self, peers: Peers, lengths: Sequence[int]) -> None:
        """`lengths` are those of the arrays and lists that the dataset holds alike on all ranks."""
        self._peers = peers
        self._lengths = lengths
        self._fields: list[_Field] = []
        self._sizes: list[int] = []
        self._are_in_step = True

    def add(self, tensors: Sequence[tf.Tensor], digests: Sequence[np.ndarray]) -> None:
        """Take in a batch, given a checksum of each row of each of its tensors."""
        self._fields += [_Field() for _ in tensors[len(self._fields) :]]
        for field, tensor, rows in zip(self._fields, tensors, digests, strict=False):
            field.add(tensor, rows)
        self._sizes += [len(rows) for rows in digests[:1]]

    def are_evident(self) -> bool:
        """Whether the ranks have had the same labels batch after batch. Once they have not, this is free."""
        if not self._are_in_step:
            return False
        alike = self._alike([(field.batches, field.surprises) for field in self._fields])
        self._are_in_step = bool(alike)
        return any(surprises >= _ENOUGH for surprises in alike)

    def were_evident(self) -> bool:
        """Whether they have had the same labels in any order of batches, or each all the labels."""
        read, batch = sum(self._sizes), max(self._sizes, default=0)
        is_all = any(0 <= length - read < batch < read for length in self._lengths)
        evidence = [(field.batches, field.surprises >= _ENOUGH) for field in self._fields]
        evidence += [(field.rows, is_all and bool(field.successors)) for field in self._fields]
        return any(self._alike(evidence))

    def _alike(self, pairs: Sequence[tuple[int, int]]) -> list[int]:
        """Return the least second number of each pair whose first is the same on all ranks."""
        table = np.array(gather(self._peers, [0, 0, *map(int, itertools.chain(*pairs))]))
        table = table.reshape(self._peers.size, -1, 2)[:, 1:]
        return table[:, (table[:, :, 0] == table[0, :, 0]).all(0), 1].min(0).tolist()


def held_by(data: Any) -> tuple[int, list[int]] | None:
    """Return a checksum of the numbers, arrays and file names that an input holds, and their lengths.

    Return None for a dataset that says that it is a share.
    """
    if isinstance(data, tf.data.Dataset):
        parts = _private.parts_of_dataset(data)
        if any("Shard" in type(part).__name__ for part in parts):
            return None
        slices = [tensor for part in parts for tensor in _private.slices_in(part) or ()]
        values = [tensor.numpy() for tensor in slices if tensor.dtype not in (tf.variant, tf.resource)]
    elif inspect.isgenerator(data):
        values = list(inspect.getgeneratorlocals(data).values())
    else:
        values = list(vars(data).values()) if isinstance(data, keras.utils.PyDataset) else []
    arrays = [array for array in map(_as_array, values) if array is not None]
    # An index of a rank's own examples is as long as its share, and each rank may have shuffled it.
    examples = [array for array in arrays if not _is_an_index(array)]
    digest = zlib.crc32(repr([array.shape for array in arrays]).encode())
    for array in examples:
        sample = array.flat[:: array.size // _SAMPLED + 1]
        digest = zlib.crc32(repr(sample.tolist()).encode(), digest)
    return digest, [len(array) for array in examples if array.ndim]


def _as_array(value: Any) -> np.ndarray | None:
    if isinstance(value, list | tuple):
        is_plain = all(
            isinstance(each, str | bytes | int | float | np.generic | os.PathLike) for each in value
        )
        if not is_plain:
            return np.array(len(value))
        return np.array([each if isinstance(each, int | np.integer) else str(each) for each in value])
    if isinstance(value, np.ndarray | np.generic | int | str | range) or hasattr(value, "to_numpy"):
        return np.asarray(value)
    return None


def _is_an_index(array: np.ndarray) -> bool:
    return array.ndim == 1 and array.dtype.kind in "iu" and (np.sort(array) == np.arange(len(array))).all()
