"""Folders of a file system."""

import contextlib
import ctypes
import errno
import os
import stat
from collections.abc import Iterable, Iterator

from distcore.checkpoint.store.folder import STAGED, Bytes, ConflictError, Folder, Stat
from distcore.checkpoint.store.problems import DamagedError
from distcore.errors import CheckpointError

_SPARE_DESCRIPTORS = 128
"""Of the process's limit on open files, reading leaves this many to the rest of the program."""
_WRITEBACK_BYTES = 4 << 20
_SYNC_FILE_RANGE_WRITE = 2
_ABSENT = (FileNotFoundError, NotADirectoryError)
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV)

_start_writeback = getattr(ctypes.CDLL(None), "sync_file_range", None)
if _start_writeback is not None:
    _start_writeback.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)


class LocalFolder(Folder):
    """A directory of a POSIX file system, local or shared."""

    def __init__(self, path: str, opened: dict[str, int] | None = None) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))
        self._open = {} if opened is None else opened
        """The descriptors of the files that have been read, here or in a child, by path."""

    def locate(self, name: str = "") -> str:
        return os.path.join(self._path, name) if name else self._path

    def child(self, name: str) -> Folder:
        return LocalFolder(self.locate(name), self._open)

    def split(self) -> tuple[Folder, str]:
        parent, name = os.path.split(self._path)
        return LocalFolder(parent), name

    def is_link(self) -> bool:
        return os.path.islink(self._path)

    def names(self) -> list[str]:
        with self._explaining("list", ""), contextlib.suppress(*_ABSENT):
            return os.listdir(self._path)
        return []

    def stat(self, name: str) -> Stat | None:
        # Opening, unlike stat, makes NFS ask the server.
        with self._explaining("read", name), contextlib.suppress(*_ABSENT), self._opened(name) as file:
            found = os.fstat(file)
            return Stat(found.st_size, found.st_mtime, (found.st_size, found.st_mtime_ns))
        return None

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        with self._explaining("read", name), contextlib.suppress(*_ABSENT):
            if (file := self._open.get(path := self.locate(name))) is not None:
                return self._fill(name, file, offset, buffer)
            with self._opened(name) as file:
                # A file that stays open stays readable when a newer save removes it.
                if file + _SPARE_DESCRIPTORS < os.sysconf("SC_OPEN_MAX"):  # Descriptors are numbered from 0.
                    kept = os.dup(file)
                    if self._open.setdefault(path, kept) != kept:
                        os.close(kept)
                return self._fill(name, file, offset, buffer)
        raise DamagedError(f"{path} is missing.")

    def read(self, name: str, limit: int) -> bytes | None:
        with self._explaining("read", name), contextlib.suppress(*_ABSENT), self._opened(name) as file:
            data = bytearray(min(limit, os.fstat(file).st_size))
            self._fill(name, file, 0, memoryview(data))
            return bytes(data)
        return None

    def put(self, name: str, chunks: Iterable[Bytes], *, durable: bool = True, size: int = 0) -> None:
        self._put(name, chunks, durable, name)

    def put_if(self, name: str, chunks: Iterable[Bytes], previous: Stat | None, *, staging: str) -> None:
        def checked() -> Iterator[Bytes]:
            yield from chunks
            if self.stat(name) != previous:
                raise ConflictError(f"Another job has written {self.locate(name)} meanwhile.")

        self._put(name, checked(), True, staging)

    def _put(self, name: str, chunks: Iterable[Bytes], durable: bool, staging: str) -> None:
        staged = self.locate(staging + STAGED)
        with self._explaining("write", name):
            _make_directories(self._path)
            file = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o666)
            try:
                try:
                    _stream(file, chunks)
                    if durable:
                        os.fsync(file)
                finally:
                    os.close(file)
                self._rename(staged, name)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.unlink(staged)
                raise
            if durable:
                _sync_directory(self._path)

    def delete(self, name: str, *, durable: bool = False) -> None:
        with self._explaining("remove", name), contextlib.suppress(*_ABSENT):
            os.unlink(self.locate(name))
            if durable:
                _sync_directory(self._path)

    def delete_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self._path)

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def _rename(self, staged: str, name: str) -> None:
        try:
            os.replace(staged, self.locate(name))
        except OSError as error:
            if error.errno not in _NO_RENAME:
                raise
            raise CheckpointError(
                f"Could not rename a file in {self._path}: {error.strerror}. A save needs that to commit. If "
                "this is a mounted bucket, give its s3://, gs:// or az:// URL; otherwise save elsewhere."
            ) from error

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[int]:
        # Without O_NONBLOCK, a named pipe in a file's place would wait for a writer for ever.
        file = os.open(self.locate(name), os.O_RDONLY | os.O_NONBLOCK)
        try:
            if not stat.S_ISREG(os.fstat(file).st_mode):
                raise FileNotFoundError
            yield file
        finally:
            os.close(file)

    def _fill(self, name: str, file: int, offset: int, buffer: memoryview) -> None:
        while len(buffer):
            count = os.preadv(file, [buffer], offset)
            if not count:
                raise DamagedError(f"{self.locate(name)} is truncated: it ends before byte {offset + 1}.")
            offset, buffer = offset + count, buffer[count:]

    @contextlib.contextmanager
    def _explaining(self, action: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            remedy = " Free some space, or keep fewer checkpoints." if full else ""
            raise CheckpointError(
                f"Could not {action} {self.locate(name)}: {error.strerror or error}.{remedy}"
            ) from error


def _stream(file: int, chunks: Iterable[Bytes]) -> None:
    """Write chunks, keeping the disk busy meanwhile, which otherwise idles until the final fsync."""
    written = started = 0
    for chunk in chunks:
        rest = memoryview(chunk)
        written += len(rest)
        while len(rest):
            rest = rest[os.write(file, rest) :]
        if _start_writeback and written - started >= _WRITEBACK_BYTES:
            stop = written - written % _WRITEBACK_BYTES
            _start_writeback(file, started, stop - started, _SYNC_FILE_RANGE_WRITE)
            started = stop


def _make_directories(path: str) -> None:
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        _make_directories(parent)
        os.makedirs(path, exist_ok=True)
        _sync_directory(parent)


def _sync_directory(path: str) -> None:
    try:
        directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
    except OSError as error:
        # Some network file systems cannot sync a directory, and a parent may be closed to reading.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise
