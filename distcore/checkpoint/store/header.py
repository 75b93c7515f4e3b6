"""The header of a safetensors file."""

import functools
import importlib
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from distcore.checkpoint.store import documents
from distcore.checkpoint.store.documents import MAX_COUNT, MAX_DOCUMENT_BYTES, expect
from distcore.checkpoint.store.problems import Invalid, Unsupported, brief
from distcore.tensors.buffers import ALIGNMENT

_CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "complex64": "C64",
}
_PACKED_CODES = {"float4_e2m1fn": "F4", "float6_e2m3fn": "F6_E2M3", "float6_e3m2fn": "F6_E3M2"}
_ALL_CODES = _CODES | _PACKED_CODES
_NAMES = {code: name for name, code in _ALL_CODES.items()}
_LENGTH = struct.Struct("<Q")


@functools.cache
def _dtype(name: str) -> np.dtype[Any]:
    # ml_dtypes takes most of a second to import, and most checkpoints do without it.
    is_extra = _ALL_CODES[name].startswith(("BF", "F8", "F6_", "F4"))
    return np.dtype(getattr(importlib.import_module("ml_dtypes"), name) if is_extra else name)


class _Dtypes(Mapping[str, np.dtype[Any]]):
    def __getitem__(self, name: str) -> np.dtype[Any]:
        return _dtype(name)

    def __contains__(self, name: object) -> bool:
        return name in _CODES

    def __iter__(self) -> Iterator[str]:
        return iter(_CODES)

    def __len__(self) -> int:
        return len(_CODES)


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str:
    """Return a dtype's name, on which NumPy spends microseconds."""
    return dtype.name


DTYPES = _Dtypes()
"""Every dtype that a checkpoint holds, by name. Those of `PACKED_BITS` can be looked up too."""
PACKED_BITS = {name: int(code[1]) for name, code in _PACKED_CODES.items()}
"""The dtypes of which a safetensors file packs several elements into a byte. In memory each takes one."""
METADATA = "__metadata__"
MAX_DIMENSIONS = 32


class HeaderEntry(NamedTuple):
    """One array in a file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0
    """From the start of the file, once that is known."""
    strides: tuple[int, ...] | None = None
    """In elements, for a view in another library's file. By default the array is contiguous."""

    @property
    def nbytes(self) -> int:
        return stored_bytes(self.dtype, math.prod(self.shape))


def stored_bytes(dtype: str, elements: int) -> int:
    """Return the room that so many elements take in a file."""
    return (
        -(-elements * PACKED_BITS[dtype] // 8) if dtype in PACKED_BITS else elements * DTYPES[dtype].itemsize
    )


def alignment_order(entry: HeaderEntry) -> int:
    """Sort by this, and every array in a file starts at a multiple of its element's size."""
    return -DTYPES[entry.dtype].itemsize


def checked_shape(value: Any, what: str) -> tuple[int, ...]:
    """Return the shape that a document gives, if an array could have it."""
    if type(value) is list and len(value) <= MAX_DIMENSIONS:
        elements = 1
        for size in value:
            if type(size) is not int or size < 0:
                break
            elements *= size or 1
        else:
            if elements <= MAX_COUNT:
                return tuple(value)
    raise Invalid(
        f"the shape of {brief(what)} is {brief(value)}, not up to {MAX_DIMENSIONS} sizes "
        f"with at most 2**56 elements in all"
    )


def checked_dtype(name: str, key: str) -> str:
    """Return a tensor's dtype, if a checkpoint can hold it."""
    if name == "float4_e2m1fn_x2":  # PyTorch's pairs of 4-bit floats
        return "uint8"
    if name not in DTYPES:
        raise Unsupported(f"{brief(key)} has the dtype {brief(name)}. Save it as one of: {', '.join(DTYPES)}")
    return name


def encode(entries: Iterable[HeaderEntry], metadata: Mapping[str, str], boundary: int = ALIGNMENT) -> bytes:
    """Return the start of a file in which these arrays follow, in order, from a multiple of `boundary`."""
    document: dict[str, Any] = {METADATA: dict(metadata)}
    start = 0
    for entry in entries:
        stop = start + entry.nbytes
        document[entry.name] = {
            "dtype": _ALL_CODES[entry.dtype],
            "shape": entry.shape,
            "data_offsets": (start, stop),
        }
        start = stop
    text = documents.dumps(document)
    text += b" " * (-(_LENGTH.size + len(text)) % boundary)
    if len(text) > MAX_DOCUMENT_BYTES:
        raise Invalid(f"its header would be larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
    return _LENGTH.pack(len(text)) + text


def decode(read: Callable[[int, int], bytes], size: int) -> tuple[dict[str, HeaderEntry], dict[str, str]]:
    """Return the arrays and metadata of a file of `size` bytes, given a function from a range to bytes."""
    if size < _LENGTH.size:
        raise Invalid(f"it has only {size} bytes")
    (length,) = _LENGTH.unpack(read(0, _LENGTH.size))
    base = _LENGTH.size + length
    if _LENGTH.pack(length) == b"version ":
        raise Invalid("it is a Git LFS pointer. Fetch the weights with `git lfs pull`")
    if length > MAX_DOCUMENT_BYTES or base > size:
        raise Invalid(
            f"it has {size} bytes and claims a header of {length} (limit: {MAX_DOCUMENT_BYTES >> 20} MiB)"
        )
    document = documents.parse(read(_LENGTH.size, base))
    noted = document.pop(METADATA, None)
    metadata = {} if noted is None else expect(noted, dict, METADATA)
    for text in (*document, *metadata, *metadata.values()):
        if not documents.is_text(text):
            raise Invalid(f"its header has {brief(text)} in the place of text")
    entries, spans = {}, []
    for name, fields in document.items():
        entries[name], stop = _entry(name, fields, base)
        spans.append((entries[name].offset, stop, name))
    position = base
    for start, stop, name in sorted(spans):
        if start != position:
            raise Invalid(
                f"{brief(name)} {'overlaps' if start < position else 'leaves a gap after'} other data"
            )
        position = stop
    if position != size:
        state = "truncated" if size < position else "too long"
        raise Invalid(f"it is {state}: its header describes {position} bytes and it has {size}")
    return entries, metadata


def _entry(name: str, fields: Any, base: int) -> tuple[HeaderEntry, int]:
    if type(fields) is not dict:
        raise Invalid(f"{brief(name)} is {brief(fields)}, not a tensor")
    code, span = fields.get("dtype"), fields.get("data_offsets")
    if type(code) is not str or code not in _NAMES:
        raise Invalid(f"the dtype of {brief(name)} is {brief(code)}, not one of {', '.join(_NAMES)}")
    shape = checked_shape(fields.get("shape"), name)
    if math.prod(shape) * PACKED_BITS.get(_NAMES[code], 8) % 8:
        raise Invalid(f"{brief(name)} ends within a byte")
    nbytes = stored_bytes(_NAMES[code], math.prod(shape))
    if not (type(span) is list and span and type(span[0]) is int and span == [span[0], span[0] + nbytes]):
        raise Invalid(f"{brief(name)} needs {nbytes} bytes, but its offsets are {brief(span)}")
    return HeaderEntry(name, _NAMES[code], shape, base + span[0]), base + span[0] + nbytes
