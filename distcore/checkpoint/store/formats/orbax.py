"""Reading Orbax checkpoints: one pytree, a step with several items, or the latest step of a manager."""

import re
from typing import Any

import numpy as np

from distcore.checkpoint.store import documents
from distcore.checkpoint.store.documents import MAX_DOCUMENT_BYTES
from distcore.checkpoint.store.folder import Folder
from distcore.checkpoint.store.formats import zarr
from distcore.checkpoint.store.formats.streams import library
from distcore.checkpoint.store.header import DTYPES
from distcore.checkpoint.store.problems import Invalid, Unsupported, brief, error_context
from distcore.checkpoint.store.reader import Fill, Reader, TensorInfo
from distcore.checkpoint.store.slices import Box

TREE = "_METADATA"
STEP = "_CHECKPOINT_METADATA"

_UNFINISHED = ".orbax-checkpoint-tmp"
_COMMITTED = "commit_success.txt"
_STEP_NAME = re.compile(r"(?:.+_)?([0-9]{1,18})")
_EMPTY: dict[str, Any] = {"None": None, "NamedTuple": None, "Dict": {}, "List": [], "Tuple": ()}
_ARRAYS = ("jax.Array", "np.ndarray", "scalar")


def is_checkpoint(folder: Folder) -> bool:
    """Whether a folder is a pytree or a step."""
    return any(folder.size(name) is not None for name in (TREE, STEP))


def latest_step(folder: Folder, names: list[str]) -> Folder | None:
    """Return the last finished step in a manager's folder, if it is one."""
    steps = sorted((int(found[1]), name) for name in names if (found := _STEP_NAME.fullmatch(name)))
    children = (folder.child(name) for _, name in reversed(steps))
    return next((child for child in children if is_checkpoint(child) and _is_finished(child)), None)


def _is_finished(folder: Folder) -> bool:
    """Orbax renames a folder when it is complete. Where there is no rename, it adds a file."""
    if _UNFINISHED in folder.locate():
        return False
    if folder.size(_COMMITTED) is not None:
        return True
    with error_context(folder.locate(STEP)):
        step = folder.read(STEP, MAX_DOCUMENT_BYTES + 1)
        return step is None or documents.parse(step).get("commit_timestamp_nsecs", 0) is not None


class OrbaxReader(Reader):
    """The keys start with the name of their item, if a step has several."""

    format = "Orbax"
    framework = "jax"

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder, folder.locate())
        self.id = folder.locate().rstrip("/").rpartition("/")[2]
        self._stores: dict[str, zarr.Files] = {}
        self._arrays: dict[str, tuple[str, zarr.Array]] = {}
        self._kept: dict[Any, np.ndarray] = {}
        with error_context(self.path):
            if not _is_finished(folder):
                raise Invalid("its save did not finish")
            library("tensorstore")
            self._add_items(folder)

    def check_files(self, rank: int = 0, world_size: int = 1) -> None:
        for where, store in self._stores.items():
            if isinstance(store, zarr.Database):
                with error_context(where):
                    store.check_files(rank, world_size)

    def _add_items(self, folder: Folder) -> None:
        if folder.size(TREE) is not None:
            return self._add_tree(folder, ())
        children = {name: folder.child(name) for name in sorted(folder.names()) if folder.size(name) is None}
        trees = [name for name, child in children.items() if child.size(TREE) is not None]
        if not trees:
            raise Unsupported(f"it has no pytree with a {TREE} file. Restore it with Orbax and save it again")
        for name, child in children.items():
            if name in trees:
                self._add_tree(child, (name,) if trees[1:] else ())
            elif name != "metrics":
                self.skipped[name] = "an item that is no pytree"

    def _add_tree(self, folder: Folder, prefix: tuple[str, ...]) -> None:
        with error_context(where := folder.locate()), zarr.decoding(TREE):
            document = documents.parse(folder.read(TREE, MAX_DOCUMENT_BYTES + 1) or b"")
            texts = documents.parse(folder.read("_strings.json", MAX_DOCUMENT_BYTES + 1) or b"{}")
            has_database = document.get("use_ocdbt", folder.size(zarr.MANIFEST) is not None)
            store = self._stores[where] = zarr.Database(folder) if has_database else zarr.Files(folder)
            version = 3 if document.get("use_zarr3") else 2
            is_dense = bool(document.get("store_array_data_equal_to_fill_value"))
            for leaf in document["tree_metadata"].values():
                name = ".".join(str(each["key"]) for each in leaf["key_metadata"])
                kind = leaf["value_metadata"]["value_type"]
                key = self._claim(".".join([*prefix, name]))
                if kind in _EMPTY:
                    self.values[key] = _EMPTY[kind]
                elif kind == "string":
                    self.values[key] = documents.expect(texts[name], str, brief(name))
                elif leaf["value_metadata"].get("skip_deserialize"):
                    raise Unsupported(
                        f"an early Orbax put {brief(name)} in a file of its own format. Restore the "
                        "checkpoint with Orbax and save it again"
                    )
                elif kind not in _ARRAYS and store.get(f"{name}/{zarr.DOCUMENTS[version]}", 1 << 20) is None:
                    self.skipped[key] = str(kind)[:200]
                else:
                    self._add_array(key, where, zarr.Array(store, name, version, is_dense), kind == "scalar")

    def _add_array(self, key: str, where: str, array: zarr.Array, is_number: bool) -> None:
        if is_number and not array.shape and array.dtype != "complex64":
            array.read((), number := np.empty((), DTYPES[array.dtype]), {})
            self.values[key] = number.item()
        else:
            self.tensors[key] = TensorInfo(array.shape, array.dtype, None, array.chunks)
            self._arrays[key] = where, array

    def _locate(self, key: str, box: Box) -> Fill:
        where, array = self._arrays[key]
        with error_context(where):
            array.check(box)

        def fill(out: np.ndarray) -> None:
            kept = {name: chunk for name, chunk in self._kept.items() if name[0] is array}
            self._kept = {}
            with error_context(where):
                self._kept = array.read(box, out, kept)

        return fill
