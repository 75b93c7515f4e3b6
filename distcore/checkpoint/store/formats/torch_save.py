"""Reading `torch.save` files: one, or shards with an index, as ``pytorch_model.bin`` is published."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from distcore.checkpoint.store.contents import TensorInfo
from distcore.checkpoint.store.documents import is_plain
from distcore.checkpoint.store.folder import Folder
from distcore.checkpoint.store.formats.streams import Window
from distcore.checkpoint.store.formats.torch_file import TorchFile
from distcore.checkpoint.store.formats.torch_objects import Skipped, Tensor
from distcore.checkpoint.store.huggingface import read_index
from distcore.checkpoint.store.problems import Invalid, Unsupported, brief, error_context
from distcore.checkpoint.store.progress import Progress, silent
from distcore.checkpoint.store.reader import Fill, Pieces, Reader
from distcore.checkpoint.store.slices import Box, full_box, view
from distcore.errors import CheckpointError


class PickledReader(Reader):
    """Objects that `torch.save` wrote, with a key for each tensor and plain value in them."""

    framework = "torch"

    def __init__(self, folder: Folder, path: str) -> None:
        super().__init__(folder, path)
        self._stored: dict[str, tuple[TorchFile, Tensor | np.ndarray]] = {}
        self._nodes: dict[str, Any] = {}
        self._keys: dict[tuple[TorchFile, Tensor], str] = {}

    def _add(self, key: str, node: Any, file: TorchFile) -> None:
        self._nodes[key] = node
        if isinstance(node, Tensor | np.ndarray):
            dtype = node.dtype if isinstance(node, Tensor) else node.dtype.name
            self.tensors[self._claim(key)] = TensorInfo(node.shape, dtype)
            self._stored[key] = file, node
            if isinstance(node, Tensor) and (first := self._keys.setdefault((file, node), key)) != key:
                self.aliases[key] = first
        elif isinstance(node, Skipped):
            self.skipped[key] = node.kind
        elif _is_value(node):
            self.values[self._claim(key)] = _encoded(node)
        else:
            for name, child in node.items() if isinstance(node, dict) else enumerate(node):
                self._add(_joined(key, name), child, file)

    def _locate(self, key: str, box: Box) -> Fill:
        file, tensor = self._stored[key]
        if isinstance(tensor, np.ndarray):
            return lambda out: np.copyto(out, view(tensor, box), casting="unsafe")
        with error_context(file.path):
            piece = file.piece(tensor, full_box(tensor.shape))
        return Pieces([piece], box) if piece else functools.partial(file.read, tensor, box)


class TorchReader(PickledReader):
    """Whole files."""

    format = "torch.save"

    def __init__(self, folder: Folder, name: str) -> None:
        super().__init__(folder, folder.locate(name))
        index = read_index(folder, name, "") if name.endswith(".json") else None
        self._files: list[TorchFile] = []
        shards = collections.defaultdict(list)
        for key, shard in (index or {}).items():
            shards[shard].append(key)
        for shard in [name] if index is None else shards:
            with error_context(folder.locate(shard)):
                self._files.append(file := TorchFile(Window.of(folder, shard)))
                if index is None:
                    self._add("", file.root, file)
                for key in shards[shard]:
                    if type(file.root) is not dict or key not in file.root:
                        raise Invalid(f"it lacks {brief(key)}, which {name} lists")
                    self._add(key, file.root[key], file)

    def nests(self) -> Mapping[str, Callable[[], Any]]:
        return {key: functools.partial(self._nest, key) for key in self._nodes}

    def _nest(self, key: str) -> Any:
        with error_context(self.path):
            return _encoded(self._nodes[key])

    @property
    def has_checksums(self) -> bool:
        return all(file.has_checksums for file in self._files)

    def verify(self, progress: Progress = silent) -> list[str]:
        problems = super().verify(progress)
        for file in () if problems else self._files:
            try:
                with error_context(file.path):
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


def _joined(key: str, name: object) -> str:
    return f"{key}.{name}" if key and name != "" else key or str(name)


def _encoded(node: Any, path: str = "") -> Any:
    """Spell a value as docs/checkpoint-format.md does. A tensor in it is given by its path."""
    if isinstance(node, Tensor | np.ndarray):
        return {"@tensor" if isinstance(node, Tensor) else "@array": path}
    if isinstance(node, Skipped):
        raise Unsupported(
            f"the target asks for an object with {brief(node.kind)} in it, which only its own code could "
            "build. Leave that object out"
        )
    if type(node) in (list, tuple):
        return type(node)(_encoded(each, _joined(path, index)) for index, each in enumerate(node))
    if isinstance(node, set | frozenset):
        return {f"@{type(node).__name__}": sorted(node, key=repr)}
    if not isinstance(node, dict):
        return node
    members = {key: _encoded(value, _joined(path, key)) for key, value in node.items()}
    if type(node) is dict and not any(str(key).startswith("@") for key in node):
        return members
    return {"@dict" if type(node) is dict else "@counter": [x for pair in members.items() for x in pair]}
