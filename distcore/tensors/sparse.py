"""A sparse tensor, whichever framework's."""

from typing import Any, NamedTuple


class Entries(NamedTuple):
    """Rows that are added into zeros. An index may repeat."""

    indices: Any
    """Integers of shape [entries, sparse dimensions]."""
    values: Any
    """Of shape [entries, *dense dimensions]."""
    shape: tuple[Any, ...]
    """Of the dense tensor."""
