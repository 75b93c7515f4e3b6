"""Zarr arrays in a folder or in an OCDBT database, as Orbax stores them.

TensorStore decodes copies in memory. Given a path, it would follow those in the files and reach servers
with credentials of its own.
"""

import contextlib
import functools
import json
import math
import urllib.parse
from collections.abc import Iterator
from typing import Any

import numpy as np

from distcore.checkpoint.store import documents
from distcore.checkpoint.store.documents import MAX_DOCUMENT_BYTES
from distcore.checkpoint.store.folder import Folder
from distcore.checkpoint.store.formats.streams import Window, library
from distcore.checkpoint.store.header import DTYPES, checked_dtype, checked_shape
from distcore.checkpoint.store.problems import DamagedError, Invalid, brief
from distcore.checkpoint.store.slices import Box, overlap, relative, view

MANIFEST = "manifest.ocdbt"
MAX_KEYS = 1 << 24
DOCUMENTS = {2: ".zarray", 3: "zarr.json"}
"""The file that describes an array, by the version of Zarr."""

_MAX_HEIGHT = 32
_MAX_COMPRESSION = 1 << 16
"""Zstandard reaches half of this on zeros."""
_MAX_UNWRITTEN_BYTES = 1 << 32
"""Of a chunk of zeros, which early versions of Orbax left out."""
_MAX_NODE_BYTES = 1 << 28


class Files:
    """Values by key, each in the file of that path."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._files: dict[str, Window] = {}
        self._absent: set[str] = set()
        """A chunk of zeros may have no file. An object store is asked only once."""

    def get(self, key: str, limit: int) -> bytes | None:
        """Return a value, which must not be larger than the limit, or None if there is none."""
        value = self._find(key)
        if not isinstance(value, Window):
            return value
        if value.size > limit:
            raise Invalid(f"{brief(key)} is larger than the {limit} bytes that it can need")
        return value.take(0, value.size)

    def size(self, key: str) -> int | None:
        """Return the length of a value, or None if there is none."""
        value = self._find(key)
        return len(value) if isinstance(value, bytes) else None if value is None else value.size

    def _find(self, key: str) -> Window | bytes | None:
        if key not in self._absent:
            with contextlib.suppress(DamagedError):
                return self._file(key)
            self._absent.add(key)
        return None

    def _file(self, path: str) -> Window:
        *above, name = parts = path.split("/")
        if any(part in ("", ".", "..") or "\\" in part or not part.isprintable() for part in parts):
            raise Invalid(f"the path {brief(path)} is outside the checkpoint's directory")
        if path not in self._files:
            folder = functools.reduce(lambda outer, inner: outer.child(inner), above, self._folder)
            self._files[path] = Window.of(folder, name)
        return self._files[path]


class Database(Files):
    """Values by key, in ranges of a few large files that a B+ tree lists."""

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self._values: dict[str, bytes | tuple[str, int, int]] = {}
        self._seen: set[tuple[str, int, int]] = set()
        manifest = self._file(MANIFEST).take(0, MAX_DOCUMENT_BYTES)
        with decoding(MANIFEST):
            root = _dump(MANIFEST, manifest, None)["versions"][-1]["root"]
            if "location" in root:
                self._add_node(root["location"], "", b"", 0)

    def check_files(self, rank: int, world_size: int) -> None:
        """Raise unless one rank's share of the files is there, and long enough."""
        ends: dict[str, int] = {}
        for path, start, size in (value for value in self._values.values() if isinstance(value, tuple)):
            ends[path] = max(ends.get(path, 0), start + size)
        for path in sorted(ends)[rank::world_size]:
            self._range(path, ends[path], 0)

    def _add_node(self, location: str, base: str, prefix: bytes, depth: int) -> None:
        """Paths and keys in a node go on from those of its parent."""
        base, place = _place_of(location, base)
        if depth > _MAX_HEIGHT or place in self._seen or len(self._values) > MAX_KEYS:
            raise Invalid(f"its index has a loop, or more than {MAX_KEYS} keys")
        self._seen.add(place)
        if place[2] > _MAX_NODE_BYTES:
            raise Invalid(f"a node of its index is larger than the limit of {_MAX_NODE_BYTES >> 20} MiB")
        data = self._range(*place).read()
        node = _dump("node", data, f"btreenode::node:0:{len(data)}")
        for entry in node["entries"]:
            if node["height"]:
                self._add_node(entry["location"], base, prefix + entry["subtree_common_prefix"], depth + 1)
            elif "inline_value" in entry:
                self._values[(prefix + entry["key"]).decode()] = entry["inline_value"]
            else:
                self._values[(prefix + entry["key"]).decode()] = _place_of(entry["indirect_value"], base)[1]

    def _find(self, key: str) -> Window | bytes | None:
        value = self._values.get(key)
        return self._range(*value) if isinstance(value, tuple) else value

    def _range(self, path: str, start: int, size: int) -> Window:
        window = self._file(path)
        if start + size > window.size:
            raise DamagedError(f"{window.file.path} is truncated: it ends before byte {start + size}.")
        return window.part(start, size)


