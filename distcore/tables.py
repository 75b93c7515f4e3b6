"""Text in aligned columns."""

from collections.abc import Sequence

_WIDEST_COLUMN = 80
"""A longer cell pushes the rest of its own row to the right, and no other."""


def aligned(rows: Sequence[Sequence[str]], *, indent: int = 0, numbers: bool = False) -> list[str]:
    """Return rows as lines. With `numbers`, all columns but the first are aligned to the right."""
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    pad = str.rjust if numbers else str.ljust
    lines = ("  ".join([row[0].ljust(widths[0]), *map(pad, row[1:], widths[1:])]) for row in rows)
    return [" " * indent + line.rstrip() for line in lines]
