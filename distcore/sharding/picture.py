"""Drawings of which device holds which part of a tensor."""

import html
from collections.abc import Callable, Sequence

import attrs
import numpy as np

_MAX_ROWS = 16
_MAX_COLUMNS = 8
_MAX_HOLDERS = 4
_GAP = ("...",)

Cell = tuple[str, ...]
"""The lines of text in one box."""


@attrs.frozen(repr=False)
class Picture:
    """A grid with one box per distinct shard. It prints as text and shows as a table in a notebook."""

    title: str
    rows: tuple[tuple[Cell, ...], ...]

    def __repr__(self) -> str:
        columns = zip(*self.rows, strict=True)
        widths = [max(len(line) for cell in column for line in cell) for column in columns]
        rule = "+" + "+".join("-" * (width + 2) for width in widths) + "+"
        lines = [self.title, rule]
        for row in self.rows:
            for level in range(max(map(len, row))):
                texts = [cell[level] if level < len(cell) else "" for cell in row]
                lines.append("| " + " | ".join(map(str.ljust, texts, widths)) + " |")
            lines.append(rule)
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        body = ""
        for down, row in enumerate(self.rows):
            # Steps of the golden angle keep neighbouring boxes apart in hue.
            boxes = (_box(cell, (down * len(row) + across) * 137 % 360) for across, cell in enumerate(row))
            body += f"<tr>{''.join(boxes)}</tr>"
        caption = f"<caption><code>{html.escape(self.title)}</code></caption>"
        return f'<table style="border-collapse:collapse">{caption}{body}</table>'


def draw(title: str, parts: Sequence[int], holders: np.ndarray, name_part: Callable[[int], str]) -> Picture:
    """Draw a tensor's shards. The last split dimension but dimension 0 runs across, the others down.

    Args:
        parts: The number of parts of each dimension.
        holders: A row of device ids for each shard.
        name_part: Returns the label of a device's shard.
    """
    width = next((count for count in reversed(parts[1:]) if count > 1), 1)

    def cell(row: int | None, column: int | None) -> Cell:
        if row is None or column is None:
            return _GAP
        devices = holders[row * width + column].tolist()
        return _name_devices(devices), name_part(devices[0])

    columns = _shown(width, _MAX_COLUMNS)
    rows = _shown(len(holders) // width, _MAX_ROWS)
    return Picture(title, tuple(tuple(cell(row, column) for column in columns) for row in rows))


def _shown(count: int, limit: int) -> Sequence[int | None]:
    """Return the positions to draw, with ``None`` where some are left out."""
    return range(count) if count <= limit else [*range(limit - 2), None, count - 1]


def _name_devices(devices: list[int]) -> str:
    if len(devices) == 1:
        return f"device {devices[0]}"
    more = f" and {len(devices) - _MAX_HOLDERS} more" if len(devices) > _MAX_HOLDERS else ""
    return f"devices {', '.join(map(str, devices[:_MAX_HOLDERS]))}{more}"


def _box(cell: Cell, hue: int) -> str:
    colour = "" if cell == _GAP else f";background:hsl({hue},60%,88%);color:#000"
    text = "<br/>".join(map(html.escape, cell))
    return f'<td style="border:1px solid #888;padding:6px 10px;text-align:center{colour}">{text}</td>'
