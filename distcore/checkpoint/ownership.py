"""What a manager may write and remove in its directory, so that it never harms another run's work."""

import contextlib
import warnings
import weakref
from collections.abc import Collection

import numpy as np

from distcore.checkpoint.store import cleanup, documents, manifest
from distcore.checkpoint.store.folder import ConflictError
from distcore.checkpoint.store.lease import LEASE_PREFIX, Lease
from distcore.checkpoint.store.native import CheckpointReader
from distcore.checkpoint.store.problems import DamagedError, brief
from distcore.checkpoint.store.slices import chunk_indices
from distcore.checkpoint.store.steps import FINISHED, Series
from distcore.checkpoint.store.writing import is_finite
from distcore.errors import CheckpointError

_SCAN_ELEMENTS = 1 << 21


class Ownership:
    """A manager's right to write in its directory. Only rank 0 calls the methods that touch files."""

    def __init__(self, series: Series, timeout: float) -> None:
        self._series, self._timeout = series, timeout
        self._lease: Lease | None = None
        self.own: set[int] = set()
        """The steps that this manager has restored or begun to save, which it may save again."""
        self.damaged: set[int] = set()
        self.lost: set[int] = set()
        """The damaged steps that had no manifest. They may have been in the middle of a copy."""
        self.found: Collection[int] | None = None
        """The steps that `restore` found, if it was called."""
        self.unrestored: set[int] = set()
        """The steps that were there before, if this manager has restored none. They may be another run's."""
        self._was_finished = False
        self._others: set[int] | None = None
        self._spared: set[int] = set()
        self._scanned: dict[str, frozenset[str]] = {}

    def claim(self, step: int) -> None:
        """Become the directory's only writer, for a run that is at a step, and clear what crashes left."""
        if (own_step := self._series.own_step()) is not None:
            run = self._series.directory.split()[0].locate()
            raise CheckpointError(
                f"{self._series.path} is the checkpoint of step {own_step}, not a run. To save, give the "
                f"manager {run} or a new directory."
            )
        if self._lease is None or not self._lease.is_held():
            self.release()
            self._lease = Lease(self._series.directory, self._timeout)
            self._finalizer = weakref.finalize(self, self._lease.release)
        self._others = None
        try:
            self._check_steps(step)
            self._was_finished |= not self.own and self._series.is_finished()
            self._clear_partial(self._lease)
            if self._series.is_finished():
                self._series.directory.delete(FINISHED)
        except BaseException:
            self.release()
            raise

    def reserve(self, step: int) -> None:
        """Raise unless a save of this step would replace nothing but this run's own, or a damaged one."""
        self._renew(step)
        folder = self._series.folder(step)
        if folder.is_link():
            raise CheckpointError(
                f"{folder.locate()} is a symbolic link, so saving step {step} would replace files that "
                "belong elsewhere. Save another step, or use another directory."
            )
        has_arrived = step in self.lost - self.own and self._series.is_complete(step)
        if has_arrived or (step not in self.own | self.damaged and self._series.holds_work(step)):
            raise CheckpointError(
                f"{folder.locate()} holds a checkpoint that this manager neither saved nor restored. Call "
                "restore first, or use another directory."
            )
        self.own.add(step)

    def finish(self, step: int) -> None:
        """Say that no checkpoint follows this step, and let another writer in."""
        self._renew(step)
        self._series.directory.put(FINISHED, [documents.dumps({"step": step}) + b"\n"])
        self.release()

    def prune(self, saved: int, keep: int | None) -> None:
        """Remove all but the last `keep` checkpoints up to the one just saved. Any rank may call this."""
        if (lease := self._lease) is None or keep is None:
            return
        try:
            spared = self._remove_old(lease, saved, keep)
        except CheckpointError as error:  # The save itself is safe, and the next one tries again.
            return warnings.warn(f"An old checkpoint stays. {error}", RuntimeWarning, stacklevel=1)
        new, self._spared = spared.keys() - self._spared, set(spared)
        for step in sorted(new):
            warnings.warn(
                f"The checkpoint of step {saved} holds NaN or infinity in {brief(sorted(spared[step]))}, so "
                f"that of step {step} stays. To go on from it, call restore(state, step={step}), and save to "
                "another directory or move the later steps elsewhere.",
                RuntimeWarning,
                stacklevel=1,
            )

    def release(self) -> None:
        """Let another writer in."""
        if self._lease is not None:
            self._lease = None
            self._finalizer()

    def _renew(self, step: int) -> None:
        """If the lease ran out, take it again, unless another job has saved meanwhile."""
        if self._lease is None or not self._lease.is_held():
            self.claim(step)

    def _check_steps(self, step: int) -> None:
        series = self._series
        complete = series.complete()
        if self.found is not None and (new := sorted({*complete} - {*self.found} - self.own - self.damaged)):
            raise CheckpointError(
                f"Another job has saved {series.folder(new[-1]).locate()} since this one looked. Give each "
                "job its own directory, or call restore to go on from there."
            )
        later = [each for each in series.started() if each > step and each not in self.damaged]
        if last := next(filter(series.holds_work, reversed(later)), None):
            raise CheckpointError(
                f"This run is at step {step}, but {series.folder(last).locate()} exists and would be resumed "
                "in its place. Call restore first, or use another directory. To go back in a run, move its "
                "later checkpoints elsewhere."
            )
        if self.found is None:
            self.unrestored = set(complete)
        self.found = complete

    def _clear_partial(self, run: Lease) -> None:
        """Remove what unfinished saves left behind, apart from those that are still running."""

        def clear(step: int) -> None:
            folder = self._series.folder(step)
            listed = [] if folder.is_link() else folder.names()
            if cleanup.unfinished(listed) or any(name.startswith(LEASE_PREFIX) for name in listed):
                with contextlib.suppress(ConflictError), Lease(folder, self._timeout) as lease:
                    run.confirm()
                    cleanup.clear_partial(lease)
            folder.delete_if_empty()

        self._series.directory.map(clear, self._series.started())

    def _remove_old(self, run: Lease, saved: int, keep: int) -> dict[int, frozenset[str]]:
        """Damaged steps do not count towards `keep`. Those of other runs, and those with a link, stay.

        So does an older one that is the last in which some tensors are finite. Return their keys, by step.
        """
        others = self._of_other_runs(saved)
        steps = [step for step in self._series.complete() if step <= saved and step not in others]
        intact = [step for step in steps if step not in self.damaged]
        kept, older = intact[-keep:], intact[:-keep]
        spared = self._last_finite(kept, older) if older else {}
        linked = self._series.linked() if len(steps) > keep else set()
        for step in steps:
            folder = self._series.folder(step)
            if [step] < kept[:1] and step not in {*spared, *linked} and not folder.is_link():
                with Lease(folder, self._timeout):
                    cleanup.remove(folder, run.confirm)
                folder.delete_if_empty()
        return spared

    def _of_other_runs(self, saved: int) -> set[int]:
        """Return the unrestored steps of a finished run, or with other tensors than the saved step."""
        if self._was_finished or not self.unrestored:
            return self.unrestored
        if self._others is None:
            shapes = self._series.shapes(saved)
            self._others = {n for n in self.unrestored if self._series.shapes(n) not in (shapes, None)}
        return self._others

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
                    self._scanned[found.id] = _scan(reader)
            return self._scanned[found.id]
        return None


def _scan(reader: CheckpointReader) -> frozenset[str]:
    """Find the keys that are not finite in a checkpoint of the first release, which did not note them."""
    found = set()
    for key in reader.tensors.keys() - reader.aliases.keys():
        boxes = chunk_indices(reader.tensors[key].shape, _SCAN_ELEMENTS)
        if not all(is_finite(reader.read(key, box)) for box in boxes):
            found.add(key)
    for key in reader.per_rank:
        own = (reader.read_rank(key, rank) for rank in range(reader.world_size))
        if not all(is_finite(value) for value in own if isinstance(value, np.ndarray)):
            found.add(key)
    return frozenset(found)
