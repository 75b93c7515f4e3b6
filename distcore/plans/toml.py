"""Reading and writing the TOML of a plan file."""

import json
import re
from collections.abc import Mapping
from typing import Any

from distcore.errors import PlanError
from distcore.reading import TomlReader

_BARE_KEY = r"[A-Za-z0-9_-]+"

read = TomlReader(
    noun="plan",
    error=PlanError,
    max_bytes=1 << 20,
    if_empty="For data parallelism, write [mesh] and below it data = -1.",
    if_deep="Put patterns in quotes.",
    hints=(
        (r"""^[^"'=#]*[*?/][^"'=]*=""", 'Put the pattern in quotes, as in "*.mlp.up" = { out = "model" }.'),
        (r"""(=|=\s*\[|,)\s*([A-Za-z_]\w*|-)\s*([,\]}#]|$)""", 'Put names in quotes, as in out = "model".'),
    ),
).read


def write(document: Mapping[str, Any]) -> str:
    """Return plain values followed by tables of them as TOML."""
    blocks = [_pairs({key: value for key, value in document.items() if not isinstance(value, dict)})]
    blocks += [[f"[{key}]", *_pairs(value)] for key, value in document.items() if isinstance(value, dict)]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines) + "\n"


def _pairs(table: Mapping[str, Any]) -> list[str]:
    keys = (key if re.fullmatch(_BARE_KEY, key) else _value(key) for key in table)
    return [f"{key} = {_value(value)}" for key, value in zip(keys, table.values(), strict=True)]


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_pairs(value))} }}" if value else "{}"
    # JSON and TOML spell integers, printable strings and lists of them alike.
    return json.dumps(value, ensure_ascii=False)
