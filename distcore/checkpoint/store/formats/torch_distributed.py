"""Reading the folders of `torch.distributed.checkpoint`.

A pickle, ``.metadata``, lists the chunks of each tensor and the range of a file that each takes. A range is
what `torch.save` writes.
"""

import contextlib
import functools
import io
import math
from typing import Any, NamedTuple

import numpy as np

from distcore.checkpoint.store.datafile import DataFile
from distcore.checkpoint.store.documents import count
from distcore.checkpoint.store.folder import Folder
from distcore.checkpoint.store.formats import pickles
from distcore.checkpoint.store.formats.pickles import PickledCall
from distcore.checkpoint.store.formats.streams import Window
from distcore.checkpoint.store.formats.torch_file import TorchFile
from distcore.checkpoint.store.formats.torch_objects import Tensor
from distcore.checkpoint.store.formats.torch_save import PickledReader
from distcore.checkpoint.store.header import checked_dtype, checked_shape
from distcore.checkpoint.store.huggingface import check_shard
from distcore.checkpoint.store.problems import Invalid, Unsupported, brief, error_context
from distcore.checkpoint.store.reader import Fill, TensorInfo
from distcore.checkpoint.store.slices import Box, overlap, shape_of

METADATA = ".metadata"
SUFFIX = ".distcp"
MAX_METADATA_BYTES = 1 << 29


class _Range(NamedTuple):
    file: str
    start: int
    size: int


class _Chunks(NamedTuple):
    starts: np.ndarray
    stops: np.ndarray
    """A row for each chunk, and a column for each dimension."""
    ranges: list[_Range]


