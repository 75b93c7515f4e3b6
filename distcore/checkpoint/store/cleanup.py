"""Removing files that distcore wrote, and no others."""

import contextlib
from collections.abc import Callable

from distcore.checkpoint.store import manifest, names
from distcore.checkpoint.store.files import Folder
from distcore.errors import CheckpointError


def sweep(folder: Folder, unwanted: Callable[[str], bool]) -> None:
    """Remove the checkpoint files whose names are unwanted. What cannot go now is left to a later sweep."""
    with contextlib.suppress(CheckpointError):
        for name in folder.names():
            if names.save_id_of(name) and unwanted(name):
                with contextlib.suppress(CheckpointError):
                    folder.delete(name)


def clear_partial(folder: Folder) -> None:
    """Remove what unfinished saves left behind. No save to the folder may be running."""
    committed = manifest.committed_id(folder)
    if committed != "":
        sweep(folder, lambda name: names.save_id_of(name) != committed or not name.endswith(".safetensors"))


def remove(folder: Folder) -> None:
    """Remove a checkpoint, complete or not. The manifest goes first, so a crash leaves a partial one."""
    if not manifest.is_foreign(folder):
        folder.delete(names.MANIFEST, durable=True)
        sweep(folder, lambda name: True)
        folder.delete_if_empty()
