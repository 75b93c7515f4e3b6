"""A save from start to end: agreeing on it, writing the data, and committing the manifest."""

import contextlib
import threading
from concurrent import futures
from typing import Any

import numpy as np

from distcore.checkpoint.store import cleanup, manifest, names
from distcore.checkpoint.store.contents import Contents
from distcore.checkpoint.store.files import Folder, Path, open_folder
from distcore.checkpoint.store.outline import Outline
from distcore.checkpoint.store.receipts import Mailbox
from distcore.checkpoint.store.team import Team
from distcore.checkpoint.store.writing import write_files
from distcore.errors import CheckpointError

_MAX_DIFFERENCES = 10

_running: dict[tuple[int, str], "futures.Future[None]"] = {}
"""The background saves of this process, by rank and folder."""


def write(team: Team, path: Path, contents: Contents) -> None:
    """Save a checkpoint in a directory that all ranks share. Every rank calls this.

    When it returns, the checkpoint is durable and has replaced any earlier one at `path`. If it fails on one
    rank it raises on all, and the earlier checkpoint is intact.
    """
    save = _Save(team, path, contents, background=False)
    try:
        receipts = team.gather(save.write_files)
    except BaseException:
        save.abandon()
        raise
    team.ask_first(lambda: save.commit(receipts))


def write_async(team: Team, path: Path, contents: Contents) -> "futures.Future[None]":
    """Like `write`, but return once this rank's share is copied, and finish in a thread.

    The thread uses no collective, so training may go on. The future gives the outcome on every rank, within
    a bounded time, and the process waits for it before exiting. A later save to the same path waits too.
    """
    save = _Save(team, path, contents, background=True)
    future: futures.Future[None] = futures.Future()
    future.set_running_or_notify_cancel()
    slot = (team.rank, save.folder.locate())
    _running[slot] = future

    def finish() -> None:
        try:
            save.finish_through_files()
        except BaseException as error:
            del _running[slot]
            future.set_exception(error)
        else:
            del _running[slot]
            future.set_result(None)

    threading.Thread(target=finish, name="distcore-checkpoint", daemon=False).start()
    return future


class _Save:
    """One rank's part in a save. Constructing it is collective, and leaves all ranks ready to write."""

    folder: Folder
    _outline: Outline

    def __init__(self, team: Team, path: Path, contents: Contents, *, background: bool) -> None:
        self._team = team
        proposals = team.gather(lambda: self._propose(path, contents))
        self._check_agreement([digest for digest, _ in proposals])
        self._id = proposals[0][1]
        self._mailbox = Mailbox(self.folder, team, self._id)
        try:
            team.ask_first(self._open_folder)
            if background or team.world_size > 1:
                team.together(lambda: self._get_ready(background))
        except BaseException:
            self.abandon()
            raise

    def write_files(self) -> dict[str, Any]:
        try:
            return write_files(self.folder, self._team, self._id, self._outline)
        finally:
            self._outline.parts.clear()

    def commit(self, receipts: list[Any]) -> None:
        """Publish the manifest, on rank 0, then remove what it replaces."""
        checksums = np.zeros(len(self._outline.tensors), np.uint64)
        for receipt in receipts:
            checksums[receipt["tensors"]] ^= np.array(receipt["checksums"], np.uint64)
        for tensor, checksum in zip(self._outline.tensors, checksums.tolist(), strict=True):
            tensor["checksum"] = f"{checksum:016x}"
        files = [file for receipt in receipts for file in receipt["files"]]
        try:
            for file in files:
                if self.folder.size(file["name"]) != file["size"]:
                    raise CheckpointError(
                        f"{self.folder.locate(file['name'])} was removed or changed during the save. "
                        "Let only one job at a time save to a directory."
                    )
            text = manifest.encode(self._id, self._outline.body | {"files": files})
            self.folder.put(names.MANIFEST, [text], staging=self._mailbox.name(0, "manifest"))
        except Exception:
            self._discard_unless_committed()
            raise
        cleanup.clear_partial(self.folder)

    def finish_through_files(self) -> None:
        """Write and commit without a collective."""
        try:
            receipt = self.write_files()
            receipts = self._mailbox.collect(receipt) if self._team.rank == 0 else None
        except Exception as error:
            self._mailbox.fail(error)
            raise
        if receipts is None:
            return self._mailbox.deliver(receipt)
        try:
            self.commit(receipts)
        except Exception as error:
            self._mailbox.report(error)
            raise

    def abandon(self) -> None:
        """Remove this rank's files, before any manifest can refer to them."""
        cleanup.sweep(self.folder, self._mailbox.is_mine)

    def _discard_unless_committed(self) -> None:
        # The manifest may be in place although syncing its directory failed.
        with contextlib.suppress(CheckpointError):
            if manifest.committed_id(self.folder) != self._id:
                cleanup.sweep(self.folder, lambda name: names.save_id_of(name) == self._id)

    def _propose(self, path: Path, contents: Contents) -> list[str]:
        self.folder = open_folder(path)
        if earlier := _running.get((self._team.rank, self.folder.locate())):
            futures.wait([earlier])
        self._outline = Outline(contents, self._team.rank, self._team.world_size)
        return [self._outline.digest, names.new_save_id()]

    def _check_agreement(self, digests: list[str]) -> None:
        other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
        if other is None:
            return
        summaries = self._team.exchange(self._outline.summary() if self._team.rank in (0, other) else None)
        ours, theirs = summaries[0], summaries[other]
        differences = [
            f"{key!r} is {ours.get(key, 'absent')} on rank 0 and {theirs.get(key, 'absent')} on rank {other}"
            for key in ours | theirs
            if ours.get(key) != theirs.get(key)
        ]
        shown = "; ".join(differences[:_MAX_DIFFERENCES]) or f"ranks 0 and {other} shard tensors differently"
        more = f"; and {len(differences) - _MAX_DIFFERENCES} more" if differences[_MAX_DIFFERENCES:] else ""
        raise CheckpointError(f"The ranks do not save the same state: {shown}{more}. Pass the same on all.")

    def _open_folder(self) -> None:
        if manifest.is_foreign(self.folder):
            raise CheckpointError(
                f"{self.folder.locate(names.MANIFEST)} exists and is not a checkpoint's manifest. "
                "Save to another directory."
            )
        cleanup.clear_partial(self.folder)
        self._mailbox.enter()

    def _get_ready(self, background: bool) -> None:
        if self._team.rank != 0:
            self._mailbox.check_shared()
            if background:
                self._mailbox.enter()
        if background:
            self._outline.snapshot()
