"""What a model's own library does between a file and the model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs

from distcore.checkpoint.state.sources import Source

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
