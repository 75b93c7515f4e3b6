"""The checkpoints of a training run: when to save, how many to keep, and where to resume."""

import contextlib
import functools
import numbers
import operator
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from distcore.checkpoint import api
from distcore.checkpoint.following import follow, warn_damaged
from distcore.checkpoint.ownership import Ownership
from distcore.checkpoint.pending import PendingSave
from distcore.checkpoint.state.meaning import StateSummary
from distcore.checkpoint.store import names, open_checkpoint
from distcore.checkpoint.store.folder import Folder
from distcore.checkpoint.store.markers import check_visible
from distcore.checkpoint.store.problems import DamagedError, brief
from distcore.checkpoint.store.steps import MAX_STEP, Series
from distcore.checkpoint.termination import Poll, Termination
from distcore.control.store import first_to_differ
from distcore.errors import ArgumentError, CheckpointError, UnsupportedError
from distcore.runtime import Runtime, data_workers
from distcore.runtime.guards import Allow
from distcore.runtime.parts import parts_of
from distcore.runtime.training import epochs


class Manager:
    """Saves a run's checkpoints as ``directory/step-00000100`` and so on, and resumes from the latest.

    Every rank makes one and calls the same methods in the same order, apart from `steps`, `latest_step` and
    `path`. A step is the number of updates made so far::

        with dc.checkpoint.Manager(rt, directory, every=100, keep=3) as manager:
            done, state = manager.restore(state)
            for step in range(done + 1, steps + 1):
                state = train_step(state)
                manager.maybe_save(step, state)
            manager.finish(steps, state)

    Args:
        every: `maybe_save` saves at the first step that reaches or passes each multiple of this.
        keep: How many of the latest checkpoints stay, besides the last with finite weights. None keeps all.
        asynchronous: A save returns once the state is copied. Its error is raised by a later call.
        save_on_sigterm: After SIGTERM, `maybe_save` saves and exits with code 143. The manager holds the
            signal from the first `maybe_save` until `close`.
        signals: The signals that count as SIGTERM does there: any of it, SIGUSR1 and SIGUSR2.
    """

    def __init__(
        self,
        rt: Runtime,
        directory: str | Path,
        *,
        every: int | None = None,
        keep: int | None = None,
        asynchronous: bool = False,
        save_on_sigterm: bool = True,
        signals: int | Iterable[int] = signal.SIGTERM,
    ) -> None:
        self._every = None if every is None else _whole("every", every, 1)
        self._keep = None if keep is None else _whole("keep", keep, 1)
        self._asynchronous, self._save_on_sigterm = asynchronous, save_on_sigterm
        self._rt = rt
        self._group = api.group_of(rt, "checkpoint.Manager")
        self._guard = functools.partial(parts_of, rt, "checkpoint.Manager", api.ON_OWNER_THREAD)
        self._series = Series(directory)
        self.directory = _path_of(self._series.directory)
        self._ownership = Ownership(self._series, self._group.timeout)
        # Through a weak reference, so that a manager that is dropped lets go of the directory too.
        release = weakref.WeakMethod(self._ownership.release)
        resources = parts_of(rt, "Manager", Allow.ALWAYS).resources
        resources.callback(lambda: (method := release()) and method())
        self._termination = Termination(signals)
        if save_on_sigterm:
            data_workers.protect_pools(resources)
        self._poll: Poll | None = None
        self._claimed = False
        self._current: int | None = None
        """The step that was last saved or restored."""
        self._restored: dict[str, str] | None = None
        """The fingerprints of that step's state, if restoring converted it."""
        self._seen: int | None = None
        """The step that was last saved, restored or given to `maybe_save`."""
        self._pending: PendingSave | None = None
        self._pruning: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return self.close()
        # Waiting here could take a timeout, if the error is that a rank has gone.
        self._termination.release()
        if self._pruning is not None:
            self._pruning.join()
        self._let_go()

    def __repr__(self) -> str:
        return f"<Manager of {self.directory}, every={self._every}, keep={self._keep}>"

    def path(self, step: int) -> Path | str:
        """Return the directory of a step's checkpoint, whether or not it exists. A URL is a string."""
        return _path_of(self._series.folder(_whole("step", step, 0)))

    def steps(self) -> list[int]:
        """Return the steps that have a complete checkpoint, oldest first."""
        return self._series.complete()

    def latest_step(self) -> int | None:
        """Return the last of `steps`, if there is one."""
        return max(self.steps(), default=None)

    # Saving

    def maybe_save(self, step: int, state: Any) -> bool:
        """Call this after every step. It saves if the step is due, and returns whether it did."""
        self._guard()
        step = _whole("step", step, 0)
        if self._poll is None:
            action = "checkpoint.Manager.maybe_save"
            self._poll = Poll(api.group_of(self._rt, action), functools.partial(api.agree, self._rt, action))
            if self._save_on_sigterm:
                self._termination.listen()
        self._claim(step)
        due = self._is_due(step)
        self._note(step)
        if due:
            self._save(step, state, self._asynchronous)
        if self._save_on_sigterm or self._asynchronous:
            running = self._pending is not None and not self._pending.done()
            received, is_busy = self._poll.step(self._termination.received, running) or (0, True)
            if received:
                self.wait()
                if step != self._current:
                    self._save(step, state, asynchronous=False)
                self._termination.exit(received)
            if not is_busy:
                self._collect()
        return due

    def save(self, step: int, state: Any) -> None:
        """Save now, after any save that is still running, and then remove the checkpoints beyond `keep`."""
        self._note(step := _whole("step", step, 0))
        self._save(step, state, self._asynchronous)

    def finish(self, step: int, state: Any) -> None:
        """Save the last step unless it is saved as it is now, and tell `follow` that the run is over."""
        self._note(step := _whole("step", step, 0))
        self.wait()
        if step != self._current or self._has_changed(step, state):
            self._save(step, state, asynchronous=False, is_last=True)
        self._group.ask_first(lambda: self._ownership.finish(step))
        self._claimed = False
        api.check_epochs(self._rt)

    def wait(self) -> None:
        """Return when the running save is committed and old checkpoints are gone, or raise its error."""
        self._guard()
        self._collect()
        if (pruning := self._pruning) is not None:
            self._pruning = None
            pruning.join()
            self._group.barrier()

    def close(self) -> None:
        """Wait for the running save and give the signals back. If one came after the last step, exit now."""
        self._guard()
        try:
            self.wait()
        finally:
            self._termination.release()
            self._poll = None
            self._let_go()
        if self._termination.received:
            self._termination.exit(self._termination.received)
        api.check_epochs(self._rt)

    def _note(self, step: int) -> None:
        self._guard()
        previous, self._seen = self._seen or 0, step
        epochs.note_step(step, previous)

    def _has_changed(self, step: int, state: Any) -> bool:
        """Compare a state with its saved step. Raise if saving it again would lose a part of that."""
        manifest = self._series.folder(step).locate(names.MANIFEST)
        has_changed, lacking = api.compare(self._rt, manifest, state, self._restored)
        if has_changed and lacking:
            raise CheckpointError(
                f"The state has changed since {self.path(step)} was saved, and saving it there would lose "
                f"{brief(lacking)}. Nothing was saved. Give finish those parts too, or keep both checkpoints "
                f"with finish({step + 1}, state)."
            )
        return has_changed

    def _let_go(self) -> None:
        self._ownership.release()
        self._claimed = False

    def _is_due(self, step: int) -> bool:
        """Steps may be left out: an asynchronous worker gets only some, and a loop may take several."""
        if self._every is None or step == self._current:
            return False
        has_passed = self._seen is not None and step // self._every > self._seen // self._every
        return has_passed or step % self._every == 0

    def _save(self, step: int, state: Any, asynchronous: bool, *, is_last: bool = False) -> None:
        self.wait()
        if difference := self._group.reduce(step, first_to_differ):
            rank, first, other = difference
            raise ArgumentError(
                f"The ranks save different steps: {first} on rank 0 and {other} on rank {rank}. "
                "Count steps alike on all."
            )
        self._claim(step)
        self._group.ask_first(lambda: self._ownership.reserve(step))
        self._restored = None
        with epochs.saving_step(is_last=is_last):
            if asynchronous:
                self._pending = api.write_async(self._rt, self.path(step), state, force=True)
                self._current = step
            else:
                self._commit(step, lambda: api.write(self._rt, self.path(step), state, force=True))
                self.wait()

    def _collect(self) -> None:
        """Take the outcome of the asynchronous save."""
        if self._pending is not None and self._current is not None:
            pending, step, self._pending, self._current = self._pending, self._current, None, None
            self._commit(step, pending.wait)

    def _commit(self, step: int, finish: Callable[[], None]) -> None:
        self._claimed = False  # So that, if the save fails, the next one clears away what it left.
        finish()
        self._current, self._claimed = step, True
        self._ownership.damaged.discard(step)
        # Removing large files takes long enough to hold up training.
        prune = functools.partial(self._ownership.prune, step, self._keep)
        self._pruning = threading.Thread(target=prune, name="distcore-prune")
        self._pruning.start()

    def _claim(self, step: int) -> None:
        """Become the directory's only writer. A manager that only reads changes nothing there."""
        if not self._claimed or (self._current is not None and step < self._current):
            self.wait()
            self._group.barrier()  # Every rank has now learnt how the last save ended.
            self._group.ask_first(lambda: self._ownership.claim(step))
            self._claimed = True

    # Loading

    def restore(self, like: Any, *, step: int | None = None, **options: Any) -> tuple[int, Any]:
        """Load the latest intact checkpoint, and return its step and the state; or else 0 and `like`.

        A checkpoint is verified before `like` is touched. A damaged one is passed over with a warning, unless
        `step` names it or all are damaged, which raises. So does a directory that has no checkpoint, but
        something else that looks like saved work. `options` go to `load`.
        """
        self.wait()
        wanted = None if step is None else _whole("step", step, 0)
        complete, lost, own_step = self._group.ask_first(self._survey)
        if own_step is not None and wanted in (None, own_step):
            return own_step, self._load(self._series.directory, like, options)
        self._ownership.found, self._claimed = complete, False
        self._ownership.unrestored = set(complete) - self._ownership.own
        candidates, problems = complete if wanted is None else [wanted], []
        for number in reversed(lost) if wanted is None else ():
            problems.append(f"{self._series.folder(number).locate(names.MANIFEST)} is missing.")
            if candidates:
                self._ownership.damaged.add(number)
                self._ownership.lost.add(number)
                warn_damaged(problems[-1], number)
        damaged = []
        for candidate in reversed(candidates):
            try:
                state = self._load(self._series.folder(candidate), like, options)
            except DamagedError as error:
                if wanted is not None:
                    raise
                damaged.append(candidate)
                problems.append(str(error))
                if candidate != candidates[0]:
                    warn_damaged(str(error), candidate)
            else:
                self._current, self._seen, self._restored = candidate, candidate, None
                if self._converts(candidate, options):
                    with contextlib.suppress(ArgumentError, UnsupportedError):  # It may never be saved.
                        self._restored = api.fingerprints(self._rt, state)
                self._ownership.own.add(candidate)
                self._ownership.unrestored.clear()
                self._ownership.damaged.update(damaged)
                return candidate, state
        if problems:
            raise CheckpointError(
                f"No checkpoint in {self.directory} is intact. {' '.join(problems[:5])} If they are being "
                "copied, wait for that. Otherwise put these files back, or start again in another directory."
            )
        try:
            self._group.together(self._check_nothing_is_saved)
        except CheckpointError:
            if not self._group.ask_first(self._series.complete):
                raise
            return self.restore(like, **options)  # Another job has just saved its first.
        self._seen = 0
        return 0, like

    def follow(
        self,
        like: Any,
        *,
        after: int | None = None,
        latest_only: bool = False,
        timeout: float | None = None,
        **options: Any,
    ) -> Iterator[tuple[int, Any]]:
        """Yield the step and state of each checkpoint that another job saves, until it calls `finish`.

        Checkpoints that are pruned before their turn are left out, as are damaged ones, with a warning.

        Args:
            after: Start after this step. By default, start with the oldest checkpoint there is.
            latest_only: When several are waiting, take only the newest.
            timeout: Raise after waiting this many seconds for the next. By default, the job's timeout.
            options: Go to `load`.
        """
        last = -1 if after is None else _whole("after", after, 0)
        patience = self._group.timeout if timeout is None else timeout
        if not (isinstance(patience, numbers.Real) and patience > 0):
            raise ArgumentError(
                f"timeout is {timeout!r:.40}. Give a positive number of seconds, or math.inf."
            )

        def load(step: int) -> Any:
            nonlocal like
            like = self._load(self._series.folder(step), like, options)
            return like

        return follow(self._group, self._series, load, last, latest_only, float(patience))

    def _survey(self) -> list[Any]:
        """Return the complete steps, the later ones that have lost their manifest, and `own_step`."""
        series = self._series
        complete = series.complete()
        lost = series.lost(complete)
        if any(map(series.is_complete, lost)):  # Another job has just committed it.
            return self._survey()
        return [complete, lost, series.own_step()]

    def _converts(self, step: int, options: dict[str, Any]) -> bool:
        """Whether a load of a step may give other names, layouts or values than were saved."""

        def is_foreign() -> bool:
            with contextlib.suppress(CheckpointError), open_checkpoint(self.path(step)) as reader:
                return StateSummary.of(reader).framework != self._rt.backend.name
            return False

        return bool(options.keys() - {"allow_missing", "allow_extra"} or self._group.ask_first(is_foreign))

    def _check_nothing_is_saved(self) -> None:
        if self._group.rank != 0:
            if steps := self._series.complete():
                raise CheckpointError(
                    f"Rank {self._group.rank} sees {self.path(steps[-1])}, and rank 0 does not. Give every "
                    "rank the same path, on a file system that all of them share."
                )
        elif found := self._series.other_work():
            raise CheckpointError(
                f"{self.directory} has no step to resume from, but {brief(found)} looks like saved work. To "
                "start from that, load it with dc.checkpoint.load. Give the manager a directory of its own."
            )

    def _load(self, folder: Folder, like: Any, options: dict[str, Any]) -> Any:
        if self._group.world_size > 1 and self._group.ask_first(
            lambda: folder.size(names.MANIFEST) is not None
        ):
            self._group.together(lambda: check_visible(folder, names.MANIFEST, self._group, "finds"))
        # Given the folder, `load` might take another library's file there.
        return api.load(self._rt, folder.locate(names.MANIFEST), like=like, **options)


def _path_of(folder: Folder) -> Path | str:
    return folder.locate() if folder.remote else Path(folder.locate())


def _whole(name: str, value: Any, least: int) -> int:
    """Return an int, given one or an integer scalar of any framework."""
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and least <= (number := operator.index(value)) <= MAX_STEP:
            return number
    raise ArgumentError(f"{name} is {value!r:.40}. Give a whole number from {least} up.")