class TorchDistributedReader(PickledReader):
    """Tensors in chunks, and other values whole."""

    format = "torch.distributed.checkpoint"

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder, folder.locate())
        self._chunks: dict[str, _Chunks] = {}
        self._files: dict[str, DataFile] = {}
        self._ends: dict[str, int] = {}
        self._open = functools.lru_cache(maxsize=256)(self._parse)
        with error_context(folder.locate(METADATA)):
            data = folder.read(METADATA, MAX_METADATA_BYTES + 1) or b""
            if len(data) > MAX_METADATA_BYTES:
                raise Invalid(f"it is larger than the limit of {MAX_METADATA_BYTES >> 20} MiB")
            root = pickles.parse(io.BytesIO(data))
            try:
                values = self._index(_fields(root, "Metadata"), len(data))
            except (TypeError, LookupError, AttributeError, ValueError) as error:
                raise Invalid(f"it is not the metadata of a checkpoint ({str(error)[:100]!r})") from None
        for name in {place.file for _, place in values}:
            self._file(name)
        for (key, place), file in zip(values, folder.map(self._value, [x for _, x in values]), strict=True):
            with error_context(folder.locate(place.file)):
                if file is None:
                    self.skipped[key] = "an object"
                else:
                    self._add(key, file.root, file)

    def check_files(self, rank: int = 0, world_size: int = 1) -> None:
        for name in sorted(self._ends)[rank::world_size]:
            self._file(name)

    def _index(self, metadata: dict[str, Any], budget: int) -> list[tuple[str, _Range]]:
        """Note the tensors, and return the keys and places of the other values."""
        ranges = {}
        for index, info in metadata["storage_data"].items():
            fields = _fields(index, "MetadataIndex")
            key, offset = _text(fields["fqn"]), fields.get("offset")
            ranges[key, None if offset is None else _sizes(offset, key)] = self._range(key, info)
        values = []
        for key, item in metadata["state_dict_metadata"].items():
            key = _text(key)
            if item.name.endswith(".BytesStorageMetadata"):
                values.append((key, ranges[key, None]))
                continue
            fields = _fields(item, "TensorStorageMetadata")
            if (budget := budget - len(fields["chunks"])) < 0:
                raise Invalid("it lists more chunks than it has bytes")
            properties, shape = fields["properties"].state, _sizes(fields["size"], key)
            dtype = (properties["dtype"] if type(properties) is dict else properties[0]).name
            chunks = [_fields(chunk, "ChunkStorageMetadata") for chunk in fields["chunks"]]
            boxes = {_sizes(c["offsets"], key): size for c in chunks if all(size := _sizes(c["sizes"], key))}
            starts, sizes = (
                np.array(list(each), np.int64).reshape(len(boxes), len(shape))
                for each in (boxes, boxes.values())
            )
            if (starts + sizes > shape).any() or sum(map(math.prod, boxes.values())) != math.prod(shape):
                raise Invalid(f"the chunks of {brief(key)} do not make up its shape {shape}")
            self.tensors[self._claim(key)] = TensorInfo(shape, checked_dtype(dtype, key), None, len(boxes))
            self._chunks[key] = _Chunks(starts, starts + sizes, [ranges[key, start] for start in boxes])
        return values

    def _range(self, key: str, info: Any) -> _Range:
        fields = _fields(info, "_StorageInfo")
        if fields.get("transform_descriptors"):
            raise Unsupported("its data is compressed or encrypted by an extension. Save it without one")
        check_shard(key, name := fields["relative_path"], "")
        place = _Range(name, count(fields["offset"], "an offset"), count(fields["length"], "a length"))
        self._ends[name] = max(self._ends.get(name, 0), place.start + place.size)
        return place

    def _file(self, name: str) -> DataFile:
        if name not in self._files:
            file = DataFile(self._folder, name, has_header=False)
            if file.size < self._ends[name]:
                raise file.damaged(f"it is truncated: it has {file.size} bytes, not {self._ends[name]}")
            self._files[name] = file
        return self._files[name]

    def _parse(self, place: _Range) -> TorchFile:
        return TorchFile(Window(self._file(place.file), place.start, place.size))

    def _value(self, place: _Range) -> TorchFile | None:
        """The tensors, which are listed apart, can be read even if another value cannot."""
        with error_context(self._folder.locate(place.file)), contextlib.suppress(Unsupported):
            return self._parse(place)
        return None

    def _locate(self, key: str, box: Box) -> Fill:
        if key not in self._chunks:
            return super()._locate(key, box)
        starts, stops, ranges = self._chunks[key]
        (hits,) = np.nonzero(((starts < [c.stop for c in box]) & (stops > [c.start for c in box])).all(1))
        parts, covered = [], 0
        for hit in hits:
            stored = tuple(map(slice, starts[hit].tolist(), stops[hit].tolist()))
            with error_context(self._folder.locate(ranges[hit].file)):
                file = self._open(ranges[hit])
                tensor, wanted = file.root, (self.tensors[key].dtype, shape_of(stored))
                if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.shape) != wanted:
                    raise Invalid(f"it lacks a chunk of {brief(key)}, which {METADATA} lists")
            parts.append((file, tensor, stored))
            alone = ((starts[hits] < stops[hit]) & (stops[hits] > starts[hit])).all(1).sum() == 1
            covered += math.prod(shape_of(overlap(box, stored))) if alone else 0
        if covered != math.prod(shape_of(box)):
            with error_context(self._folder.locate(METADATA)):
                raise Invalid(f"the chunks of {brief(key)} overlap or leave gaps")
        return self._fill_from(parts, box)


def _fields(node: Any, kind: str) -> dict[str, Any]:
    """Return the attributes of one of PyTorch's dataclasses."""
    if type(node) is not PickledCall or not node.name.endswith(f".{kind}") or type(node.state) is not dict:
        raise TypeError(f"{brief(node)} is no {kind}")
    return node.state


def _sizes(node: Any, key: str) -> tuple[int, ...]:
    return checked_shape(list(node.arguments[0] if type(node) is PickledCall else node), key)


def _text(key: Any) -> str:
    if type(key) is not str:
        raise TypeError(f"{brief(key)} is no name")
    return key
