"""Reading Keras's weights: an HDF5 file, shards with an index, or the file within a ``.keras`` archive.

h5py only lists the arrays and says where they lie. A key is a path in the file, with dots for slashes.
"""

import contextlib
import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from distcore.checkpoint.store.documents import MAX_DOCUMENT_BYTES
from distcore.checkpoint.store.folder import Folder
from distcore.checkpoint.store.formats.streams import ZIP_MAGIC, Archive, Window, library
from distcore.checkpoint.store.header import DTYPES, HeaderEntry, checked_dtype, checked_shape
from distcore.checkpoint.store.huggingface import read_index
from distcore.checkpoint.store.problems import Invalid, Unsupported, brief, error_context
from distcore.checkpoint.store.reader import Fill, Piece, Pieces, Reader, TensorInfo
from distcore.checkpoint.store.slices import Box, full_box

MAGIC = b"\x89HDF\r\n\x1a\n"
WEIGHTS = "model.weights.h5"
"""Within an archive, or the folder that Keras writes in its place."""
INDEX_SUFFIX = ".weights.json"

_HEAP_OBJECT = struct.Struct("<H6xQ")
_BUILT_IN_FILTERS = (1, 2, 3)
"""Gzip, shuffling and a checksum. For any other, HDF5 would look for a plugin."""


class KerasReader(Reader):
    """Whole tensors in files without checksums."""

    format = "Keras"
    framework = "tensorflow"

    def __init__(self, folder: Folder, name: str) -> None:
        super().__init__(folder, folder.locate(name))
        self.meaning: dict[str, str] = {}
        """The name of each layer, by its key."""
        self._plain: dict[str, Piece] = {}
        self._encoded: dict[str, tuple[str, Any]] = {}
        index = read_index(folder, name, ".h5", lists=True) if name.endswith(".json") else {"": [name]}
        with contextlib.ExitStack() as self._opened:
            for shard in dict.fromkeys(shard for shards in index.values() for shard in shards):
                with error_context(folder.locate(shard)), _hdf5_errors():
                    self._add_file(shard)
            self._opened = self._opened.pop_all()

    def close(self) -> None:
        self._opened.close()
        super().close()

    def _add_file(self, name: str) -> None:
        h5py, window = library("h5py"), Window.of(self._folder, name)
        if window.take(0, 4) == ZIP_MAGIC:
            window = Archive(window).open(WEIGHTS)
        file = self._opened.enter_context(h5py.File(_Checked(window.file, window.start, window.size), "r"))
        links: list[tuple[bytes, int]] = []
        file.id.links.visit(lambda path, info: links.append((path, info.type)), info=True)
        for path, kind in links:
            key = path.decode().replace("/", ".")
            if kind != h5py.h5l.TYPE_HARD:
                raise _elsewhere(key)
            if isinstance(node := file[path], h5py.Dataset):
                self._add_array(key, node, window)
            elif key.endswith(".vars") and (layer := _text(node, "name")):
                self.meaning[key.removesuffix(".vars")] = layer

    def _add_array(self, key: str, dataset: Any, window: Window) -> None:
        layout = dataset.id.get_create_plist()
        if dataset.is_virtual or layout.get_external_count():
            raise _elsewhere(key)
        if any(layout.get_filter(n)[0] not in _BUILT_IN_FILTERS for n in range(layout.get_nfilters())):
            raise Unsupported(f"{brief(key)} is compressed by a plugin. Save it again with Keras")
        if dataset.dtype.kind in "OSU" or dataset.shape is None:
            self.skipped[key] = "text"
            return
        is_bfloat16 = dataset.dtype.str == "|V2" and _text(dataset, "dtype") == "bfloat16"
        dtype = "bfloat16" if is_bfloat16 else checked_dtype(dataset.dtype.name, key)
        info = TensorInfo(checked_shape(list(dataset.shape), key), dtype)
        self.tensors[self._claim(key)] = info
        offset, size = dataset.id.get_offset(), dataset.id.get_storage_size()
        chunks = math.prod(-(-n // each) for n, each in zip(info.shape, dataset.chunks or (), strict=False))
        if info.nbytes and (not size or (dataset.chunks and dataset.id.get_num_chunks() < chunks)):
            raise Invalid(f"{brief(key)} was not written whole")
        is_standard = is_bfloat16 or dataset.id.get_type() == library("h5py").h5t.py_create(DTYPES[dtype])
        if offset is not None and is_standard and size == info.nbytes:
            entry = HeaderEntry(key, dtype, info.shape, window.part(offset, size).start)
            self._plain[key] = window.file, entry, full_box(info.shape)
        else:
            self._encoded[key] = window.file.path, dataset

    def _locate(self, key: str, box: Box) -> Fill:
        if key in self._plain:
            return Pieces([self._plain[key]], box)

        def fill(out: np.ndarray) -> None:
            where, dataset = self._encoded[key]
            with error_context(where), _hdf5_errors():
                found = np.asarray(dataset[box])
            out[...] = found.view(DTYPES["bfloat16"]) if found.dtype.kind == "V" else found

        return fill


class _Checked(Window):
    """HDF5 never returns from a damaged heap of strings, so each is looked at before HDF5 gets it."""

    def read(self, size: int | None = -1) -> bytes:
        start, data = self.tell(), super().read(size)
        if data.startswith(b"GCOL"):
            length = int.from_bytes(self.take(start + 8, 8), "little")
            heap, position = self.take(start, min(length, MAX_DOCUMENT_BYTES)), _HEAP_OBJECT.size
            while position + _HEAP_OBJECT.size <= len(heap):
                index, room = _HEAP_OBJECT.unpack_from(heap, position)
                # The size of the free space, which has index 0, includes its header.
                position += _HEAP_OBJECT.size + room + -room % 8 if index else room or length
            if not position <= length == len(heap):
                raise Invalid("the names in it are broken")
        return data


def _text(node: Any, name: str) -> str | None:
    """Return an attribute if it is one string. Reading one of a damaged type would crash HDF5."""
    if name not in node.attrs:
        return None
    attribute = node.attrs.get_id(name)
    is_text = isinstance(attribute.get_type(), library("h5py").h5t.TypeStringID) and attribute.shape == ()
    return text if is_text and isinstance(text := node.attrs[name], str) else None


def _elsewhere(key: str) -> Unsupported:
    return Unsupported(
        f"{brief(key)} is a link to data elsewhere, which is never followed. Save it again with Keras"
    )


@contextlib.contextmanager
def _hdf5_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError) as error:
        raise Invalid(f"it is not a complete HDF5 file ({str(error)[:200]!r})") from None
