"""Agreeing on the outcome of a background save through the folder, where collectives cannot be used.

Each rank has a ``writing`` file while it takes part. It leaves a ``receipt``, with its files or its error,
and then removes the first. A removal needs no space, so even on a full disk the others learn that it has
stopped. Rank 0 goes last, and the manifest tells whether it committed.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from distcore.checkpoint.store import cleanup, documents, manifest, names
from distcore.checkpoint.store.files import Folder
from distcore.checkpoint.store.problems import Invalid
from distcore.checkpoint.store.team import Team, describe
from distcore.errors import CheckpointError, CommunicationTimeoutError

_VISIBLE_SECONDS = 5.0
"""How long a shared file system may take to show one rank's new file to another."""
_VERDICT_SECONDS = 2.0
_LONGEST_PAUSE = 0.5


def polling(seconds: float) -> Iterator[None]:
    """Yield at once, and then at growing intervals until the time is up."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < seconds:
        time.sleep(min(0.001 + waited / 20, _LONGEST_PAUSE, seconds - waited))
        yield


class Mailbox:
    """One rank's view of the small files of a save."""

    def __init__(self, folder: Folder, team: Team, save_id: str) -> None:
        self._folder, self._team, self._id = folder, team, save_id

    def name(self, rank: int, ending: str) -> str:
        """Return the name of a rank's file in this save."""
        return names.file_name(self._id, rank, self._team.world_size, ending)

    def is_mine(self, name: str) -> bool:
        """Whether this rank wrote a file, in this save."""
        return name.startswith(self.name(self._team.rank, ""))

    def enter(self) -> None:
        """Show that this rank takes part."""
        self._folder.put(self.name(self._team.rank, "writing"), [], durable=False)

    def check_shared(self) -> None:
        """Make sure that this rank sees the folder that rank 0 has entered."""
        for _ in polling(min(_VISIBLE_SECONDS, self._team.timeout / 2)):
            if self._is_writing(0) or self.name(0, "writing") in self._folder.names():
                return
        raise CheckpointError(
            f"Rank {self._team.rank} does not see what rank 0 writes in {self._folder.locate()}. "
            "Give every rank the same path, on a file system that all of them share."
        )

    def collect(self, own: dict[str, Any]) -> list[Any]:
        """Wait, on rank 0, for every rank's receipt."""
        receipts = [own]
        for _ in polling(self._team.timeout):
            while len(receipts) < self._team.world_size and not self._is_writing(len(receipts)):
                receipts.append(self._receipt(len(receipts)))
            if len(receipts) == self._team.world_size:
                return receipts
        raise self._late(len(receipts), self._team.timeout)

    def deliver(self, receipt: dict[str, Any]) -> None:
        """Hand this rank's receipt to rank 0, and wait for the outcome."""
        try:
            self._leave(receipt)
        except CheckpointError as error:
            self.fail(error)
            raise
        # Rank 0 may finish a timeout after this rank, and then wait as long for another.
        patience = 2 * self._team.timeout + _VERDICT_SECONDS
        if all(self._is_writing(0) for _ in polling(patience)):
            raise self._late(0, patience)  # The files stay, since rank 0 may yet commit.
        for _ in polling(min(_VISIBLE_SECONDS, self._team.timeout)):
            if manifest.committed_id(self._folder) == self._id:
                return
            if self._folder.size(self.name(0, "receipt")) is not None:
                break
        cleanup.sweep(self._folder, self.is_mine)
        self._receipt(0)

    def fail(self, error: Exception) -> None:
        """Remove this rank's data, and tell the others why."""
        cleanup.sweep(self._folder, lambda name: self.is_mine(name) and not name.endswith(".writing"))
        self.report(error)

    def report(self, error: Exception) -> None:
        """Tell the others why this rank stops, as far as the storage allows."""
        with contextlib.suppress(CheckpointError):
            self._leave({"error": describe(error)})
        with contextlib.suppress(CheckpointError):
            self._folder.delete(self.name(self._team.rank, "writing"))

    def _leave(self, receipt: dict[str, Any]) -> None:
        if self._team.world_size > 1:
            self._folder.put(self.name(self._team.rank, "receipt"), [documents.dumps(receipt)], durable=False)
        self._folder.delete(self.name(self._team.rank, "writing"))

    def _is_writing(self, rank: int) -> bool:
        return self._folder.size(self.name(rank, "writing")) is not None

    def _receipt(self, rank: int) -> dict[str, Any]:
        """Return the receipt of a rank that has stopped writing, or raise its error."""
        receipt = {"error": "it could not leave the cause, so the disk may be full. See its output."}
        text = self._folder.read(self.name(rank, "receipt"), documents.MAX_DOCUMENT_BYTES)
        with contextlib.suppress(Invalid):
            receipt = documents.parse(text or b"")
        if "error" in receipt:
            raise CheckpointError(
                f"The save to {self._folder.locate()} failed on rank {rank}: {receipt['error']}"
            )
        return receipt

    def _late(self, rank: int, seconds: float) -> CommunicationTimeoutError:
        return CommunicationTimeoutError(
            f"Rank {rank} did not finish saving to {self._folder.locate()} within {seconds:g} s. "
            "See its output; if it was only slow, raise the timeout of dc.init."
        )
