"""Python's own values in terms of the few types that the store keeps. Loading builds no others."""

import collections
import copy
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from distcore.checkpoint.store.header import DTYPES
from distcore.errors import ArgumentError, CheckpointError
from distcore.tensors.totals import RowCount

MAX_DEPTH = 16
TAG = "@"
"""A dict whose one key starts with this stands for a value of another type."""

_STORED = (type(None), bool, int, float, str, bytes)
_MAPPINGS: dict[str, Any] = {"counter": collections.Counter, "ordered_dict": collections.OrderedDict}
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
FACTORIES: dict[str, Any] = {each.__name__: each for each in (int, float, str, list, dict, set)} | {"": None}
"""Those of a defaultdict that a load can give it back."""


def join(*parts: object) -> str:
    """Return a dotted name, to which empty parts add nothing."""
    return ".".join([text for part in parts if (text := str(part))])


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether this holds nothing but numbers, text and the like, in Python's own containers."""
    if type(value) in _STORED or isinstance(value, pathlib.PurePath | RowCount):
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


def is_leaf(value: Any) -> bool:
    """Whether a value is kept under one key: all that is plain, but a dict of names."""
    is_record = type(value) is dict and bool(value) and all(type(key) is str for key in value)
    return not is_record and is_plain(value)


def copied(value: Any, depth: int = 0) -> Any:
    """Return a value in new containers, which hold the same tensors and other objects."""
    if depth > MAX_DEPTH or not isinstance(value, dict | list | set | collections.deque):
        return tuple(copied(each, depth + 1) for each in value) if type(value) is tuple else value
    result: Any = copy.copy(value)
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            result[key] = copied(value[key], depth + 1)
    return result


def factory_name(mapping: Any) -> str:
    """Return a defaultdict's key in `FACTORIES`, or "other"."""
    return next((name for name, each in FACTORIES.items() if each is mapping.default_factory), "other")


def is_named_tuple(value: Any) -> bool:
    """Whether this is one."""
    return isinstance(value, tuple) and hasattr(value, "_fields") and hasattr(value, "_make")


def named_tuple(name: str, fields: Sequence[Any]) -> type[tuple[Any, ...]] | None:
    """Return the latest class of that name and those fields that the program has defined."""
    classes = tuple.__subclasses__()
    for each in classes:
        classes += type.__subclasses__(each)
    found = (x for x in reversed(classes) if x.__qualname__ == name)
    return next((x for x in found if getattr(x, "_fields", None) == tuple(fields)), None)


def encode(value: Any, other: Callable[[str, Any], Any], path: str = "", depth: int = 0) -> Any:
    """Return what the store keeps of a value. `other` encodes what is not plain, given its dotted path."""
    if isinstance(value, RowCount):
        return int(value)
    if type(value) in _STORED:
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
        has_factory = isinstance(value, collections.defaultdict) and factory_name(value) in FACTORIES
        if (
            tag is None
            and not has_factory
            and all(type(key) in _STORED and not str(key).startswith(TAG) for key in value)
        ):
            return {key: inner(key, child) for key, child in value.items()}
        flat = [part for key, child in value.items() for part in (inner(key, key), inner(key, child))]
        if has_factory:
            return {"@defaultdict": [factory_name(value), *flat]}
        return {TAG + (tag or "dict"): flat}
    if isinstance(value, set | frozenset):  # Sorted, since their order differs between processes.
        members = [inner(i, x) for i, x in enumerate(sorted(value, key=repr))]
        return {"@set" if isinstance(value, set) else "@frozenset": members}
    if not isinstance(value, _SEQUENCES):
        return other(path, value)
    children = [inner(i, x) for i, x in enumerate(value)]
    if isinstance(value, collections.deque):
        return {"@deque": [value.maxlen, *children]}
    if is_named_tuple(value):
        return {"@named_tuple": [type(value).__qualname__, list(getattr(value, "_fields", ())), *children]}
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


def _named_tuple(content: list[Any]) -> tuple[Any, ...]:
    name, fields, *children = content
    if len(fields) != len(children):
        raise TypeError("the fields do not match")
    if (found := named_tuple(name, fields)) is None:
        raise CheckpointError(
            f"The checkpoint holds a named tuple {name!r:.100} with the fields {fields!r:.200}, and the "
            "program has no such class. Define or import it before the load."
        )
    return tuple.__new__(found, children)


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "@number": _number,
    "@complex": lambda parts: complex(*parts),
    "@path": pathlib.Path,
    "@dict": _dict,
    "@counter": lambda flat: collections.Counter(_dict(flat)),
    "@ordered_dict": lambda flat: collections.OrderedDict(_dict(flat)),
    "@defaultdict": lambda content: collections.defaultdict(FACTORIES[content[0]], _dict(content[1:])),
    "@named_tuple": _named_tuple,
    "@deque": lambda content: collections.deque(content[1:], content[0]),
    "@set": set,
    "@frozenset": frozenset,
}
