"""Loading each checkpoint of a run as another job saves it."""

import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from distcore.checkpoint.store import CheckpointGroup
from distcore.checkpoint.store.problems import DamagedError, OverwriteError
from distcore.checkpoint.store.steps import Series
from distcore.errors import CheckpointError, CommunicationTimeoutError

_PAUSE_SECONDS = 0.2
_REMOTE_PAUSE_SECONDS = 2.0
"""An object store charges for each request."""


def warn_damaged(problem: str, step: int) -> None:
    """Tell the caller of a manager's method that a checkpoint is not used."""
    warnings.warn(
        f"Passing over the damaged checkpoint of step {step}. {problem}", RuntimeWarning, stacklevel=3
    )


def follow(
    group: CheckpointGroup,
    series: Series,
    load: Callable[[int], Any],
    last: int,
    latest_only: bool,
    patience: float,
) -> Iterator[tuple[int, Any]]:
    """Yield each step after `last` with what `load` makes of it. Rank 0 chooses for all.

    The last step comes again if the trainer has replaced it, as `finish` does after a final change.
    """
    loaded = None
    """The save that was last yielded."""
    refused: dict[int, str] = {}
    """The damaged saves, by step. A trainer that falls back saves those steps again."""
    deadline = time.monotonic() + patience

    def look() -> list[Any]:
        finished = series.is_finished()  # First, so that no checkpoint can come in between.
        later = [step for step in series.started() if step > last]
        if finished and loaded and not later:
            later = [last] if series.save_id(last) != loaded else []
        saves = zip(later, series.directory.map(series.save_id, later), strict=True)
        waiting = [(step, save) for step, save in saves if save not in (None, refused.get(step))]
        return [waiting[-1:] if latest_only else waiting[:1], finished, time.monotonic() > deadline]

    while True:
        waiting, finished, late = group.ask_first(look)
        if waiting:
            ((step, save),) = waiting
            try:
                state = load(step)
            except OverwriteError:
                raise
            except CheckpointError as error:
                if group.ask_first(functools.partial(series.save_id, step)) != save:
                    continue  # It was pruned or replaced meanwhile.
                if not isinstance(error, DamagedError):
                    raise
                refused[step] = save
                warn_damaged(str(error), step)
                continue
            if group.ask_first(functools.partial(series.save_id, step)) not in (save, None):
                continue  # Either save may have been loaded.
            last, loaded = step, save
            yield step, state
            deadline = time.monotonic() + patience
        elif finished:
            return
        elif late:
            raise CommunicationTimeoutError(
                f"No new checkpoint came to {series.path} within {patience:g} s, and the run is not "
                "finished. Check that the trainer runs and calls finish, or give follow a longer timeout."
            )
        else:
            time.sleep(min(_REMOTE_PAUSE_SECONDS if series.directory.remote else _PAUSE_SECONDS, patience))
