"""What one call of `torch.save` wrote, as a zip archive or as the stream of pickles that PyTorch 1.5 had."""

import io
import math
import struct
from typing import Any

import attrs
import numpy as np

from distcore.checkpoint.store.documents import MAX_DOCUMENT_BYTES
from distcore.checkpoint.store.formats import pickles
from distcore.checkpoint.store.formats.streams import ZIP_MAGIC, Archive, Window
from distcore.checkpoint.store.formats.torch_objects import Builder, PickledStorage, Tensor, storage_of
from distcore.checkpoint.store.header import DTYPES, HeaderEntry
from distcore.checkpoint.store.problems import Invalid, Unsupported, brief
from distcore.checkpoint.store.reader import Piece
from distcore.checkpoint.store.slices import Box, shape_of

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_LENGTH = struct.Struct("<q")
_SMALL_BYTES = 1 << 22
_BIG_ENDIAN = "it was saved on a big-endian machine. Load it with PyTorch and save it again"


def is_stream(start: bytes) -> bool:
    """Whether a file that starts like this has the older layout."""
    return start[:1] == b"\x80" and _MAGIC_NUMBER.to_bytes(10, "little") in start[:32]


class TorchFile:
    """The saved object, in `Builder`'s terms, and the data of its tensors."""

    def __init__(self, window: Window) -> None:
        self._window, self._file = window, window.file
        self.path = window.file.path
        self._data: dict[str, Window] = {}
        self._archive: Archive | None = None
        self.root = self._unzip() if window.take(0, 4) == ZIP_MAGIC else self._unstream()

    @property
    def has_checksums(self) -> bool:
        return self._archive is not None and any(info.CRC for info in self._archive.members.values())

    def locate(self, tensor: Tensor) -> int:
        """Return where in the file a tensor starts, once all of it is known to be there."""
        storage = tensor.storage
        if storage.key not in self._data and self._archive:
            self._data[storage.key] = self._archive.open(f"{self._prefix}data/{storage.key}")
        if storage.key not in self._data or self._data[storage.key].size < storage.nbytes:
            raise Invalid(f"the data of the storage {brief(storage.key)} is missing or too short")
        return self._data[storage.key].start + tensor.offset * DTYPES[tensor.dtype].itemsize

    def piece(self, tensor: Tensor, stored: Box) -> Piece | None:
        """Return a tensor as a plain array that holds a box of another, unless it is a view of some kind."""
        start, shape = self.locate(tensor), tensor.shape
        in_order = (n == 1 or tensor.strides[d] == math.prod(shape[d + 1 :]) for d, n in enumerate(shape))
        if not all(in_order) or tensor.is_conjugated or tensor.is_negated:
            return None
        return self._file, HeaderEntry("", tensor.dtype, shape, start), stored

    def read(self, tensor: Tensor, box: Box, out: np.ndarray) -> None:
        """Copy a box of a tensor, which is not empty."""
        is_changed = tensor.is_conjugated or tensor.is_negated
        target = np.empty(out.shape, DTYPES[tensor.dtype]) if is_changed else out
        skipped = sum(cut.start * stride for cut, stride in zip(box, tensor.strides, strict=True))
        part = attrs.evolve(tensor, shape=shape_of(box))
        self._copy(part, self.locate(tensor) + skipped * DTYPES[tensor.dtype].itemsize, target)
        if is_changed:
            target = np.conj(target) if tensor.is_conjugated else target
            out[...] = -target if tensor.is_negated else target

    def verify(self) -> None:
        """Compare the data with its checksums, if the file has any."""
        if self._archive:
            for name in self._archive.members:
                self._archive.verify(name)

    def _copy(self, tensor: Tensor, start: int, out: np.ndarray) -> None:
        """Read a view with any strides, as a box of a plain array if it is one."""
        dtype = DTYPES[tensor.dtype]
        dims = sorted((d for d, size in enumerate(out.shape) if size > 1), key=lambda d: -tensor.strides[d])
        out = out.transpose([*dims, *(d for d in range(out.ndim) if d not in dims)])
        out = out[(..., *[0] * (out.ndim - len(dims)), None)]
        strides = [*(tensor.strides[d] for d in dims), 1]
        nested = list(zip(strides, strides[1:], out.shape[1:], strict=False))
        if all(inner and outer % inner == 0 and outer // inner >= size for outer, inner, size in nested):
            shape = (len(out), *(outer // inner for outer, inner, _ in nested))
            self._file.read(HeaderEntry("", tensor.dtype, shape, start), out)
        elif tensor.span * dtype.itemsize <= _SMALL_BYTES:
            data = self._file.take(start, start + tensor.span * dtype.itemsize)
            out[...] = np.ndarray(out.shape, dtype, data, 0, [each * dtype.itemsize for each in strides])
        else:
            half = len(out) // 2
            for first, part in (0, out[:half]), (half, out[half:]):
                smaller = attrs.evolve(tensor, shape=part.shape, strides=tuple(strides))
                self._copy(smaller, start + first * strides[0] * dtype.itemsize, part)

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
