"""Folders in S3, Google Cloud Storage and Azure Blob Storage, through obstore."""

import contextlib
import datetime
import functools
import itertools
import os
import queue
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import obstore
from obstore import exceptions

from distcore.checkpoint.store.cache import Cache
from distcore.checkpoint.store.folder import (
    PART_BYTES,
    TRANSFERS,
    Bytes,
    ConflictError,
    Folder,
    Stat,
)
from distcore.checkpoint.store.problems import DamagedError
from distcore.errors import CheckpointError

RETRIES: Any = {"backoff": {"base": 3}, "max_retries": 15, "retry_timeout": datetime.timedelta(minutes=2)}
"""obstore retries 408, 429, 5xx and broken connections, with exponential backoff and jitter."""

_MAX_PARTS = 10_000
_SETTINGS = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
"""How the environment variables that configure each kind of store begin."""


class CloudFolder(Folder):
    """The objects of a bucket whose keys are a prefix, a slash and a name."""

    remote = True

    def __init__(self, bucket: str, parts: tuple[str, ...], cache: Cache | None = None) -> None:
        self._bucket, self._parts = bucket, parts
        self.cache = cache or Cache()
        self._settings = _SETTINGS[bucket.partition(":")[0]]

    def locate(self, name: str = "") -> str:
        return f"{self._bucket}/{self._key(name)}".removesuffix("/")

    def child(self, name: str) -> Folder:
        return CloudFolder(self._bucket, (*self._parts, name), self.cache)

    def split(self) -> tuple[Folder, str]:
        return CloudFolder(self._bucket, self._parts[:-1]), "".join(self._parts[-1:])

    def names(self) -> list[str]:
        files, folders = self._list()
        return list({*files, *folders})

    def stat(self, name: str) -> Stat | None:
        with self._explaining("read", name), contextlib.suppress(FileNotFoundError):
            return _stat(obstore.head(self._store, self._key(name)))
        return None

    def stats(self, names: Sequence[str]) -> list[Stat | None]:
        if len(names) <= 1:
            return super().stats(names)
        return list(map(self._list()[0].get, names))

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.read_range(name, offset, len(buffer))

    def read_range(self, name: str, offset: int, length: int) -> memoryview:
        data = self._get(name, offset, length) if length else memoryview(b"")
        if data is None:
            raise DamagedError(f"{self.locate(name)} is missing.")
        if len(data) < length:
            end = offset + len(data) + 1
            raise DamagedError(f"{self.locate(name)} is truncated: it ends before byte {end}.")
        return data

    def read(self, name: str, limit: int) -> bytes | None:
        data = self._get(name, 0, limit)
        return None if data is None else bytes(data)

    def put(self, name: str, chunks: Iterable[Bytes], *, durable: bool = True, size: int = 0) -> None:
        def send(data: memoryview | Iterator[memoryview]) -> None:
            with self._explaining("write", name):
                obstore.put(
                    self._store,
                    self._key(name),
                    bytes(data) if isinstance(data, memoryview) else data,
                    use_multipart=not isinstance(data, memoryview),
                    chunk_size=max(PART_BYTES, -(-size // _MAX_PARTS)),
                    max_concurrency=TRANSFERS,
                )

        parts = _parts(chunks)
        first = next(parts, memoryview(b""))
        if len(first) < PART_BYTES:
            send(first)
        else:
            parts = itertools.chain(iter([first]), parts)
            del first  # Or it would stay in memory to the end.
            _feed(send, parts)

    def put_if(self, name: str, chunks: Iterable[Bytes], previous: Stat | None, *, staging: str) -> None:
        data = b"".join(map(bytes, chunks))
        mode: Any = "create" if previous is None else previous.version
        with self._explaining("write", name):
            try:
                obstore.put(self._store, self._key(name), data, mode=mode, use_multipart=False)
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                # If the reply to a request that succeeded was lost, its repetition meets its own file.
                if self.read(name, len(data) + 1) != data:
                    raise ConflictError(f"Another job has written {self.locate(name)} meanwhile.") from None

    def delete(self, name: str, *, durable: bool = False) -> None:
        with self._explaining("remove", name), contextlib.suppress(FileNotFoundError):
            obstore.delete(self._store, self._key(name))

    def close(self) -> None:
        self.cache.close()

    @property
    def _store(self) -> Any:
        if _first_user() != os.getpid():  # obstore's threads were not forked, so it would wait for ever.
            raise CheckpointError(
                f"Cannot reach {self.locate()} from a process that was forked after its parent had used an "
                "object store. Start the process with multiprocessing's method 'spawn'."
            )
        return self._client

    @functools.cached_property
    def _client(self) -> Any:
        settings = frozenset(item for item in os.environ.items() if item[0].startswith(self._settings))
        return _connect(self._bucket, settings)

    def _key(self, name: str) -> str:
        return "/".join((*self._parts, name) if name else self._parts)

    def _list(self) -> tuple[dict[str, Stat], list[str]]:
        with self._explaining("list", ""):
            found = obstore.list_with_delimiter(self._store, self._key("") or None)
        # Consoles and mounts mark a folder with an empty object that has the folder's own key.
        files = [meta for meta in found["objects"] if meta["path"] != self._key("")]
        return (
            {meta["path"].rpartition("/")[2]: _stat(meta) for meta in files},
            [prefix.rpartition("/")[2] for prefix in found["common_prefixes"]],
        )

    def _get(self, name: str, start: int, length: int) -> memoryview | None:
        """Return as much of a range as the file has, or None if there is no file."""
        with self._explaining("read", name):
            try:
                return memoryview(obstore.get_range(self._store, self._key(name), start=start, length=length))
            except FileNotFoundError:
                return None
            except exceptions.GenericError as error:
                if "416 Range Not Satisfiable" not in str(error):
                    raise
                return memoryview(b"")

    @contextlib.contextmanager
    def _explaining(self, action: str, name: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError, ValueError) as error:
            cause = " ".join(str(error).partition("Debug source:")[0].split())
            cause = re.sub(r"(https?://[^\s?]*)\?[^\s)]*", r"\1", cause)  # A query may hold a signature.
            raise CheckpointError(
                f"Could not {action} {self.locate(name)}: {cause:.600}. Check that the bucket exists, and "
                f"the credentials, region and endpoint in the {self._settings}* environment variables."
            ) from None


_first_user = functools.cache(os.getpid)


@functools.lru_cache(maxsize=16)
def _connect(bucket: str, settings: object) -> Any:
    """Return a client, which keeps its connections and credentials. New settings need another."""
    return obstore.store.from_url(bucket, retry_config=RETRIES)


def _stat(meta: Any) -> Stat:
    version = {field: meta[field] for field in ("e_tag", "version") if meta[field] is not None}
    return Stat(meta["size"], meta["last_modified"].timestamp(), version)


def _parts(chunks: Iterable[Bytes]) -> Iterator[memoryview]:
    """Copy chunks into whole parts, and a shorter last one. A chunk's memory may be used again at once."""
    part, filled = np.empty(PART_BYTES, np.uint8).data, 0
    for chunk in chunks:
        rest = memoryview(chunk)
        while len(rest):
            count = min(len(rest), PART_BYTES - filled)
            part[filled : filled + count] = rest[:count]
            rest, filled = rest[count:], filled + count
            if filled == PART_BYTES:
                yield part
                part, filled = np.empty(PART_BYTES, np.uint8).data, 0
    if filled:
        yield part[:filled]


def _feed(send: Callable[[Iterator[memoryview]], None], chunks: Iterator[memoryview]) -> None:
    """Run `send` on another thread, and make its chunks on this one.

    Making a chunk may read from a store, which obstore does not allow on a thread that is inside its `put`.
    """
    waiting: queue.Queue[memoryview | Exception | None] = queue.Queue(1)
    ended, failures = threading.Event(), []

    def received() -> Iterator[memoryview]:
        while isinstance(item := waiting.get(), memoryview):
            yield item
        ended.set()
        if item is not None:
            raise item  # So that obstore aborts the upload.

    def run() -> None:
        try:
            send(received())
        except BaseException as error:
            failures.append(error)
            while not ended.is_set() and isinstance(waiting.get(), memoryview):
                pass

    sender = threading.Thread(target=run, name="distcore-upload")
    sender.start()
    ending: Exception | None = CheckpointError("The file's content could not be made.")
    try:
        for chunk in itertools.takewhile(lambda _: not failures, chunks):
            waiting.put(chunk)
        ending = None
    finally:
        waiting.put(ending)
        sender.join()
    if failures:
        raise failures[0]
