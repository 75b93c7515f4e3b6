"""Finding out what a path holds."""

from distcore.checkpoint.store import files, manifest, names
from distcore.checkpoint.store.files import Folder, Path
from distcore.checkpoint.store.huggingface import INDEX, INDEX_SUFFIX, SINGLE_FILE, SUFFIX, SafetensorsReader
from distcore.checkpoint.store.native import CheckpointReader
from distcore.checkpoint.store.problems import DamagedError, brief
from distcore.checkpoint.store.reader import Reader
from distcore.checkpoint.store.steps import Series
from distcore.errors import CheckpointError


def open_checkpoint(path: Path) -> Reader:
    """Open a checkpoint, the latest of a run, or a Hugging Face safetensors file, index or folder."""
    folder, name = files.split(path)
    if not name or folder.size(name) is None:
        folder = checkpoints_at(path)[-1]
        name = _entry_point(folder)
    try:
        return open_committed(folder) if name == names.MANIFEST else SafetensorsReader(folder, name)
    except BaseException:
        folder.close()
        raise


def checkpoints_at(path: Path) -> list[Folder]:
    """Return the complete checkpoints in a run's directory, oldest first, or else just the path."""
    folder, series = files.open_folder(path), Series(path)
    steps = [] if manifest.committed_id(folder) else series.complete()
    return [series.folder(step) for step in steps] or [folder]


def open_committed(folder: Folder) -> CheckpointReader:
    """Open a checkpoint, and nothing else that the folder may hold."""
    found = manifest.read(folder)
    if found is None:
        where = folder.locate(names.MANIFEST)
        raise DamagedError(f"{where} is missing: the save did not finish, or it was removed.")
    return CheckpointReader(folder, found)


def _entry_point(folder: Folder) -> str:
    """Return the name of the file to open first."""
    has_manifest = folder.size(names.MANIFEST) is not None
    if has_manifest and not manifest.is_foreign(folder):
        return names.MANIFEST
    where, listed = (
        folder.locate(),
        sorted(n for n in folder.names() if n.isprintable() and not n.startswith(".")),
    )
    if any(map(names.save_id_of, listed)):
        return names.MANIFEST
    models = (
        [name for name in (SINGLE_FILE, INDEX) if name in listed][:1]
        or [name for name in listed if name.endswith(INDEX_SUFFIX)]
        or [name for name in listed if name.endswith(SUFFIX)]
    )
    if len(models) > 1:
        raise CheckpointError(
            f"{where} holds several models, or shards but no index: {brief(models)}. Name one."
        )
    if models or has_manifest:
        return models[0] if models else names.MANIFEST
    raise DamagedError(
        f"There is no checkpoint at {where}: found no {names.MANIFEST} and no safetensors file."
    )
