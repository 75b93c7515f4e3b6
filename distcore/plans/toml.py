"""Reading and writing the TOML of a plan file."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from distcore.errors import PlanError
from distcore.sharding.checks import brief

MAX_BYTES = 1 << 20
MAX_NESTING = 16

_BARE_KEY = r"[A-Za-z0-9_-]+"
# Closing quotes are optional, so that one pass is enough however the text ends.
_STRING_OR_COMMENT = (
    r'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?|'
    r"'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#.*"
)
_HINTS = (
    (r"^\s*```", "Remove the Markdown fence."),
    (r"[\u2018\u2019\u201c\u201d]", "Replace the curly quotes with straight ones."),
    (r"[\u2013\u2212]", "Replace the dash with a plain minus sign."),
    (r"[\u00a0\u200b\u202f\u3000\ufeff]", "Replace the special space with a plain one."),
    (r"""^[^"'=#]*[*?/][^"'=]*=""", 'Put the pattern in quotes, as in "*.mlp.up" = { out = "model" }.'),
    (r"""(=|=\s*\[|,)\s*([A-Za-z_]\w*|-)\s*([,\]}#]|$)""", 'Put names in quotes, as in out = "model".'),
    (r"""[\w"']\s*:""", "Write = between a key and its value."),
    (r"\{[^}]*$", "A table in braces must be closed on the same line."),
)


def read(path: str) -> dict[str, Any]:
    """Return the contents of a TOML file, whatever its line endings and Unicode encoding."""
    import tomllib

    text = _text_of(path)
    if not text.strip():  # More likely the remains of a failed command than a wish for the defaults.
        raise PlanError("The file is empty. For data parallelism, write [mesh] and below it data = -1.")
    _check_nesting(text)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise PlanError(f"This is not valid TOML: {str(error)[:300]}.{_advice(text, str(error))}") from None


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


def _text_of(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise PlanError("There is no such plan file. Check the path.") from None
    except IsADirectoryError:
        raise PlanError("This is a directory. Give the path of a plan file, such as plan.toml.") from None
    except (OSError, ValueError) as error:
        raise PlanError(f"The plan file cannot be read: {getattr(error, 'strerror', error)}.") from None
    if len(data) > MAX_BYTES:
        raise PlanError(f"A plan file has at most {MAX_BYTES} bytes, and this has more. Is it a plan?")
    encoding = json.detect_encoding(data)
    try:
        return re.sub(r"\r+\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PlanError(f"Line {line} is not {encoding.upper()} text. Save the plan as UTF-8.") from None


def _check_nesting(text: str) -> None:
    """Refuse what would overflow the parser's stack, or take it quadratic time."""
    bare = re.sub(_STRING_OR_COMMENT, "", text)
    depths = itertools.accumulate(1 if mark in "[{" else -1 for mark in re.findall(r"[\[\]{}]", bare))
    dots = (key.count(".") for key in re.split(r"[\n=,]", bare))
    if max(itertools.chain(depths, dots)) > MAX_NESTING:
        raise PlanError(f"Keys, tables and lists nest at most {MAX_NESTING} deep. Put patterns in quotes.")
    if word := re.search(r"\b\w{256}", bare):
        raise PlanError(f"{brief(word[0])} is too long: a number or a bare key has at most 255 characters.")


def _advice(text: str, complaint: str) -> str:
    """Return the line that the parser complains of, and the likely remedy."""
    number = re.search(r"\(at line (\d+), column \d+\)$", complaint)
    line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
    if complaint.startswith("Cannot"):
        hint = "Give each key and each table once."
    else:
        hint = next((hint for sign, hint in _HINTS if re.search(sign, line[:200])), "")
    return f" The line is {brief(line.strip(' '))}. {hint}".rstrip()
