"""Finding out what a path holds, and which library wrote it."""

import re

from distcore.checkpoint.store import documents, files, huggingface, manifest, names
from distcore.checkpoint.store.files import Path
from distcore.checkpoint.store.folder import Folder
from distcore.checkpoint.store.formats import keras, orbax, torch_distributed, torch_file
from distcore.checkpoint.store.formats.streams import ZIP_MAGIC, Archive, Window
from distcore.checkpoint.store.formats.torch_save import TorchReader
from distcore.checkpoint.store.huggingface import SafetensorsReader
from distcore.checkpoint.store.native import CheckpointReader
from distcore.checkpoint.store.problems import DamagedError, Invalid, Unsupported, brief, error_context
from distcore.checkpoint.store.reader import Reader
from distcore.checkpoint.store.steps import Series
from distcore.errors import CheckpointError

_USUAL_NAMES = (
    huggingface.SINGLE_FILE,
    huggingface.INDEX,
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""In the order in which `from_pretrained` looks for them."""
_KINDS = [
    re.compile(pattern)
    for pattern in (
        r".*\.safetensors\.index(\.\w+)?\.json",
        r".*\.safetensors",
        r".*\.bin\.index(\.\w+)?\.json|.*\.weights\.json",
        r"(?!training_args\.bin).*\.(bin|pt|pth|ckpt|h5|keras)",
    )
]
"""Of the files in a folder, the first kind that it has counts."""
_SHARD = re.compile(r".*-[0-9]{5}-of-(?!00001)[0-9]{5}\.\w+")
_OTHERS = {
    b"version https://git": "it is a Git LFS pointer. Fetch the weights with `git lfs pull`",
    b"\x1f\x8b\x08": "it is compressed with gzip. Unpack it first",
    b"GGUF": "it is a GGUF file. Give the model's safetensors",
}


def open_checkpoint(path: Path) -> Reader:
    """Open a checkpoint, the latest of a run, or another library's file, index or folder."""
    folder, name = files.open_folder(path).split()
    is_file = bool(name) and folder.size(name) is not None
    if name == names.MANIFEST and (is_file or not folder.child(name).names()):
        return open_committed(folder)
    if not is_file:
        folder = Series(path).checkpoints()[-1]
    try:
        return _open_file(folder, name) if is_file else _open_folder(folder)
    except BaseException:
        folder.close()
        raise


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
    if reader := None if is_ours else _open_model(folder, listed):
        return reader
    if is_ours or has_manifest:
        return open_committed(folder)
    raise DamagedError(
        f"There is no checkpoint at {folder.locate()}: found no {names.MANIFEST}, and no files of "
        "safetensors, PyTorch, Orbax or Keras."
    )


def _open_file(folder: Folder, name: str) -> Reader:
    """Open a file by what it holds, since people name these files in many ways."""
    if name in (torch_distributed.METADATA, orbax.TREE, orbax.STEP):
        return _open_model(folder, folder.names()) or SafetensorsReader(folder, name)
    if name.endswith(keras.INDEX_SUFFIX):
        return keras.KerasReader(folder, name)
    if name.endswith(".json"):
        is_pytorchs = re.search(r"\.(bin|pt|pth)\.index\.", name)
        return TorchReader(folder, name) if is_pytorchs else SafetensorsReader(folder, name)
    with error_context(folder.locate(name)):
        window = Window.of(folder, name)
        start = window.take(0, 32)
        if start[8:9] == b"{" and not start.startswith(ZIP_MAGIC):
            return SafetensorsReader(folder, name)
        if name.endswith(torch_distributed.SUFFIX):
            raise Unsupported("it is one process's part of a checkpoint. Give the folder")
        if start.startswith(keras.MAGIC) or (
            start.startswith(ZIP_MAGIC) and keras.WEIGHTS in Archive(window).members
        ):
            return keras.KerasReader(folder, name)
        if start.startswith(ZIP_MAGIC) or torch_file.is_stream(start):
            return TorchReader(folder, name)
        if name.endswith(huggingface.SUFFIX):
            return SafetensorsReader(folder, name)
        if problem := next((text for magic, text in _OTHERS.items() if start.startswith(magic)), None):
            raise Unsupported(problem)
        if not start:
            raise Invalid("it is empty")
        raise Unsupported(
            "it is not a file of safetensors, torch.save or Keras"
            + (", but a plain pickle" if start[0] == 0x80 else "")
            + ". Load it with the library that wrote it, and save it as one of those"
        )


def _open_model(folder: Folder, names: list[str]) -> Reader | None:
    """Open the one model in a folder with these names, or return None if it has none."""
    if torch_distributed.METADATA in names and folder.size(torch_distributed.METADATA) is not None:
        return torch_distributed.TorchDistributedReader(folder)
    if any(name.endswith(torch_distributed.SUFFIX) for name in names):
        raise DamagedError(
            f"{folder.locate(torch_distributed.METADATA)} is missing: the save did not finish, it was made "
            "with use_collectives=False, or a copy left out this hidden file."
        )
    if orbax.TREE in names or orbax.STEP in names:
        return orbax.OrbaxReader(folder)
    if name := _model_among(folder, sorted(n for n in names if n.isprintable() and not n.startswith("."))):
        return _open_file(folder, name)
    step = orbax.latest_step(folder, names)
    return None if step is None else orbax.OrbaxReader(step)


def _model_among(folder: Folder, names: list[str]) -> str | None:
    chosen = (
        huggingface.read_config(folder).get("transformers_weights") if huggingface.CONFIG in names else None
    )
    if usual := [name for name in (chosen, *_USUAL_NAMES) if documents.is_text(name) and name in names]:
        return usual[0]
    for kind in _KINDS:
        found = list(filter(kind.fullmatch, names))
        if found[1:] or any(map(_SHARD.fullmatch, found)):
            raise CheckpointError(
                f"{folder.locate()} holds several models, or shards but no index: {brief(found)}. Name one."
            )
        if found:
            return found[0]
    return None
