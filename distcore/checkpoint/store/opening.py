"""Finding out what a path holds."""

from distcore.checkpoint.store import files, manifest, names
from distcore.checkpoint.store.files import Folder, Path
from distcore.checkpoint.store.huggingface import INDEX_SUFFIX, SUFFIX, SafetensorsReader
from distcore.checkpoint.store.native import CheckpointReader
from distcore.checkpoint.store.problems import DamagedError, brief
from distcore.checkpoint.store.reader import Reader
from distcore.checkpoint.store.steps import step_of
from distcore.errors import CheckpointError


def open_checkpoint(path: Path) -> Reader:
    """Open a checkpoint's directory, or a Hugging Face model: a safetensors file, an index, or their folder."""
    folder, name = files.split(path)
    if not name or folder.size(name) is None:
        folder, name = files.open_folder(path), names.MANIFEST
    try:
        if name != names.MANIFEST:
            return SafetensorsReader(folder, name)
        if not (manifest.is_foreign(folder) and _models(folder)) and (found := manifest.read(folder)):
            return CheckpointReader(folder, found)
        return SafetensorsReader(folder, _only_model(folder))
    except BaseException:
        folder.close()
        raise


def _models(folder: Folder) -> list[str]:
    """Return the files from which a Hugging Face model in this folder might be opened."""
    foreign = sorted(name for name in folder.names() if name.isprintable() and not names.save_id_of(name))
    for usual in ("model" + SUFFIX, "model" + INDEX_SUFFIX):
        if usual in foreign:
            return [usual]
    return [n for n in foreign if n.endswith(INDEX_SUFFIX)] or [n for n in foreign if n.endswith(SUFFIX)]


def _only_model(folder: Folder) -> str:
    where, listed, models = folder.locate(), folder.names(), _models(folder)
    if any(map(names.save_id_of, listed)):
        raise DamagedError(
            f"{folder.locate(names.MANIFEST)} is missing: the save did not finish, or it was removed."
        )
    if len(models) == 1:
        return models[0]
    if models:
        raise CheckpointError(
            f"{where} holds several models or shards without an index: {brief(models)}. Name one."
        )
    if steps := sorted(name for name in listed if step_of(name) is not None):
        raise CheckpointError(
            f"{where} holds a series of checkpoints. Name one, such as {folder.locate(steps[-1])}."
        )
    raise DamagedError(
        f"There is no checkpoint at {where}: found neither {names.MANIFEST} nor a safetensors file."
    )
