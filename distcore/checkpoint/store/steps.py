"""A series of checkpoints: one folder per step, inside one directory."""

import contextlib
import os
import re

from distcore.checkpoint.store import cleanup, manifest, names
from distcore.checkpoint.store.files import Path, open_folder
from distcore.checkpoint.store.folder import Folder
from distcore.checkpoint.store.problems import DamagedError
from distcore.errors import CheckpointError

MAX_STEP = 10**18
FINISHED = "distcore-finished.json"

_STEP = re.compile(r"step-([0-9]{8,19})")
_CHECKPOINT = re.compile(
    r".+\.(safetensors|distcp|ckpt|keras|weights\.h5|data-[0-9]+-of-[0-9]+)|pytorch_model.*\.bin"
    r"|_CHECKPOINT_METADATA|(step|checkpoint|ckpt|global_step)[-_=]?[0-9]+.*"
    r"|.*ckpt_dev-[0-9]+-of-[0-9]+\..*\.safetensors.+"  # While rsync or the like is copying it.
)
"""What distcore, PyTorch, Lightning, Hugging Face, DeepSpeed, Orbax, Keras and TensorFlow name their work."""
_TENSORS = re.compile(r".+\.(pt|pth|pth\.tar|h5|hdf5|msgpack|npz)")
"""These may as well be a data set, so they count only in the run's own directory and in a step's."""
_REPORT = re.compile(r".+\.(png|jpe?g|gif|svg|pdf|mp4|wav|txt|log|csv|jsonl?|html|py|sh)")
"""Samples and logs are often named after a step too."""
_MAX_SEARCHED_FOLDERS = 256


class Series:
    """The checkpoints of one run. Nothing here communicates, or changes a file."""

    def __init__(self, directory: Path) -> None:
        self.directory = open_folder(directory)
        self.path = self.directory.locate()

    def folder(self, step: int) -> Folder:
        """Return the place of a step's checkpoint."""
        return self.directory.child(_name(step))

    def started(self) -> list[int]:
        """Return the steps that have a folder, oldest first."""
        return sorted(step for step in map(_step_of, self.directory.names()) if step is not None)

    def complete(self) -> list[int]:
        """Return the steps whose save was committed, oldest first."""
        started = self.started()
        found = self.directory.map(self.is_complete, started)
        return [step for step, is_complete in zip(started, found, strict=True) if is_complete]

    def is_complete(self, step: int) -> bool:
        """Whether a step has a manifest."""
        return self.folder(step).size(names.MANIFEST) is not None

    def save_id(self, step: int) -> str | None:
        """Return what changes when a step is saved again, or None if it is not complete."""
        return manifest.committed_id(self.folder(step))

    def holds_work(self, step: int) -> bool:
        """Whether a step is complete, or has data with no sign of a save that is running or was cut short."""
        return cleanup.has_data_of_a_finished_save(self.folder(step).names()) or self.is_complete(step)

    def shapes(self, step: int) -> dict[str, tuple[int, ...]] | None:
        """Return the shape of each tensor of a step, unless it is gone or damaged."""
        with contextlib.suppress(DamagedError):
            if found := manifest.read(self.folder(step)):
                return {tensor.key: tuple(tensor.shape) for tensor in found.tensors}
        return None

    def lost(self, complete: list[int]) -> list[int]:
        """Return the steps after the last complete one that hold data without a manifest."""
        last = max(complete, default=-1)
        newer = [step for step in self.started() if step > last]
        has_work = self.directory.map(self.holds_work, newer)
        return [step for step, found in zip(newer, has_work, strict=True) if found]

    def linked(self) -> set[int]:
        """Return the steps that a symbolic link in the directory, such as ``best``, leads to or into."""
        children = [] if self.directory.remote else map(self.directory.child, self.directory.names())
        root = os.path.realpath(self.path)
        targets = [
            os.path.relpath(os.path.realpath(each.locate()), root) for each in children if each.is_link()
        ]
        return {step for path in targets if (step := _step_of(path.partition(os.sep)[0])) is not None}

    def own_step(self) -> int | None:
        """Return its step, if the directory is not a run but one checkpoint of a run."""
        step = _step_of(self.directory.split()[1])
        return step if step is not None and self.directory.size(names.MANIFEST) is not None else None

    def checkpoints(self) -> list[Folder]:
        """Return the complete checkpoints, oldest first, or else just the directory.

        The directory may hold steps and a checkpoint of its own. Then whichever was saved last counts.
        """
        steps = [] if self.own_step() is not None else list(map(self.folder, self.complete()))
        if (
            steps
            and manifest.committed_id(self.directory)
            and _saved_at(self.directory) > _saved_at(steps[-1])
        ):
            return [*steps, self.directory]
        return steps or [self.directory]

    def other_work(self) -> str | None:
        """Return the path of something that looks like saved work, in a directory without a complete step."""
        listed = sorted(self.directory.names())
        if found := _work_among([name for name in listed if _step_of(name) is None], _TENSORS):
            return self.directory.locate(found)
        # A name with an extension is a file's, and listing it would only cost a request.
        inner = [name for name in listed if not re.search(r"\.[A-Za-z]\w*$", name)]
        inner.sort(key=lambda name: _step_of(name) is None)
        return next(filter(None, self.directory.map(self._work_in, inner[:_MAX_SEARCHED_FOLDERS])), None)

    def is_finished(self) -> bool:
        """Whether the run is marked as having saved its last checkpoint."""
        return self.directory.size(FINISHED) is not None

    def _work_in(self, name: str) -> str | None:
        folder, is_step = self.directory.child(name), _step_of(name) is not None
        if is_step and folder.is_link():  # What it points to may be on a disk that is not mounted.
            return folder.locate()
        try:
            found = _work_among(listed := sorted(folder.names()), _TENSORS if is_step else _CHECKPOINT)
            if not found and (number := next(filter(str.isdecimal, listed), None)):  # As Orbax names a step.
                found = number if folder.child(number).size("_CHECKPOINT_METADATA") is not None else None
        except CheckpointError:  # Such as lost+found, which only root may list.
            if is_step or folder.remote:
                raise
            return None
        return found and folder.locate(found)


def _work_among(listed: list[str], also: re.Pattern[str]) -> str | None:
    unfinished = cleanup.unfinished(listed) if names.MANIFEST not in listed else set()
    candidates = [name for name in listed if names.save_id_of(name) not in unfinished]
    looks_saved = (name for name in candidates if _CHECKPOINT.fullmatch(name) or also.fullmatch(name))
    return next((name for name in looks_saved if not _REPORT.fullmatch(name)), None)


def _saved_at(folder: Folder) -> float:
    """A copy changes the times of files, so the manifest's own word goes first."""
    with contextlib.suppress(DamagedError):
        if (found := manifest.read(folder)) and found.saved_at is not None:
            return found.saved_at
    file = folder.stat(names.MANIFEST)
    return file.modified if file else 0.0


def _name(step: int) -> str:
    return f"step-{step:08d}"


def _step_of(name: str) -> int | None:
    match = _STEP.fullmatch(name)
    return int(match[1]) if match and _name(int(match[1])) == name else None
