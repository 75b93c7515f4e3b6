"""Removing files that distcore wrote and that are provably of no use, and no others.

Data without a manifest may be a good checkpoint that is still being copied. It counts as useless only beside
a *marker*: any other file of the same save, which exists only while the save or its removal is under way.
"""

import contextlib
from collections.abc import Callable, Sequence

from distcore.checkpoint.store import manifest, names
from distcore.checkpoint.store.folder import STAGED, Folder
from distcore.checkpoint.store.lease import Lease
from distcore.errors import CheckpointError


def sweep(folder: Folder, unwanted: Callable[[str], bool]) -> None:
    """Remove the checkpoint files whose names are unwanted. What cannot go now is left to a later sweep."""
    with contextlib.suppress(CheckpointError):
        _delete(folder, [name for name in folder.names() if names.save_id_of(name) and unwanted(name)])


def unfinished(listed: Sequence[str]) -> set[str]:
    """Return the saves that have a marker among some files."""
    return {save for name in listed if (save := names.save_id_of(name)) and not names.is_data(name)}


def has_data_of_a_finished_save(listed: Sequence[str]) -> bool:
    """Whether some files include data that has no marker."""
    return bool(set(filter(None, map(names.save_id_of, listed))) - unfinished(listed))


def clear_partial(lease: Lease) -> None:
    """Remove what unfinished saves left behind."""
    folder = lease.folder
    listed = [name for name in folder.names() if names.save_id_of(name)]
    if not (saves := unfinished(listed)):
        return
    lease.confirm()
    # Without its staged manifest, a writer that was only paused cannot commit any more.
    folder.delete_all([name for name in listed if name.endswith(".manifest" + STAGED)])
    committed = manifest.committed_id(folder)
    if committed == "":
        return
    if folder.remote and committed:
        # A request to commit may still be on its way. Only the next commit makes sure that it fails.
        _delete(folder, _apart_from(committed, [n for n in listed if names.save_id_of(n) == committed]))
    elif committed in saves:
        _delete(folder, _apart_from(committed, listed))
    else:
        _delete(folder, [name for name in listed if names.save_id_of(name) in saves])


def clear_replaced(lease: Lease, committed: str) -> None:
    """Remove all but the data of the save that has just been committed."""
    listed = [name for name in lease.folder.names() if names.save_id_of(name)]
    lease.confirm()
    _delete(lease.folder, _apart_from(committed, listed))


def remove(folder: Folder, confirm: Callable[[], None] = lambda: None) -> None:
    """Remove a checkpoint. The manifest goes first, so a crash leaves what `clear_partial` removes."""
    if folder.is_link() or manifest.is_foreign(folder):
        return
    listed = [name for name in folder.names() if names.save_id_of(name)]
    markers = [names.file_name(save, 0, 1, "writing") for save in {names.save_id_of(n) or "" for n in listed}]
    confirm()
    with contextlib.suppress(CheckpointError):  # The disk may be full, which is all the more reason to go on.
        folder.map(lambda name: folder.put(name, [], durable=False), markers)
    folder.delete(names.MANIFEST, durable=True)
    _delete(folder, list({*listed, *markers}))
    folder.delete_if_empty()


def _apart_from(committed: str, listed: Sequence[str]) -> list[str]:
    return [name for name in listed if not (names.is_data(name) and names.save_id_of(name) == committed)]


def _delete(folder: Folder, unwanted: Sequence[str]) -> None:
    """The markers go last, so that they explain whatever a crash leaves."""
    folder.delete_all([name for name in unwanted if names.is_data(name)])
    folder.delete_all([name for name in unwanted if not names.is_data(name)])
