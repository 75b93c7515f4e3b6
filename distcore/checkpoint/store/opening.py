"""Finding out what a path holds."""

from distcore.checkpoint.store import files, manifest, names
from distcore.checkpoint.store.files import Folder, Path
from distcore.checkpoint.store.formats import finding
from distcore.checkpoint.store.native import CheckpointReader
from distcore.checkpoint.store.problems import DamagedError
from distcore.checkpoint.store.reader import Reader
from distcore.checkpoint.store.steps import Series


def open_checkpoint(path: Path) -> Reader:
    """Open a checkpoint, the latest of a run, or another library's file, index or folder."""
    folder, name = files.split(path)
    is_file = bool(name) and folder.size(name) is not None
    if name == names.MANIFEST and (is_file or not folder.child(name).names()):
        return open_committed(folder)
    if not is_file:
        folder = checkpoints_at(path)[-1]
    try:
        return finding.open_file(folder, name) if is_file else _open_folder(folder)
    except BaseException:
        folder.close()
        raise


def checkpoints_at(path: Path) -> list[Folder]:
    """Return the complete checkpoints in a run's directory, oldest first, or else just the path."""
    return Series(path).checkpoints()


def open_committed(folder: Folder) -> CheckpointReader:
    """Open a checkpoint, and nothing else that the folder may hold."""
    found = manifest.read(folder)
    if found is None:
        where = folder.locate(names.MANIFEST)
        raise DamagedError(f"{where} is missing: the save did not finish, or it was removed.")
    return CheckpointReader(folder, found)


def _open_folder(folder: Folder) -> Reader:
    has_manifest = folder.size(names.MANIFEST) is not None
    if has_manifest and not manifest.is_foreign(folder):
        return open_committed(folder)
    listed = folder.names()
    is_ours = any(map(names.save_id_of, listed))
    if reader := None if is_ours else finding.open_folder(folder, listed):
        return reader
    if is_ours or has_manifest:
        return open_committed(folder)
    raise DamagedError(
        f"There is no checkpoint at {folder.locate()}: found no {names.MANIFEST}, and no files of "
        "safetensors, PyTorch, Orbax or Keras."
    )
