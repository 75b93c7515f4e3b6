"""What a manager may write in its directory, so that it never mixes with or replaces another run's work."""

import weakref
from collections.abc import Collection

from distcore.checkpoint.store.retention import SeriesWriter
from distcore.checkpoint.store.steps import Series
from distcore.errors import CheckpointError


class Ownership:
    """A manager's right to write in its directory. Only rank 0 calls the methods that touch files."""

    def __init__(self, series: Series, timeout: float) -> None:
        self._series, self._timeout = series, timeout
        self.writer: SeriesWriter | None = None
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

    def claim(self, step: int) -> SeriesWriter:
        """Become the directory's only writer, for a run that is at a step, and clear what crashes left."""
        if (own_step := self._series.own_step()) is not None:
            run = self._series.directory.split()[0].locate()
            raise CheckpointError(
                f"{self._series.path} is the checkpoint of step {own_step}, not a run. To save, give the "
                f"manager {run} or a new directory."
            )
        if self.writer is None or not self.writer.lease.is_held():
            self.release()
            self.writer = SeriesWriter(self._series, self._timeout)
            self._finalizer = weakref.finalize(self, self.writer.lease.release)
        self._others = None
        try:
            self._check_steps(step)
            self._was_finished |= not self.own and self._series.is_finished()
            self.writer.clear_partial()
            self.writer.mark_running()
        except BaseException:
            self.release()
            raise
        return self.writer

    def held(self, step: int) -> SeriesWriter:
        """Return the writer. If the lease ran out, take it again, unless another job has saved meanwhile."""
        return self.writer if self.writer and self.writer.lease.is_held() else self.claim(step)

    def reserve(self, step: int) -> None:
        """Raise unless a save of this step would replace nothing but this run's own, or a damaged one."""
        self.held(step)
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

    def of_other_runs(self, saved: int) -> set[int]:
        """Return the unrestored steps of a finished run, or with other tensors than the saved step."""
        if self._was_finished or not self.unrestored:
            return self.unrestored
        if self._others is None:
            shapes = self._series.shapes(saved)
            self._others = {n for n in self.unrestored if self._series.shapes(n) not in (shapes, None)}
        return self._others

    def release(self) -> None:
        """Let another writer in."""
        if self.writer is not None:
            self.writer = None
            self._finalizer()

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
