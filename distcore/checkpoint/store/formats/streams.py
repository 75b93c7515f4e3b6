"""Ranges of a folder's files as streams, for libraries that read one, and the members of zip archives."""

import importlib
import io
import struct
import zipfile
import zlib
from types import ModuleType
from typing import Any

from distcore.checkpoint.store.datafile import PAGE_BYTES, DataFile
from distcore.checkpoint.store.documents import MAX_DOCUMENT_BYTES
from distcore.checkpoint.store.folder import Folder
from distcore.checkpoint.store.problems import Invalid, Unsupported, brief

ZIP_MAGIC = b"PK\x03\x04"

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ZIP_ERRORS = (zipfile.BadZipFile, struct.error, ValueError, OSError, RuntimeError, OverflowError)


def library(name: str) -> ModuleType:
    """Import the library that decodes a format."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unsupported(f"that needs {name} ({error}). Install it with `pip install {name}`") from None


class Window(io.RawIOBase):
    """A range of a file."""

    def __init__(self, file: DataFile, start: int, size: int) -> None:
        self.file, self.start, self.size = file, start, size
        self._position = 0

    @classmethod
    def of(cls, folder: Folder, name: str) -> "Window":
        """Return all of a file."""
        file = DataFile(folder, name, has_header=False)
        return cls(file, 0, file.size)

    def part(self, start: int, size: int) -> "Window":
        """Return a range within this one."""
        if start < 0 or size < 0 or start + size > self.size:
            raise Invalid(f"it is truncated: it refers to bytes {start} to {start + size} of {self.size}")
        return Window(self.file, self.start + start, size)

    def take(self, start: int, size: int) -> bytes:
        """Return up to `size` bytes."""
        return self.file.take(self.start + start, self.start + min(start + size, self.size), PAGE_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        data = self.take(self._position, self.size if size is None or size < 0 else size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)


class Archive:
    """A zip archive, whose large members are read where they lie."""

    def __init__(self, window: Window) -> None:
        self._window = window
        try:
            self.members = {info.filename: info for info in zipfile.ZipFile(window).infolist()}
        except _ZIP_ERRORS as error:
            raise Invalid(
                f"it is a zip archive that is incomplete or broken ({str(error)[:200]!r})"
            ) from None

    def read(self, name: str) -> bytes:
        """Return a small member."""
        if self._info(name).file_size > MAX_DOCUMENT_BYTES:
            raise Invalid(f"{brief(name)} is larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
        self.verify(name)
        return self.open(name).read()

    def open(self, name: str) -> Window:
        """Return the range that a member takes."""
        info = self._info(name)
        if info.compress_type != zipfile.ZIP_STORED or info.flag_bits & 1:
            raise Unsupported(
                f"{brief(name)} in it is compressed or encrypted, so the file was zipped again after it was "
                "saved. Unzip it, or give the original"
            )
        header = self._window.part(info.header_offset, _LOCAL_HEADER.size)
        magic, *lengths = _LOCAL_HEADER.unpack(header.read())
        if magic != ZIP_MAGIC:
            raise Invalid(f"{brief(name)} is not where the archive's directory says")
        return self._window.part(info.header_offset + header.size + sum(lengths), info.file_size)

    def verify(self, name: str) -> bool:
        """Compare a member with its checksum, and return whether it has one. PyTorch can leave it out."""
        member, recorded, found = self.open(name), self.members[name].CRC, 0
        chunks = member.file.chunks(member.start, member.start + member.size, PAGE_BYTES)
        for chunk in chunks if recorded else ():
            found = zlib.crc32(chunk, found)
        if found != recorded:
            raise Invalid(f"{brief(name)} does not match its checksum")
        return bool(recorded)

    def _info(self, name: str) -> zipfile.ZipInfo:
        if name not in self.members:
            raise Invalid(f"it lacks {brief(name)}")
        return self.members[name]
