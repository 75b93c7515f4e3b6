"""A save from start to end: agreeing on it, writing the data, and committing the manifest."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from concurrent import futures
from typing import Any

from distcore.checkpoint.store import cleanup, manifest, names
from distcore.checkpoint.store.files import Path, open_folder
from distcore.checkpoint.store.folder import ConflictError, Folder
from distcore.checkpoint.store.group import CheckpointGroup
from distcore.checkpoint.store.lease import Lease
from distcore.checkpoint.store.markers import CommitMarkers
from distcore.checkpoint.store.outline import Contents, Outline
from distcore.checkpoint.store.writing import merge_results, write_files
from distcore.control.store import first_to_differ
from distcore.errors import CheckpointError


def write(group: CheckpointGroup, path: Path, contents: Contents, *, force: bool = False) -> None:
    """Save a checkpoint in a directory that all ranks share. Every rank calls this.

    When it returns, the checkpoint is durable and has replaced any earlier one at `path`. If it fails on one
    rank it raises on all, and the earlier checkpoint is intact. Only `force` replaces data
    without a manifest.
    """
    save = _Save(group, path, contents, force, background=False)
    try:
        group.together(save.write_files)
        group.ask_first(save.commit)
    except BaseException:
        save.discard()
        raise
    finally:
        save.close()


def write_async(
    group: CheckpointGroup, path: Path, contents: Contents, *, force: bool = False
) -> "futures.Future[None]":
    """Like `write`, but return once this rank's share is copied, and finish in a thread.

    The thread uses no collective, so training may go on. The future gives the outcome on every rank, within
    a bounded time, and the process waits for it before exiting.
    """
    save = _Save(group, path, contents, force, background=True)
    future: futures.Future[None] = futures.Future()
    future.set_running_or_notify_cancel()

    def finish() -> None:
        try:
            with contextlib.closing(save):
                save.finish_through_files()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=finish, name="distcore-checkpoint", daemon=False).start()
    return future


class _Save:
    """One rank's part in a save. Constructing it is collective, and leaves all ranks ready to write."""

    folder: Folder
    _outline: Outline
    _result: dict[str, Any]
    _lease: Lease | None = None
    """Rank 0 holds it for all."""
    _may_commit = False
    """Whether a request to commit has gone to an object store, and may still take effect."""

    def __init__(
        self, group: CheckpointGroup, path: Path, contents: Contents, force: bool, *, background: bool
    ) -> None:
        self._group = group
        self._id, difference = group.combine(
            lambda: self._propose(path, contents),
            lambda digests: [names.new_save_id(), first_to_differ(digests)],
        )
        if difference:
            group.refuse_difference(difference[0], self._outline.summary())
        self._markers = CommitMarkers(self.folder, group, self._id)
        try:
            group.ask_first(lambda: self._open_folder(force))
            if background or group.world_size > 1:
                group.together(lambda: self._get_ready(background))
        except BaseException:
            cleanup.sweep(self.folder, self._markers.is_mine)
            self.close()
            raise

    def write_files(self) -> None:
        """Write this rank's data, and then its result."""
        try:
            self._result = write_files(self.folder, self._group, self._id, self._outline)
        finally:
            self._outline.parts.clear()
        if self._group.rank != 0:
            self._markers.report(self._result)

    def commit(self) -> None:
        """On rank 0, publish the manifest once all results are in. Then remove what it replaces."""
        assert self._lease is not None
        lease, folder = self._lease, self.folder
        results = itertools.chain([self._result], self._markers.collect())
        files, checksums, nonfinite = merge_results(results)
        for file, found in zip(files, folder.stats([file["name"] for file in files]), strict=True):
            if found is None or found.size != file["size"]:
                lease.confirm()
                raise CheckpointError(
                    f"{folder.locate(file['name'])} was removed or changed during the save."
                )

        def confirmed(text: bytes) -> Iterator[bytes]:
            yield text
            lease.confirm()
            self._may_commit = folder.remote

        text = self._outline.manifest(self._id, files, checksums, nonfinite)
        staging = self._markers.name(0, "manifest")
        try:
            folder.put_if(names.MANIFEST, confirmed(text), self._previous, staging=staging)
        except ConflictError:
            self._may_commit = False
            raise
        try:
            cleanup.clear_replaced(lease, self._id)
        except CheckpointError:  # The checkpoint is safe, and the next save tries again.
            self._markers.stop()

    def close(self) -> None:
        """Let the next save to the folder begin."""
        if self._lease is not None:
            self._lease.release()

    def finish_through_files(self) -> None:
        """Write and commit without a collective."""
        try:
            self.write_files()
            if self._group.rank == 0:
                return self.commit()
        except Exception as error:
            # The data goes first, since the report needs room.
            if self._group.rank == 0:
                self.discard(".safetensors")
            else:
                self._markers.withdraw()
            self._markers.report_error(error)
            self.discard(".safetensors")  # Of ranks that have finished meanwhile.
            raise
        self._markers.await_commit()

    def discard(self, ending: str = "") -> None:
        """Remove the files of a failed save. Only rank 0 does, as no other knows that it will not commit."""
        with contextlib.suppress(CheckpointError):
            # The manifest may be in place, and only a later step have failed.
            if (
                self._group.rank == 0
                and not self._may_commit
                and manifest.committed_id(self.folder) != self._id
            ):
                cleanup.sweep(self.folder, lambda n: names.save_id_of(n) == self._id and n.endswith(ending))

    def _propose(self, path: Path, contents: Contents) -> str:
        self.folder = open_folder(path)
        self._outline = Outline(contents, self._group.rank, self._group.world_size)
        return self._outline.digest

    def _open_folder(self, force: bool) -> None:
        if manifest.is_foreign(self.folder):
            raise CheckpointError(
                f"{self.folder.locate(names.MANIFEST)} exists and is not a checkpoint's manifest. "
                "Save to another directory."
            )
        self._lease = Lease(self.folder, self._group.timeout)
        cleanup.clear_partial(self._lease)
        self._previous = self.folder.stat(names.MANIFEST)
        if not (force or self._previous) and cleanup.has_data_of_a_finished_save(self.folder.names()):
            raise CheckpointError(
                f"{self.folder.locate()} holds a checkpoint's data without its {names.MANIFEST}, as during a "
                "copy. Wait for the copy, move those files elsewhere, or save to another directory."
            )
        self._markers.start()

    def _get_ready(self, background: bool) -> None:
        if self._group.rank != 0:
            self._markers.check_shared()
            if background:
                self._markers.start()
        if background:
            self._outline.snapshot()
