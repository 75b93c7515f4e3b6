"""Reading plain safetensors: one file, or shards with an index, as Hugging Face models are published."""

from collections.abc import Mapping

from distcore.checkpoint.store import documents
from distcore.checkpoint.store.contents import TensorInfo
from distcore.checkpoint.store.datafile import DataFile
from distcore.checkpoint.store.files import Folder
from distcore.checkpoint.store.problems import DamagedError, Invalid, brief
from distcore.checkpoint.store.progress import Progress, counter, silent
from distcore.checkpoint.store.reader import Piece, Reader
from distcore.checkpoint.store.slices import Box, checked_box
from distcore.errors import CheckpointError

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
SINGLE_FILE = "model" + SUFFIX
INDEX = "model" + INDEX_SUFFIX


class SafetensorsReader(Reader):
    """Whole tensors in files without checksums."""

    format = "safetensors"

    def __init__(self, folder: Folder, name: str) -> None:
        super().__init__(folder, folder.locate(name))
        index = read_index(folder, name) if name.endswith(".json") else None
        shards = [name] if index is None else sorted(set(index.values()))
        self._files = {shard: DataFile(folder, shard) for shard in shards}
        self._homes = dict.fromkeys(self._files[name].entries, name) if index is None else index
        tensors = {}
        for key, shard in self._homes.items():
            entry = self._files[shard].entries.get(key)
            if entry is None:
                raise self._files[shard].damaged(f"it lacks {brief(key)}, which {name} lists")
            tensors[key] = TensorInfo(entry.shape, entry.dtype)
        self.meaning = {k: text for file in self._files.values() for k, text in file.metadata.items()}
        # Of tied tensors, the safetensors library saves one and notes the others' names in the metadata.
        noted = {alias: key for alias, key in self.meaning.items() if alias != "format"}
        self.aliases = {alias: key for alias, key in noted.items() if key in tensors and alias not in tensors}
        self.tensors = tensors | {alias: tensors[key] for alias, key in self.aliases.items()}

    def verify(self, progress: Progress = silent) -> list[str]:
        problems = []
        advance = counter(progress, sum(e.nbytes for f in self._files.values() for e in f.entries.values()))
        for file in self._files.values():
            try:
                for entry in file.entries.values():
                    for chunk in file.chunks(entry.offset, entry.offset + entry.nbytes):
                        advance(len(chunk))
            except CheckpointError as error:
                problems.append(str(error))
        return problems

    def _pieces(self, key: str, box: Box) -> list[Piece]:
        file = self._files[self._homes[key]]
        return [(file, file.entries[key], checked_box((), file.entries[key].shape))]


def read_index(folder: Folder, name: str) -> Mapping[str, str]:
    """Return the file that holds each tensor."""
    try:
        document = documents.parse(folder.read(name, documents.MAX_DOCUMENT_BYTES + 1) or b"")
        homes = documents.expect(document.get("weight_map"), dict, "'weight_map'")
        for key, shard in homes.items():
            if not (
                type(shard) is str and shard.endswith(SUFFIX) and shard.isprintable() and len(shard) < 256
            ):
                raise Invalid(f"{brief(key)} is in {brief(shard)}, which is not a safetensors file")
            if "/" in shard or "\\" in shard:
                raise Invalid(f"the path {brief(shard)} is outside the index's directory")
    except Invalid as problem:
        raise DamagedError(f"{folder.locate(name)} is not a valid index: {problem}.") from None
    return homes
