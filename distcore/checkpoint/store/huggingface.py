"""Reading plain safetensors: one file, or shards with an index, as Hugging Face models are published."""

import contextlib
import functools
import json
from typing import Any

from distcore.checkpoint.store import documents, packing
from distcore.checkpoint.store.datafile import DataFile
from distcore.checkpoint.store.folder import Folder
from distcore.checkpoint.store.header import PACKED_BITS
from distcore.checkpoint.store.problems import Invalid, brief, error_context
from distcore.checkpoint.store.reader import Fill, Pieces, Reader, TensorInfo
from distcore.checkpoint.store.slices import Box, full_box
from distcore.errors import CheckpointError

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
SINGLE_FILE = "model" + SUFFIX
INDEX = "model" + INDEX_SUFFIX
CONFIG = "config.json"
FRAMEWORKS = {"flax": "jax", "tf": "tensorflow", "pt": "torch"}
"""By what the ``format`` in a file's metadata calls them."""


class SafetensorsReader(Reader):
    """Whole tensors in files without checksums."""

    format = "safetensors"

    def __init__(self, folder: Folder, name: str) -> None:
        super().__init__(folder, folder.locate(name))
        index = read_index(folder, name) if name.endswith(".json") else None
        shards = [name] if index is None else sorted(set(index.values()))
        self._files = dict(zip(shards, folder.map(functools.partial(DataFile, folder), shards), strict=True))
        self._shards = dict.fromkeys(self._files[name].entries, name) if index is None else index
        tensors = {}
        for key, shard in self._shards.items():
            entry = self._files[shard].entries.get(key)
            if entry is None:
                raise self._files[shard].damaged(f"it lacks {brief(key)}, which {name} lists")
            tensors[key] = TensorInfo(entry.shape, entry.dtype)
        self.meaning = {k: text for file in self._files.values() for k, text in file.metadata.items()}
        self.framework = FRAMEWORKS.get(self.meaning.get("format", ""))
        # Of tied tensors, the safetensors library saves one and notes the others' names in the metadata.
        noted = {alias: key for alias, key in self.meaning.items() if alias != "format"}
        self.aliases = {alias: key for alias, key in noted.items() if key in tensors and alias not in tensors}
        self.tensors = tensors | {alias: tensors[key] for alias, key in self.aliases.items()}

    def _locate(self, key: str, box: Box) -> Fill:
        file = self._files[self._shards[key]]
        entry = file.entries[key]
        if entry.dtype in PACKED_BITS:
            return functools.partial(packing.read, file, entry, box)
        return Pieces([(file, entry, full_box(entry.shape))], box)


def read_config(folder: Folder, *, strict: bool = False) -> dict[str, Any]:
    """Return the configuration beside a model. A broken one counts as empty, unless `strict`."""
    with contextlib.suppress(ValueError, RecursionError):
        if type(config := json.loads(folder.read(CONFIG, documents.MAX_DOCUMENT_BYTES) or b"{}")) is dict:
            return config
    if strict:
        raise CheckpointError(f"{folder.locate(CONFIG)} is not a JSON object. Repair it or copy it again.")
    return {}


def read_index(folder: Folder, name: str, suffix: str = SUFFIX, *, lists: bool = False) -> dict[str, Any]:
    """Return the file that holds each tensor. With `lists`, as in Keras's index, there may be several."""
    with error_context(folder.locate(name), "is not a valid index"):
        document = documents.parse(folder.read(name, documents.MAX_DOCUMENT_BYTES + 1) or b"")
        index = documents.expect(document.get("weight_map"), dict, "'weight_map'")
        for key, value in index.items():
            shards = value if lists and type(value) is list else [value]
            for shard in shards:
                check_shard(key, shard, suffix)
            index[key] = shards if lists else value
    return index


def check_shard(key: str, shard: Any, suffix: str) -> None:
    """Refuse an entry of an index unless it names a file of the right kind beside the index."""
    if not (type(shard) is str and shard.endswith(suffix) and shard.isprintable() and len(shard) < 256):
        raise Invalid(f"{brief(key)} is in {brief(shard)}, which is not a {suffix[1:] or 'valid'} file")
    if "/" in shard or "\\" in shard or shard in ("", ".", ".."):
        raise Invalid(f"the path {brief(shard)} is outside the index's directory")
