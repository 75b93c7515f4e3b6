"""What a model's own library does between a file and the model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from distcore.checkpoint.state.sources import Source, whole
from distcore.checkpoint.translation import views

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
    def reshaped(source: Source, shape: Sequence[int]) -> Source:
        """Return a view with another shape."""
        return views.reshaped(source, shape)

    @staticmethod
    def permuted(source: Source, order: Sequence[int]) -> Source:
        """Return a view with the dimensions in another order."""
        return views.permuted(source, order)

    @staticmethod
    def narrowed(source: Source, dim: int, start: int, length: int) -> Source:
        """Return a view of a range of one dimension."""
        return views.Narrowed(source, dim, start, length)

    @staticmethod
    def joined(parts: Sequence[Source], dim: int, dtype: str) -> Source:
        """Return a view of tensors end to end."""
        return views.Joined(parts, dim, dtype)
