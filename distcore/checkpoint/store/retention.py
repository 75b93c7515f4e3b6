"""Writing to a series of checkpoints: being its only writer, and removing what is no longer wanted."""

import contextlib
from collections.abc import Collection

from distcore.checkpoint.store import cleanup, documents, finite, manifest
from distcore.checkpoint.store.folder import ConflictError
from distcore.checkpoint.store.lease import LEASE_PREFIX, Lease
from distcore.checkpoint.store.native import CheckpointReader
from distcore.checkpoint.store.problems import DamagedError
from distcore.checkpoint.store.steps import FINISHED, Series


class SeriesWriter:
    """The one process that may change a run's directory. Making one takes the directory's lease."""

    def __init__(self, series: Series, timeout: float) -> None:
        self._series, self._timeout = series, timeout
        self._scanned: dict[str, frozenset[str]] = {}
        self.lease = Lease(series.directory, timeout)

    def clear_partial(self) -> None:
        """Remove what unfinished saves left behind, apart from those that are still running."""

        def clear(step: int) -> None:
            folder = self._series.folder(step)
            listed = [] if folder.is_link() else folder.names()
            if cleanup.unfinished(listed) or any(name.startswith(LEASE_PREFIX) for name in listed):
                with contextlib.suppress(ConflictError), Lease(folder, self._timeout) as lease:
                    self.lease.confirm()
                    cleanup.clear_partial(lease)
            folder.delete_if_empty()

        self._series.directory.map(clear, self._series.started())

    def prune(
        self, saved: int, keep: int, damaged: Collection[int], others: Collection[int] = ()
    ) -> dict[int, frozenset[str]]:
        """Remove all but the last `keep` checkpoints up to the one just saved. Damaged ones do not count.

        The steps of other runs stay, and so do those that a link points to. An older one stays too if it is
        the last in which some tensors are finite. Return those tensors' keys, by step.
        """
        steps = [step for step in self._series.complete() if step <= saved and step not in others]
        intact = [step for step in steps if step not in damaged]
        kept, older = intact[-keep:], intact[:-keep]
        spared = self._last_finite(kept, older) if older else {}
        linked = self._series.linked() if len(steps) > keep else set()
        for step in steps:
            folder = self._series.folder(step)
            if [step] < kept[:1] and step not in {*spared, *linked} and not folder.is_link():
                with Lease(folder, self._timeout):
                    cleanup.remove(folder, self.lease.confirm)
                folder.delete_if_empty()
        return spared

    def mark_finished(self, step: int) -> None:
        """Say that no checkpoint follows this step."""
        self._series.directory.put(FINISHED, [documents.dumps({"step": step}) + b"\n"])

    def mark_running(self) -> None:
        """Undo `mark_finished`."""
        if self._series.is_finished():
            self._series.directory.delete(FINISHED)

    def _last_finite(self, kept: list[int], older: list[int]) -> dict[int, frozenset[str]]:
        """A mask may hold infinities in every checkpoint, so checkpoints are compared key by key."""
        found: dict[int, frozenset[str]] = {}
        for step in reversed([*older, *kept]):
            keys = self._nonfinite(step)
            if keys is not None and not any(newer <= keys for newer in found.values()):
                found[step] = keys
            if keys == frozenset():
                break
        best = [step for step, keys in found.items() if not any(other < keys for other in found.values())]
        return {step: next(iter(found.values())) - found[step] for step in best if step in older}

    def _nonfinite(self, step: int) -> frozenset[str] | None:
        """Return the keys of a checkpoint that hold a NaN or an infinity, or None if it is damaged."""
        with contextlib.suppress(DamagedError), self._series.folder(step) as folder:
            if (found := manifest.read(folder)) is None:
                return None
            if found.nonfinite is not None:
                return found.nonfinite
            if found.id not in self._scanned:
                with CheckpointReader(folder, found) as reader:
                    self._scanned[found.id] = finite.scan(reader)
            return self._scanned[found.id]
        return None
