"""What a backend needs to load and write the weight files of a model's own library."""

from distcore.checkpoint.state.sources import Source
from distcore.checkpoint.translation.translator import Origin, Translator

__all__ = ["Origin", "Source", "Translator"]
