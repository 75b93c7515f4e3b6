"""Reading `torch.save` files: one, or shards with an index, as ``pytorch_model.bin`` is published."""

import collections
import functools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from distcore.checkpoint.store import values
from distcore.checkpoint.store.folder import Folder
from distcore.checkpoint.store.formats.streams import Window
from distcore.checkpoint.store.formats.torch_file import TorchFile
from distcore.checkpoint.store.formats.torch_objects import Skipped, Tensor
from distcore.checkpoint.store.huggingface import read_index
from distcore.checkpoint.store.problems import Invalid, Unsupported, brief, error_context
from distcore.checkpoint.store.reader import Fill, Pieces, Reader, TensorInfo
from distcore.checkpoint.store.slices import Box, full_box, overlap, relative, view
from distcore.errors import ArgumentError


class PickledReader(Reader):
    """Objects that `torch.save` wrote, with a key for each tensor and plain value in them."""

    framework = "torch"

    def __init__(self, folder: Folder, path: str) -> None:
        super().__init__(folder, path)
        self._stored: dict[str, tuple[TorchFile, Tensor | np.ndarray]] = {}
        self._nodes: dict[str, Any] = {}
        self._keys: dict[tuple[TorchFile, Tensor], str] = {}
        self._verified: dict[tuple[str, int, str], bool] = {}
        """The storages that have been compared with their checksums, and whether each had one."""

    @property
    def has_checksums(self) -> bool:
        return any(self._verified.values())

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
        elif values.is_leaf(node):
            self.values[self._claim(key)] = values.encode(node, _reference)
        else:
            for name, child in node.items() if isinstance(node, dict) else enumerate(node):
                self._add(values.join(key, name), child, file)

    def _locate(self, key: str, box: Box) -> Fill:
        file, tensor = self._stored[key]
        if isinstance(tensor, np.ndarray):
            return lambda out: np.copyto(out, view(tensor, box), casting="unsafe")
        return self._fill_from([(file, tensor, full_box(tensor.shape))], box)

    def _fill_from(self, parts: Sequence[tuple[TorchFile, Tensor, Box]], box: Box) -> Fill:
        """Return what copies a box of a tensor, given the stored tensors that it meets and their boxes."""
        found = []
        for file, tensor, stored in parts:
            with error_context(file.path):
                found.append(file.piece(tensor, stored))
                storage = file.path, file.start, tensor.storage.key
                if storage not in self._verified and _is_chosen(f"{storage[1:]}", stored, box):
                    self._verified[storage] = file.verify(tensor)
        pieces = Pieces(found, box)

        def resolve(out: np.ndarray) -> None:
            pieces(out)
            for _, tensor, stored in parts:
                target = view(out, relative(overlap(box, stored), box))
                for operation in tensor.pending:
                    operation(target, out=target)

        return resolve if any(tensor.pending for _, tensor, _ in parts) else pieces


class TorchReader(PickledReader):
    """Whole files."""

    format = "torch.save"

    def __init__(self, folder: Folder, name: str) -> None:
        super().__init__(folder, folder.locate(name))
        index = read_index(folder, name, "") if name.endswith(".json") else None
        shards = collections.defaultdict(list)
        for key, shard in (index or {}).items():
            shards[shard].append(key)
        for shard in [name] if index is None else shards:
            with error_context(folder.locate(shard)):
                file = TorchFile(Window.of(folder, shard))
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
            try:
                return values.encode(self._nodes[key], _reference)
            except ArgumentError:
                raise Unsupported(f"{brief(key)} is nested too deeply. Leave it out") from None


def _is_chosen(name: str, stored: Box, box: Box) -> bool:
    """Whether to verify a storage. A checksum covers all of it, so only the reader of one element does.

    The element depends on the storage's name, which spreads the work over the ranks.
    """
    chooser = random.Random(name)
    element = [chooser.randrange(cut.start, cut.stop) for cut in stored]
    return all(cut.start <= index < cut.stop for index, cut in zip(element, box, strict=True))


def _reference(path: str, node: Tensor | np.ndarray | Skipped) -> dict[str, str]:
    """Return what stands for a tensor inside a value."""
    if isinstance(node, Skipped):
        raise Unsupported(
            f"the target asks for an object with {brief(node.kind)} in it, which only its own code could "
            "build. Leave that object out"
        )
    return {"@tensor" if isinstance(node, Tensor) else "@array": path}
