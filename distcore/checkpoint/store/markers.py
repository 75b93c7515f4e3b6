"""The commit markers of a save: small files in its folder through which ranks report to each other.

Each rank gives rank 0 its write result, a ``receipt`` file that lists its data files or holds its error. In a
large job these are too big for a collective. A background save cannot use collectives at all, so each rank
also keeps a ``writing`` file until it has stopped. Removing that works even on a full disk. Rank 0 stops
last, and the manifest shows whether it committed.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from distcore.checkpoint.store import cleanup, documents, manifest, names
from distcore.checkpoint.store.folder import Folder
from distcore.checkpoint.store.group import CheckpointGroup, describe
from distcore.checkpoint.store.problems import Invalid
from distcore.errors import CheckpointError, CommunicationTimeoutError

_VISIBLE_SECONDS = 5.0
"""How long a shared file system may take to show one rank's new file to another."""
_VERDICT_SECONDS = 2.0
_LONGEST_PAUSE = 0.5
_RESULTS_AT_ONCE = 256


def polling(seconds: float, check: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Yield at once, and then at growing intervals until the time is up or `check` raises."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < seconds:
        check()
        time.sleep(min(0.001 + waited / 20, _LONGEST_PAUSE, seconds - waited))
        yield


def check_visible(folder: Folder, name: str, group: CheckpointGroup, verb: str) -> None:
    """Raise unless this rank comes to see a file that rank 0 sees."""
    for _ in polling(min(_VISIBLE_SECONDS, group.timeout / 2)):
        if folder.size(name) is not None or name in folder.names():
            return
    raise CheckpointError(
        f"Rank {group.rank} does not see what rank 0 {verb} in {folder.locate()}. "
        "Give every rank the same path, on a file system that all of them share."
    )


def encode_result(result: dict[str, Any]) -> bytes:
    """Return a line of JSON, and then the checksums as they are: rank 0 may have millions to read."""
    document = {name: value for name, value in result.items() if name != "checksums"}
    return b"%s\n%s" % (documents.dumps(document), result.get("checksums", b""))


def decode_result(data: bytes) -> dict[str, Any]:
    """Undo `encode_result`."""
    line, _, checksums = data.partition(b"\n")
    return documents.parse(line) | {"checksums": checksums}


class CommitMarkers:
    """One rank's view of the commit markers of a save."""

    def __init__(self, folder: Folder, group: CheckpointGroup, save_id: str) -> None:
        self._folder, self._group, self._id = folder, group, save_id

    def name(self, rank: int, ending: str) -> str:
        """Return the name of a rank's file in this save."""
        return names.file_name(self._id, rank, self._group.world_size, ending)

    def is_mine(self, name: str) -> bool:
        """Whether this rank wrote a file, in this save."""
        return name.startswith(self.name(self._group.rank, ""))

    def start(self) -> None:
        """Show that this rank takes part."""
        self._folder.put(self.name(self._group.rank, "writing"), [], durable=False)

    def check_shared(self) -> None:
        """Make sure that this rank sees the folder that rank 0 writes to."""
        check_visible(self._folder, self.name(0, "writing"), self._group, "writes")

    def report(self, result: dict[str, Any]) -> None:
        """Give rank 0 this rank's write result, and stop."""
        self._put_result(result)
        self.stop()

    def report_error(self, error: Exception) -> None:
        """Tell the others why this rank stops, as far as the storage allows."""
        # In a job of one, too, the result marks any data that stays as that of an unfinished save.
        if self._group.world_size > 1 or self._has_data():
            try:
                self._put_result({"error": describe(error)})
            except CheckpointError:
                if self._group.world_size == 1:
                    return
        self.stop()

    def stop(self) -> None:
        """Show that this rank has stopped.

        This never raises. A request that seems to fail may have succeeded, and then rank 0 commits this
        rank's data, so it is too late to withdraw that.
        """
        for _ in range(2):
            with contextlib.suppress(CheckpointError):
                return self._folder.delete(self.name(self._group.rank, "writing"))

    def withdraw(self) -> None:
        """Remove this rank's data and result. Rank 0 reads neither while the rank is still writing."""
        cleanup.sweep(self._folder, lambda name: self.is_mine(name) and not name.endswith(".writing"))

    def collect(self) -> Iterator[dict[str, Any]]:
        """Yield, on rank 0, the result of each other rank when it has stopped."""
        rank, world_size = 1, self._group.world_size
        for _ in polling(self._group.timeout, self._group.patient_check()):
            while rank < world_size and not self._is_writing(rank):
                later = range(rank + 1, min(rank + _RESULTS_AT_ONCE, world_size))
                markers = self._folder.stats([self.name(each, "writing") for each in later])
                stopped = 1 + next((n for n, marker in enumerate(markers) if marker), len(later))
                yield from self._folder.map(self._result, range(rank, rank + stopped))
                rank += stopped
            if rank == world_size:
                return
        raise self._late(rank, self._group.timeout)

    def await_commit(self) -> None:
        """Wait, on any other rank, until rank 0 has committed, or raise its error."""
        # Rank 0 may finish a timeout after this rank, and then wait as long for another.
        patience = 2 * self._group.timeout + _VERDICT_SECONDS
        stopped = any(not self._is_writing(0) for _ in polling(patience, self._group.patient_check()))
        for _ in polling(min(_VISIBLE_SECONDS, self._group.timeout) if stopped else 0):
            if manifest.committed_id(self._folder) == self._id:
                return
            # Listing the folder also makes NFS forget the manifest that it has cached.
            if self.name(0, "receipt") in self._folder.names():
                break
        if not stopped:
            raise self._late(0, patience)
        self._result(0)

    def _put_result(self, result: dict[str, Any]) -> None:
        self._folder.put(self.name(self._group.rank, "receipt"), [encode_result(result)], durable=False)
        if self._group.rank != 0 and not self._is_writing(0):
            self.withdraw()  # Rank 0 gave up before this rank was done.

    def _has_data(self) -> bool:
        with contextlib.suppress(CheckpointError):
            return any(self.is_mine(name) and names.is_data(name) for name in self._folder.names())
        return True

    def _is_writing(self, rank: int) -> bool:
        return self._folder.size(self.name(rank, "writing")) is not None

    def _result(self, rank: int) -> dict[str, Any]:
        """Return the result of a rank that has stopped writing, or raise its error."""
        result = {"error": "it could not leave the cause, so the disk may be full. See its output."}
        text = self._folder.read(self.name(rank, "receipt"), documents.MAX_DOCUMENT_BYTES)
        with contextlib.suppress(Invalid):
            result = decode_result(text or b"")
        if "error" in result:
            raise CheckpointError(
                f"The save to {self._folder.locate()} failed on rank {rank}: {result['error']}"
            )
        return result

    def _late(self, rank: int, seconds: float) -> CommunicationTimeoutError:
        return CommunicationTimeoutError(
            f"Rank {rank} did not finish saving to {self._folder.locate()} within {seconds:g} s. "
            "See its output; if it was only slow, raise the timeout of dc.init."
        )
