"""JSON from files that cannot be trusted, and plain Python values as JSON."""

import base64
import collections
import json
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from distcore.checkpoint.store.problems import Invalid, brief

T = TypeVar("T")

MAX_DOCUMENT_BYTES = 64 << 20
MAX_DEPTH = 128
MAX_VALUE_DEPTH = 32
"""Of a plain value. Each level may take three in JSON."""
MAX_COUNT = 1 << 56
MAX_INTEGER_BITS = 1 << 16

_EXACT_INTEGERS = range(-(1 << 63), 1 << 64)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_KIND_NAMES: dict[type, str] = {dict: "an object", list: "an array", str: "a string"}


def dumps(document: Any) -> bytes:
    """Return the canonical text of a document."""
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def parse(text: bytes) -> dict[str, Any]:
    """Read a JSON object, within the limits on size and nesting."""
    if len(text) > MAX_DOCUMENT_BYTES:
        raise Invalid(f"it is larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
    _check_depth(text)
    try:
        document = json.loads(text.decode(), object_pairs_hook=_unique, parse_constant=_refuse_constant)
    except ValueError as error:
        raise Invalid(f"it is not valid JSON ({error})") from None
    return expect(document, dict, "the document")


def expect(value: Any, kind: type[T], what: str) -> T:
    """Return a part of a document, if it is of the right kind."""
    if type(value) is not kind:
        raise Invalid(f"{what} is {brief(value)}, not {_KIND_NAMES[kind]}")
    return value


def is_text(value: Any) -> bool:
    """Whether a value is a string that UTF-8 can hold."""
    return isinstance(value, str) and (value.isascii() or value.encode(errors="replace").decode() == value)


def count(value: Any, what: str, low: int = 0, high: int = MAX_COUNT) -> int:
    """Return a part of a document, if it is a whole number in a range that includes its ends."""
    if type(value) is not int or not low <= value <= high:
        raise Invalid(f"{what} is {brief(value)}, not a whole number from {low} to {high}")
    return value


def repeated(names: Iterable[str]) -> str | None:
    """Return a name that occurs twice, if there is one."""
    return next((name for name, times in collections.Counter(names).items() if times > 1), None)


def _check_depth(text: bytes) -> None:
    """Refuse deep nesting before the parser recurses into it."""
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    depth, quoted = 0, False
    for start in range(0, len(marks), 1 << 20):
        codes = np.frombuffer(marks[start : start + (1 << 20)], np.uint8)
        in_string = np.logical_xor.accumulate(codes == ord('"')) ^ quoted
        brackets = codes[~in_string & (codes != ord('"'))]
        levels = depth + np.cumsum(np.where((brackets == ord("[")) | (brackets == ord("{")), 1, -1))
        if levels.max(initial=0) > MAX_DEPTH:
            raise Invalid(f"it is nested more than {MAX_DEPTH} levels deep")
        depth, quoted = levels[-1] if len(levels) else depth, in_string[-1]


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        raise Invalid(f"the name {brief(repeated(name for name, _ in pairs))} appears twice in one object")
    return members


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def encode_value(value: Any, depth: int = 0) -> Any:
    """Return a copy of a stored value as JSON. What JSON lacks becomes an object with a ``$`` name."""
    if depth > MAX_VALUE_DEPTH:
        raise Invalid(f"it is nested more than {MAX_VALUE_DEPTH} levels deep")
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        if value.bit_length() > MAX_INTEGER_BITS:
            raise Invalid(f"it holds an integer of more than {MAX_INTEGER_BITS} bits")
        return int(value) if int(value) in _EXACT_INTEGERS else {"$int": f"{value:x}"}
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"$float": repr(float(value))}
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, list | tuple):
        items = [encode_value(item, depth + 1) for item in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if not isinstance(value, dict):
        raise Invalid(f"it holds a {type(value).__name__}, which is not a plain value")
    if all(isinstance(name, str) and not name.startswith("$") for name in value):
        return {name: encode_value(item, depth + 1) for name, item in value.items()}
    return {"$dict": [[encode_value(part, depth + 1) for part in pair] for pair in value.items()]}


def decode_value(document: Any) -> Any:
    """Undo `encode_value`."""
    if type(document) is list:
        return [decode_value(item) for item in document]
    if type(document) is not dict:
        return document
    if not any(name.startswith("$") for name in document):
        return {name: decode_value(item) for name, item in document.items()}
    try:
        ((tag, content),) = document.items()
        kind, decode = _TAGS[tag]
        return decode(expect(content, kind, f"the content of {tag}"))
    except (KeyError, TypeError, ValueError):
        raise Invalid(f"{brief(document)} is not a plain value") from None


def _integer(text: str) -> int:
    if len(text.lstrip("-")) > MAX_INTEGER_BITS // 4:
        raise ValueError("too long")
    return int(text, 16)


_TAGS: dict[str, tuple[type, Callable[[Any], Any]]] = {
    "$int": (str, _integer),
    "$float": (str, float),
    "$bytes": (str, lambda text: base64.b64decode(text, validate=True)),
    "$tuple": (list, lambda items: tuple(decode_value(items))),
    "$dict": (list, lambda pairs: dict(decode_value(pairs))),
}