class Array:
    """An array of Zarr version 2 or 3. Its chunks are compressed, so each is read whole."""

    def __init__(self, store: Files, name: str, version: int, is_dense: bool) -> None:
        """`is_dense` says that even a chunk of zeros was written, so that none may be missing."""
        self._store, self._name, self._version, self._is_dense = store, name, version, is_dense
        self._file = DOCUMENTS[version]
        text = store.get(f"{name}/{self._file}", 1 << 20)
        if text is None:
            raise Invalid(f"it lacks the array {brief(name)}")
        self._document = document = documents.parse(text)
        with decoding(name):
            self.shape = checked_shape(document["shape"], name)
            if version == 2:
                chunk, self._separator = document["chunks"], document.get("dimension_separator", ".")
            else:
                chunk = document["chunk_grid"]["configuration"]["chunk_shape"]
                encoding = document["chunk_key_encoding"]
                self._is_prefixed = encoding["name"] == "default"
                self._separator = encoding.get("configuration", {}).get("separator", "./"[self._is_prefixed])
            self.chunk = checked_shape(chunk, name)
            self.dtype = checked_dtype(self._open({}).dtype.name, name)
            self.chunks = math.prod(
                -(-size // each) for size, each in zip(self.shape, self.chunk, strict=True)
            )

    def check(self, box: Box) -> None:
        """Refuse a box whose chunks are missing or far too small, before memory is taken for it."""
        for position in self._positions(box) if self._is_dense else ():
            size = self._store.size(key := f"{self._name}/{self._key(position)}")
            if size is None or size * _MAX_COMPRESSION < self._chunk_bytes:
                raise Invalid(f"it lacks the chunk {brief(key)}")

    def read(self, box: Box, out: np.ndarray, kept: dict[Any, np.ndarray]) -> dict[Any, np.ndarray]:
        """Copy a box, with the chunks that the last read kept. Return those that the next may want."""
        unfinished = {}
        for position in self._positions(box):
            extents = zip(position, self.chunk, self.shape, strict=True)
            stored = tuple(slice(n * size, min((n + 1) * size, whole)) for n, size, whole in extents)
            common, chunk = overlap(box, stored), kept.get((self, position))
            target = view(out, relative(common, box))
            if chunk is None and (target.shape, target.dtype) == (self.chunk, DTYPES[self.dtype]):
                self._decode(position, target)
                continue
            chunk = self._decode(position) if chunk is None else chunk
            target[...] = view(chunk, relative(common, stored))
            if any(ours.stop < theirs.stop for ours, theirs in zip(common, stored, strict=True)):
                unfinished[self, position] = chunk
        return unfinished

    @property
    def _chunk_bytes(self) -> int:
        return math.prod(self.chunk) * DTYPES[self.dtype].itemsize

    def _positions(self, box: Box) -> Iterator[tuple[int, ...]]:
        firsts = [cut.start // size for cut, size in zip(box, self.chunk, strict=True)]
        counts = [-(-cut.stop // size) - n for cut, size, n in zip(box, self.chunk, firsts, strict=True)]
        for number in range(math.prod(counts)):  # `itertools.product` would list a forged size.
            yield tuple(map(int, np.add(firsts, np.unravel_index(number, counts)))) if counts else ()

    def _decode(self, position: tuple[int, ...], out: np.ndarray | None = None) -> np.ndarray:
        key = f"{self._name}/{self._key(position)}"
        data = self._store.get(key, 2 * self._chunk_bytes + (1 << 20))
        if data is None and self._is_dense:
            raise Invalid(f"it lacks the chunk {brief(key)}")
        if self._chunk_bytes > max(len(data or b"") * _MAX_COMPRESSION, _MAX_UNWRITTEN_BYTES):
            raise Invalid(f"the chunk {brief(key)} is too small for its shape")
        out = np.empty(self.chunk, DTYPES[self.dtype]) if out is None else out
        with decoding(key):
            stored = self._open({} if data is None else {self._key([0] * len(position)): data})
            library("tensorstore").array(out, copy=False, write=True).write(stored).result()
        return out

    def _key(self, position: Any) -> str:
        start = ["c"] if self._version == 3 and self._is_prefixed else []
        return self._separator.join([*start, *map(str, position)]) or "0"

    def _open(self, chunks: dict[str, bytes]) -> Any:
        """Return an array in memory that is one chunk of this one."""
        document = json.dumps(self._document | {"shape": self.chunk}).encode()
        driver = "zarr" if self._version == 2 else "zarr3"
        store = _in_memory(chunks | {self._file: document})
        return library("tensorstore").open({"driver": driver}, kvstore=store, read=True, open=True).result()


@contextlib.contextmanager
def decoding(what: str) -> Iterator[None]:
    """Turn TensorStore's errors, and those of a document with the wrong fields, into ours."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        reason = str(error).partition(" [")[0][:300]
        raise Invalid(f"{brief(what)} cannot be decoded ({reason!r})") from None


def _in_memory(values: dict[str, bytes]) -> Any:
    store = library("tensorstore").KvStore.open("memory://").result()
    for key, value in values.items():
        store[key] = value
    return store


def _dump(name: str, data: bytes, node: str | None) -> Any:
    return library("tensorstore").ocdbt.dump(_in_memory({name: data}), node).result()


def _place_of(location: str, base: str) -> tuple[str, tuple[str, int, int]]:
    """Return the base path for a node's children, and the path, start and size of its data."""
    _, further, name, start, size = map(urllib.parse.unquote, location.split(":"))
    return base + further, (base + further + name, int(start), int(size))
