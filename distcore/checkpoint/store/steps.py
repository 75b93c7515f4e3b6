"""A series of checkpoints: one folder per step, inside one directory."""

import re
from collections.abc import Collection

from distcore.checkpoint.store import cleanup, documents, manifest, names
from distcore.checkpoint.store.files import Folder, Path, open_folder

MAX_STEP = 10**18
FINISHED = "distcore-finished.json"

_STEP = re.compile(r"step-([0-9]{8,19})")


class Series:
    """The checkpoints of one run. Nothing here communicates."""

    def __init__(self, directory: Path) -> None:
        self._directory = open_folder(directory)
        self.path = self._directory.locate()

    def folder(self, step: int) -> Folder:
        """Return the place of a step's checkpoint."""
        return self._directory.child(_name(step))

    def started(self) -> list[int]:
        """Return the steps that have a folder, oldest first."""
        matches = filter(None, map(_STEP.fullmatch, self._directory.names()))
        return sorted(int(match[1]) for match in matches if _name(int(match[1])) == match[0])

    def complete(self) -> list[int]:
        """Return the steps whose save was committed, oldest first."""
        return [step for step in self.started() if self.is_complete(step)]

    def is_complete(self, step: int) -> bool:
        """Whether a step has a manifest."""
        return self.folder(step).size(names.MANIFEST) is not None

    def save_id(self, step: int) -> str | None:
        """Return what changes when a step is saved again, or None if it is not complete."""
        return manifest.committed_id(self.folder(step))

    def has_lost_manifest(self, step: int) -> bool:
        """Whether a step has data but no manifest, and no sign of a save that is running or was cut short."""
        endings = {name.rpartition(".")[2] for name in self.folder(step).names() if names.save_id_of(name)}
        return endings == {"safetensors"} and not self.is_complete(step)

    def clear_partial(self) -> None:
        """Remove what unfinished saves left behind. No save may be running."""
        for step in self.started():
            (cleanup.clear_partial if self.is_complete(step) else cleanup.remove)(self.folder(step))

    def prune(self, saved: int, keep: int, damaged: Collection[int]) -> None:
        """Remove all but the last `keep` checkpoints up to the one just saved. Damaged ones do not count."""
        steps = [step for step in self.complete() if step <= saved]
        oldest_kept = [step for step in steps if step not in damaged][-keep:][:1]
        for step in steps:
            if [step] < oldest_kept:
                cleanup.remove(self.folder(step))

    def is_finished(self) -> bool:
        """Whether the run is marked as having saved its last checkpoint."""
        return self._directory.size(FINISHED) is not None

    def mark_finished(self, step: int) -> None:
        """Say that no checkpoint follows this step."""
        self._directory.put(FINISHED, [documents.dumps({"step": step}) + b"\n"])

    def mark_running(self) -> None:
        """Undo `mark_finished`."""
        if self.is_finished():
            self._directory.delete(FINISHED)


def _name(step: int) -> str:
    return f"step-{step:08d}"
