"""Showing what each rank passed, in a few lines whatever the size of the job or of the values."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from distcore.tables import aligned

MAX_ROWS = 8
REFUSED = "refused"
"""The option under which a rank that raised an error of its own shows it."""

_MAX_OPTIONS = 4
_CELL, _LINE, _ERROR = 60, 70, 300

Spelled = Mapping[str, Any]
"""See `Description.spelled_out`."""


class Row(NamedTuple):
    """Ranks that made one call from one line. The call is None for those past `MAX_ROWS` different ones."""

    ranks: Sequence[int]
    call: Spelled | None
    line: str


def report(rows: Sequence[Row], advice: str) -> str:
    """Return the message for calls that differ."""
    shown = [row for row in rows if row.call is not None][:MAX_ROWS]
    calls: list[Any] = [row.call for row in shown]
    made = [call for call in calls if REFUSED not in call["options"]]
    same_name = len({call["name"] for call in made}) == 1
    keys = dict.fromkeys(key for call in made for key in call["options"])
    differing = [
        key
        for key in keys
        if len({call["options"].get(key) for call in made if same_name or key in call["options"]}) > 1
    ][:_MAX_OPTIONS]
    place, aspect = _first_difference(made)
    subjects = [*aspect, *differing] if same_name else ["operation"]
    columns = {
        "ranks": [_clip(_spans(row.ranks), _CELL) for row in shown],
        "call": [c["name"] for c in calls],
    }
    if any(call["values"] for call in calls):
        columns["value"] = _clipped([_value(call["values"], place) for call in calls])
    for key in differing:
        columns[key] = _clipped([call["options"].get(key, "-") for call in calls])
    columns["line"] = [_clip_start(row.line, _LINE) or "-" for row in shown]
    lines = [f"Ranks disagree on {'the ' + ' and the '.join(subjects) if subjects else 'a call'}:"]
    lines += aligned([list(columns), *zip(*columns.values(), strict=True)], indent=4)
    if rest := sum(len(row.ranks) for row in rows) - sum(len(row.ranks) for row in shown):
        lines.append(f"    and {rest} more rank{'s' * (rest > 1)}")
    for row, call in zip(shown, calls, strict=True):
        if error := call["options"].get(REFUSED):
            lines.append(f"Rank {_clip(_spans(row.ranks), _CELL)} raised {_clip(error, _ERROR)}")
    return "\n".join([*map(_printable, lines), advice])


def _first_difference(calls: Sequence[Spelled]) -> tuple[int, list[str]]:
    """Return the first place at which the nests differ, and in what."""
    for place, entries in enumerate(itertools.zip_longest(*(call["values"] for call in calls))):
        if any(entry != entries[0] for entry in entries):
            if None in entries or len({(path, not shape) for path, _, shape in entries}) > 1:
                return place, ["structure"]
            _, dtypes, shapes = map(set, zip(*entries, strict=True))
            return place, [name for name, seen in (("shape", shapes), ("dtype", dtypes)) if len(seen) > 1]
    return 0, []


def _value(values: Sequence[Sequence[str]], place: int) -> str:
    if place >= len(values):
        return f"nothing after {values[-1][0] or 'the first'}" if values else "-"
    path, rest, shape = values[place]
    dtype, space, remark = rest.partition(" ")
    return f"{path}{': ' if path else ''}{dtype}{shape}{space}{remark}"


def _spans(ranks: Sequence[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    ends = ([rank for _, rank in run] for _, run in runs)
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in ends)


def _clipped(cells: Sequence[str]) -> list[str]:
    """Shorten a column's cells around the first character in which they differ."""
    characters = zip(*(cell for cell in cells if cell != "-"), strict=False)
    start = sum(1 for _ in itertools.takewhile(lambda same: len(set(same)) == 1, characters)) - _CELL // 2
    if start <= 0 or max(map(len, cells)) <= _CELL:
        return [_clip(cell, _CELL) for cell in cells]
    return [cell if cell == "-" else _clip(f"...{cell[start:]}", _CELL) for cell in cells]


def _clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _clip_start(text: str, most: int) -> str:
    return text if len(text) <= most else f"...{text[3 - most :]}"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
