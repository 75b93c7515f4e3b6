"""What checkpoints ask of storage, which is nothing that an object store cannot do."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from distcore.checkpoint.store.cache import Cache
from distcore.errors import CheckpointError

T = TypeVar("T")
R = TypeVar("R")

Bytes = bytes | memoryview

STAGED = ".tmp"
"""Added to a file's name until it is complete, where the storage cannot hide an unfinished file."""

PART_BYTES = 8 << 20
"""Of an upload's parts and of a ranged read, in an object store. S3's guidelines suggest 8 to 16 MB."""
TRANSFERS = 8
"""How many of those are under way at a time."""

_MAX_REQUESTS = 32
_FEW_LOCAL_REQUESTS = 8


class ConflictError(CheckpointError):
    """Another job writes to the same place."""


class Stat(NamedTuple):
    """What the storage knows of a file."""

    size: int
    modified: float
    """In seconds since 1970, by the storage's clock."""
    version: Any
    """Changes when the file is replaced."""


class Folder(ABC):
    """A flat set of files, each written once from start to end and read by ranges.

    Methods may be called from several threads, and raise `CheckpointError` naming the file.
    """

    remote = False
    """Whether it is in an object store, where each request takes long and may take effect late."""
    cache: Cache
    """Of a remote folder: where readers keep what they will read again."""

    @abstractmethod
    def locate(self, name: str = "") -> str:
        """Return the full path or URL of a file, or of the folder."""

    @abstractmethod
    def child(self, name: str) -> "Folder":
        """Return a folder inside this one."""

    @abstractmethod
    def split(self) -> tuple["Folder", str]:
        """Return the folder that holds this one, and this one's name. A root gives itself and ""."""

    @abstractmethod
    def names(self) -> list[str]:
        """List the files and folders in this one. If it does not exist, there are none."""

    @abstractmethod
    def stat(self, name: str) -> Stat | None:
        """Describe a file, or return None if there is no such file."""

    def stats(self, names: Sequence[str]) -> list[Stat | None]:
        """Describe many files at once."""
        return self.map(self.stat, names)

    def size(self, name: str) -> int | None:
        """Return the length of a file, or None if there is no such file."""
        found = self.stat(name)
        return None if found is None else found.size

    def is_link(self) -> bool:
        """Whether the folder is a symbolic link, so that its files belong somewhere else."""
        return False

    @abstractmethod
    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        """Fill a buffer from a file. A missing or short file is a `DamagedError`."""

    def read_range(self, name: str, offset: int, length: int) -> memoryview:
        """Like `read_into`, but return the bytes, which saves a copy where they come from the network."""
        buffer = memoryview(bytearray(length))
        self.read_into(name, offset, buffer)
        return buffer

    @abstractmethod
    def read(self, name: str, limit: int) -> bytes | None:
        """Return up to `limit` bytes from the start of a file as it is now, or None if there is none."""

    @abstractmethod
    def put(self, name: str, chunks: Iterable[Bytes], *, durable: bool = True, size: int = 0) -> None:
        """Create or replace a file, and its folder. Readers see all of the new file or none of it.

        Each chunk is consumed, on the calling thread, before the next is asked for. A durable file survives
        a power cut once this returns. After a crash, an unfinished file may remain as `name` plus `STAGED`.
        A file of more than 78 GiB needs a bound on its `size`, by which an object store sizes its parts.
        """

    @abstractmethod
    def put_if(self, name: str, chunks: Iterable[Bytes], previous: Stat | None, *, staging: str) -> None:
        """Put a small, durable file, or raise `ConflictError` if the present one is not `previous`.

        The condition is checked after the last chunk is taken. Where files are staged, the name is `staging`
        plus `STAGED`, and removing that file stops the put.
        """

    @abstractmethod
    def delete(self, name: str, *, durable: bool = False) -> None:
        """Remove a file, if it exists."""

    def delete_all(self, names: Sequence[str]) -> None:
        """Remove many files at once, in any order."""
        self.map(self.delete, names)

    def delete_if_empty(self) -> None:  # noqa: B027
        """Remove the folder itself, unless something is in it."""

    def close(self) -> None:  # noqa: B027
        """Release what reading keeps open, in this folder and in its children."""

    def map(self, request: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Make a request to this storage for each item, many at a time."""
        is_quick = not self.remote and len(items) <= _FEW_LOCAL_REQUESTS
        return in_parallel(request, items, 1 if is_quick else _MAX_REQUESTS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def in_parallel(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Return `work` of each item. After an error no more is begun, and the earliest item's error is raised.

    `concurrent.futures` refuses work once the main thread has ended, when a background save may still run.
    """
    if threads == 1 or len(items) <= 1:
        return [work(item) for item in items]
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    positions = iter(range(len(items)))

    def run() -> None:
        while not errors and (position := next(positions, None)) is not None:
            try:
                results[position] = work(items[position])
            except BaseException as error:
                errors[position] = error

    helpers = []
    for _ in range(min(threads, len(items)) - 1):
        helper = threading.Thread(target=run, name="distcore-storage")
        try:
            helper.start()
        except RuntimeError:  # Python 3.12 starts no thread at exit. Those that run do all the work.
            break
        helpers.append(helper)
    run()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[min(errors)]
    return results
