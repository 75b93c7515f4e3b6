"""Reading `torch.save` files: one, or shards with an index, as ``pytorch_model.bin`` is published."""

import collections
import functools
from typing import Any

import numpy as np

from distcore.checkpoint.store.contents import TensorInfo
from distcore.checkpoint.store.datafile import DataFile
from distcore.checkpoint.store.documents import is_plain
from distcore.checkpoint.store.files import Folder
from distcore.checkpoint.store.formats.base import ForeignReader, blaming
from distcore.checkpoint.store.formats.streams import Window
from distcore.checkpoint.store.formats.torch_file import TorchFile
from distcore.checkpoint.store.formats.torch_objects import Skipped, Tensor
from distcore.checkpoint.store.huggingface import read_index
from distcore.checkpoint.store.problems import Invalid, brief
from distcore.checkpoint.store.progress import Progress, silent
from distcore.checkpoint.store.reader import Fill
from distcore.checkpoint.store.slices import Box, view
from distcore.errors import CheckpointError


class PickledReader(ForeignReader):
    """Objects that `torch.save` wrote, with a key for each tensor and plain value in them."""

    framework = "torch"

    def __init__(self, folder: Folder, path: str) -> None:
        super().__init__(folder, path)
        self._homes: dict[str, tuple[str, TorchFile, Tensor | np.ndarray]] = {}
        self._keys: dict[tuple[TorchFile, Tensor], str] = {}

    def _add(self, path: tuple[Any, ...], node: Any, where: str, file: TorchFile) -> None:
        """Add what a file has at a path of keys and positions."""
        key = ".".join(map(str, path))
        if isinstance(node, Tensor | np.ndarray):
            dtype = node.dtype if isinstance(node, Tensor) else node.dtype.name
            self.tensors[self._claim(key)] = TensorInfo(node.shape, dtype)
            self._homes[key] = where, file, node
            if isinstance(node, Tensor) and (first := self._keys.setdefault((file, node), key)) != key:
                self.aliases[key] = first
        elif isinstance(node, Skipped):
            self.skipped[key] = node.kind
            return
        elif _is_value(node):
            self.values[self._claim(key)] = _encoded(node)
        else:
            for name, child in node.items() if isinstance(node, dict) else enumerate(node):
                self._add((*path, name), child, where, file)
            return
        self.paths[key] = path

    def _locate(self, key: str, box: Box) -> Fill:
        where, file, tensor = self._homes[key]
        if isinstance(tensor, np.ndarray):
            return lambda out: np.copyto(out, view(tensor, box), casting="unsafe")
        with blaming(where):
            file.locate(tensor)
        return functools.partial(file.read, tensor, box)


class TorchReader(PickledReader):
    """Whole files."""

    format = "torch.save"

    def __init__(self, folder: Folder, name: str) -> None:
        super().__init__(folder, folder.locate(name))
        index = read_index(folder, name, "") if name.endswith(".json") else None
        self._files: dict[str, TorchFile] = {}
        shards = collections.defaultdict(list)
        for key, shard in (index or {}).items():
            shards[shard].append(key)
        for shard in [name] if index is None else shards:
            with blaming(where := folder.locate(shard)):
                data = DataFile(folder, shard, has_header=False)
                file = self._files[where] = TorchFile(Window(folder, shard, 0, data.size), data)
                if index is None:
                    self._add((), file.root, where, file)
                for key in shards[shard]:
                    if type(file.root) is not dict or key not in file.root:
                        raise Invalid(f"it lacks {brief(key)}, which {name} lists")
                    self._add((key,), file.root[key], where, file)

    @property
    def has_checksums(self) -> bool:
        return all(file.has_checksums for file in self._files.values())

    def verify(self, progress: Progress = silent) -> list[str]:
        problems = super().verify(progress)
        for where, file in () if problems else self._files.items():
            try:
                with blaming(where):
                    file.verify()
            except CheckpointError as error:
                problems.append(str(error))
        return problems


def _is_value(node: Any) -> bool:
    """Whether something is kept whole, as in our own checkpoints: all that is plain but a dict of names."""
    is_record = type(node) is dict and bool(node) and all(type(key) is str for key in node)
    if is_record or not _is_plain(node):
        if not isinstance(node, dict | list | tuple | set | frozenset):
            raise Invalid("it holds an integer that is too large")
        return False
    return True


def _is_plain(node: Any) -> bool:
    if type(node) in (list, tuple, set, frozenset, dict, collections.Counter):
        return all(map(_is_plain, node.values() if isinstance(node, dict) else node))
    return not isinstance(node, Skipped) and is_plain(node)


def _encoded(node: Any) -> Any:
    """Spell a plain value as docs/checkpoint-format.md does."""
    if type(node) in (list, tuple):
        return type(node)(map(_encoded, node))
    if isinstance(node, set | frozenset):
        return {f"@{type(node).__name__}": sorted(node, key=repr)}
    if not isinstance(node, dict):
        return node
    if type(node) is dict and not any(str(key).startswith("@") for key in node):
        return {key: _encoded(value) for key, value in node.items()}
    flat = [part for key, value in node.items() for part in (key, _encoded(value))]
    return {"@dict" if type(node) is dict else "@counter": flat}
