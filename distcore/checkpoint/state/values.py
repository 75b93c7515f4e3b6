"""Python's own values in terms of the few types that the store keeps. Loading builds no others."""

import collections
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from distcore.checkpoint.store import DTYPES
from distcore.errors import ArgumentError
from distcore.tensors.totals import TotalNumber, unmarked

MAX_DEPTH = 16
TAG = "@"
"""A dict whose one key starts with this stands for a value of another type."""

_STORED = (type(None), bool, int, float, str, bytes)
_MAPPINGS: dict[str, Any] = {"counter": collections.Counter, "ordered_dict": collections.OrderedDict}
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)


def join(*parts: object) -> str:
    """Return a dotted name, to which empty parts add nothing."""
    return ".".join([text for part in parts if (text := str(part))])


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether this holds nothing but numbers, text and the like, in Python's own containers."""
    if type(value) in _STORED or isinstance(value, pathlib.PurePath | TotalNumber):
        return True
    if isinstance(value, np.generic):
        return depth > 0
    if depth > MAX_DEPTH:
        return False
    if type(value) in (dict, *_MAPPINGS.values()):
        return all(is_plain(part, depth + 1) for item in value.items() for part in item)
    return type(value) is complex or (
        type(value) in _SEQUENCES and all(is_plain(x, depth + 1) for x in value)
    )


def encode(value: Any, other: Callable[[str, Any], Any], path: str = "", depth: int = 0) -> Any:
    """Return what the store keeps of a value. `other` encodes what is not plain, given its dotted path."""
    if type(value := unmarked(value)) in _STORED:
        return value
    if depth > MAX_DEPTH:
        raise ArgumentError(f"it is more than {MAX_DEPTH} levels deep, or contains itself. Flatten it")

    def inner(key: object, child: Any) -> Any:
        return child if type(child) in _STORED else encode(child, other, join(path, key), depth + 1)

    if isinstance(value, np.generic) and value.dtype.name in DTYPES:
        return {"@number": [value.dtype.name, value.tobytes()]}
    if isinstance(value, complex):
        return {"@complex": [value.real, value.imag]}
    if isinstance(value, pathlib.PurePath):
        return {"@path": str(value)}
    if isinstance(value, Mapping):
        tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind)), None)
        if tag is None and all(type(key) in _STORED and not str(key).startswith(TAG) for key in value):
            return {key: inner(key, child) for key, child in value.items()}
        flat = [part for key, child in value.items() for part in (inner(key, key), inner(key, child))]
        return {TAG + (tag or "dict"): flat}
    if isinstance(value, set | frozenset):  # Sorted, since their order differs between processes.
        members = [inner(i, x) for i, x in enumerate(sorted(value, key=repr))]
        return {"@set" if isinstance(value, set) else "@frozenset": members}
    if not isinstance(value, _SEQUENCES):
        return other(path, value)
    children = [inner(i, x) for i, x in enumerate(value)]
    if isinstance(value, collections.deque):
        return {"@deque": [value.maxlen, *children]}
    return children if isinstance(value, list) else tuple(children)


def decode(data: Any, other: Callable[[str, Any], Any]) -> Any:
    """Undo `encode`. `other` gets each unknown tag and its content. Bad data raises `ValueError`."""
    if isinstance(data, list | tuple):
        return type(data)(decode(each, other) for each in data)
    if not isinstance(data, dict):
        return data
    if not any(isinstance(key, str) and key.startswith(TAG) for key in data):
        return {key: decode(each, other) for key, each in data.items()}
    ((tag, content),) = data.items()
    if tag not in _DECODERS:
        return other(tag, content)
    content = decode(content, other)
    try:
        return _DECODERS[tag](content)
    except (TypeError, LookupError, OverflowError) as error:
        raise ValueError(f"{tag} has the wrong content: {error}") from None


def _dict(flat: list[Any]) -> dict[Any, Any]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def _number(content: list[Any]) -> np.generic:
    (number,) = np.frombuffer(content[1], DTYPES[content[0]])
    return number


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "@number": _number,
    "@complex": lambda parts: complex(*parts),
    "@path": pathlib.Path,
    "@dict": _dict,
    "@counter": lambda flat: collections.Counter(_dict(flat)),
    "@ordered_dict": lambda flat: collections.OrderedDict(_dict(flat)),
    "@deque": lambda content: collections.deque(content[1:], content[0]),
    "@set": set,
    "@frozenset": frozenset,
}
