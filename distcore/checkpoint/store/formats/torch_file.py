"""What one call of `torch.save` wrote, as a zip archive or as the stream of pickles that PyTorch 1.5 had."""

import io
import struct
from typing import Any

from distcore.checkpoint.store.documents import MAX_DOCUMENT_BYTES
from distcore.checkpoint.store.formats import pickles
from distcore.checkpoint.store.formats.streams import ZIP_MAGIC, Archive, Window
from distcore.checkpoint.store.formats.torch_objects import Builder, PickledStorage, Tensor, storage_of
from distcore.checkpoint.store.header import DTYPES, HeaderEntry
from distcore.checkpoint.store.problems import Invalid, Unsupported, brief
from distcore.checkpoint.store.reader import Piece
from distcore.checkpoint.store.slices import Box

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_LENGTH = struct.Struct("<q")
_BIG_ENDIAN = "it was saved on a big-endian machine. Load it with PyTorch and save it again"


def is_stream(start: bytes) -> bool:
    """Whether a file that starts like this has the older layout."""
    return start[:1] == b"\x80" and _MAGIC_NUMBER.to_bytes(10, "little") in start[:32]


class TorchFile:
    """The saved object, in `Builder`'s terms, and the data of its tensors."""

    def __init__(self, window: Window) -> None:
        self._window, self.path, self.start = window, window.file.path, window.start
        self._data: dict[str, Window] = {}
        self._archive: Archive | None = None
        self.root = self._unzip() if window.take(0, 4) == ZIP_MAGIC else self._unstream()

    def piece(self, tensor: Tensor, stored: Box) -> Piece:
        """Return a tensor as the stored array that holds a box of another."""
        storage = tensor.storage
        if storage.key not in self._data and self._archive:
            self._data[storage.key] = self._archive.open(f"{self._prefix}data/{storage.key}")
        if storage.key not in self._data or self._data[storage.key].size < storage.nbytes:
            raise Invalid(f"the data of the storage {brief(storage.key)} is missing or too short")
        start = self._data[storage.key].start + tensor.offset * DTYPES[tensor.dtype].itemsize
        return self._window.file, HeaderEntry("", tensor.dtype, tensor.shape, start, tensor.strides), stored

    def verify(self, tensor: Tensor) -> bool:
        """Compare a tensor's whole storage with its checksum, and return whether it has one."""
        return self._archive is not None and self._archive.verify(f"{self._prefix}data/{tensor.storage.key}")

    def _unzip(self) -> Any:
        archive = self._archive = Archive(self._window)
        names = [name for name in archive.members if name.partition("/")[2] == "data.pkl"]
        if len(names) != 1:
            raise Unsupported(
                "it is a zip archive, but no checkpoint. Unzip it, and give the checkpoint in it"
            )
        prefix = self._prefix = names[0].removesuffix("data.pkl")
        if f"{prefix}constants.pkl" in archive.members:
            raise Unsupported("it is a TorchScript program, which is code. Save its state_dict() instead")
        if f"{prefix}byteorder" in archive.members and archive.read(f"{prefix}byteorder") != b"little":
            raise Unsupported(_BIG_ENDIAN)
        data = archive.read(names[0])
        return Builder(len(data)).build(pickles.parse(io.BytesIO(data), storage_of))

    def _unstream(self) -> Any:
        """Nothing says where the pickles end, so more and more of the file is tried."""
        storages: dict[str, PickledStorage] = {}

        def note(identifier: Any) -> PickledStorage:
            storage = storage_of(identifier)
            return storages.setdefault(storage.key, storage)

        for limit in (1 << 18, 1 << 22, MAX_DOCUMENT_BYTES):
            stream = io.BytesIO(self._window.take(0, limit))
            try:
                magic, _, system, root, order = (pickles.parse(stream, note) for _ in range(5))
                break
            except Invalid:
                if limit >= min(self._window.size, MAX_DOCUMENT_BYTES):
                    raise
        if magic != _MAGIC_NUMBER or type(system) is not dict or type(order) is not list:
            raise Invalid("it does not start as torch.save's files do")
        if not system.get("little_endian"):
            raise Unsupported(_BIG_ENDIAN)
        position = stream.tell()
        for key in order:
            if type(key) is not str or key not in storages:
                raise Invalid(f"it lists the storage {brief(key)}, which no tensor has")
            self._data[key] = self._window.part(position + _LENGTH.size, storages[key].nbytes)
            position += _LENGTH.size + storages[key].nbytes
        return Builder(stream.tell()).build(root)
