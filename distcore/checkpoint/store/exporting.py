"""Writing whole tensors as a Hugging Face model, a few megabytes at a time."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from distcore.checkpoint.store import documents, files, header, packing
from distcore.checkpoint.store.files import Path
from distcore.checkpoint.store.folder import Bytes
from distcore.checkpoint.store.header import DTYPES, METADATA, PACKED_BITS, HeaderEntry
from distcore.checkpoint.store.huggingface import INDEX, SINGLE_FILE, SUFFIX
from distcore.checkpoint.store.problems import Invalid
from distcore.checkpoint.store.progress import Progress, counter
from distcore.checkpoint.store.slices import Box, chunk_indices, full_box, shape_of
from distcore.errors import ArgumentError, CheckpointError

DEFAULT_SHARD_BYTES = 5 * 10**9

_CHUNK_BYTES = 16 << 20
_SHARD = re.compile(r"model-[0-9]{5}-of-[0-9]{5}\.safetensors")


class ExportedTensor(NamedTuple):
    """A tensor to export."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[Box, np.ndarray], object]
    """Fills a contiguous array with a box of the tensor, which is not empty."""


def export(
    sources: Mapping[str, ExportedTensor],
    destination: Path,
    *,
    max_shard_bytes: int,
    overwrite: bool,
    metadata: Mapping[str, str],
    progress: Progress,
) -> list[str]:
    """Write tensors to a ``.safetensors`` file, or else to a folder, and return the paths written.

    A folder gets ``model.safetensors``, or shards and their index if one file would be too large. The index
    comes last, so an export that is cut short is not taken for a model.
    """
    if type(max_shard_bytes) is not int or max_shard_bytes < 1:
        raise ArgumentError(
            f"The size of a shard is {max_shard_bytes!r:.40}. Give a positive number of bytes."
        )
    if METADATA in sources:
        raise ArgumentError(f"A safetensors file cannot hold a tensor named {METADATA!r}. Rename it.")
    entries = [HeaderEntry(name, source.dtype, source.shape) for name, source in sources.items()]
    folder, name = files.open_folder(destination).split()
    if name.endswith(SUFFIX):
        shards, existing = {name: entries}, [name] if folder.size(name) is not None else []
    else:
        folder, shards = files.open_folder(destination), _shards(entries, max_shard_bytes)
        existing = sorted(n for n in folder.names() if n in (SINGLE_FILE, INDEX) or _SHARD.fullmatch(n))
    if existing and not overwrite:
        raise CheckpointError(
            f"{folder.locate(existing[0])} exists. Export elsewhere, or ask to overwrite it."
        )
    if INDEX in existing and shards.keys() & set(existing):
        folder.delete(INDEX, durable=True)  # It would lead to a mixture of old and new shards.
    written, total = list(shards), sum(entry.nbytes for entry in entries)
    advance = counter(progress, total)
    try:
        for shard, held in shards.items():
            size = sum(entry.nbytes for entry in held) + documents.MAX_DOCUMENT_BYTES
            folder.put(shard, _stream(held, sources, metadata, advance), size=size)
        if len(shards) > 1:
            shards_by_key = {entry.name: shard for shard, held in shards.items() for entry in held}
            index = {"metadata": {"total_size": total}, "weight_map": shards_by_key}
            folder.put(INDEX, [json.dumps(index, indent=2).encode() + b"\n"])
            written.append(INDEX)
    except BaseException:
        with contextlib.suppress(CheckpointError):
            folder.delete_all([shard for shard in shards if shard not in existing])
        raise
    folder.delete_all([stale for stale in existing if stale not in written])
    return [folder.locate(name) for name in written]


def _shards(entries: list[HeaderEntry], limit: int) -> dict[str, list[HeaderEntry]]:
    groups: list[list[HeaderEntry]] = [[]]
    size = 0
    for entry in entries:
        if groups[-1] and size + entry.nbytes > limit:
            groups.append([])
            size = 0
        groups[-1].append(entry)
        size += entry.nbytes
    if len(groups) == 1:
        return {SINGLE_FILE: groups[0]}
    return {f"model-{n:05d}-of-{len(groups):05d}{SUFFIX}": group for n, group in enumerate(groups, 1)}


def _stream(
    entries: list[HeaderEntry],
    sources: Mapping[str, ExportedTensor],
    metadata: Mapping[str, str],
    advance: Callable[[int], None],
) -> Iterator[Bytes]:
    entries = sorted(entries, key=header.alignment_order)
    try:
        yield header.encode(entries, metadata)
    except Invalid as problem:
        raise ArgumentError(f"Cannot export to one file: {problem}. Ask for smaller shards.") from None
    buffer = np.empty(_CHUNK_BYTES, np.uint8).data
    for entry in entries:
        chunks = _chunks(sources[entry.name], buffer)
        for chunk in packing.packed(chunks, entry.dtype) if entry.dtype in PACKED_BITS else chunks:
            yield chunk
            advance(len(chunk))


def _chunks(source: ExportedTensor, buffer: memoryview) -> Iterator[memoryview]:
    dtype = DTYPES[source.dtype]
    for index in chunk_indices(source.shape, len(buffer) // dtype.itemsize):
        box = full_box(source.shape, index)
        chunk: np.ndarray = np.ndarray(shape_of(box), dtype, buffer)
        if chunk.size:
            source.read(box, chunk)
        yield buffer[: chunk.nbytes]
