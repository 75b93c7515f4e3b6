"""What a backend needs to load and write the weight files of a model's own library."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from distcore.checkpoint.state.sources import Joined, Narrowed, Rearranged, Source, Squeezed, whole

__all__ = ["Origin", "Source", "Translator"]

Tensors: TypeAlias = Mapping[str, Source]
"""By their names within one model."""


@attrs.frozen
class Origin:
    """The files that are being loaded."""

    path: str
    format: str
    """As `Reader.format` gives it."""
    config: Mapping[str, Any] | None
    """Their ``config.json``, if they are a folder's weights as `save_pretrained` names them."""


class Translator(ABC):
    """Renames and rearranges tensors for one model. It reads no data and must not communicate."""

    @abstractmethod
    def from_files(self, tensors: Tensors, origin: Origin) -> Tensors:
        """Return saved tensors as the model has them. Those that it lacks stay, unless they are obsolete."""

    def is_optional(self, name: str) -> bool:
        """Whether the library lets its files lack this tensor."""
        return False

    def to_files(self, tensors: Tensors) -> Tensors:
        """Return the model's tensors as the library would write them to a Hugging Face folder."""
        return tensors

    def documents(self, dtype: str | None) -> Mapping[str, bytes]:
        """Return the other files of such a folder, by name. `dtype` is set if the weights are converted."""
        return {}

    @staticmethod
    def read(source: Source) -> np.ndarray:
        """Return all of a tensor. Call this only from the `read` of a source that is computed from others."""
        return whole(source)

    @staticmethod
    def narrowed(source: Source, dim: int, start: int, length: int) -> Source:
        """Return a view of a range of one dimension."""
        return Narrowed(source, dim, start, length)

    @staticmethod
    def joined(parts: Sequence[Source], dim: int, dtype: str) -> Source:
        """Return a view of tensors end to end."""
        return Joined(parts, dim, dtype)

    @staticmethod
    def permuted(source: Source, order: Sequence[int]) -> Source:
        """Return a source with its dimensions in another order."""
        labels = tuple(map(str, range(len(order))))
        return Rearranged(
            source, labels, tuple(source.shape[d] for d in order), tuple(labels[d] for d in order)
        )

    @staticmethod
    def reshaped(source: Source, shape: Sequence[int]) -> Source:
        """Return a source with the same elements, in row-major order, in another shape."""
        old, new = (tuple(size for size in each if size != 1) for each in (source.shape, shape))
        if old != new and 0 not in new:
            # Merge dimensions, then split them, in the smallest groups with the same elements on both sides.
            ends = sorted(set(np.cumprod(old).tolist()) & set(np.cumprod(new).tolist()))
            merged = tuple(end // start for start, end in zip([1, *ends], ends, strict=False))
            before, between, after = (
                tuple(map(str, np.searchsorted(ends, np.cumprod(sizes)))) for sizes in (old, merged, new)
            )
            source = Rearranged(
                Rearranged(Squeezed(source, old), before, merged, between), between, new, after
            )
        return Squeezed(source, tuple(shape))
