"""The manifest: writing it, and refusing one that breaks the format."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import xxhash

from distcore.checkpoint.store import documents, names
from distcore.checkpoint.store.documents import count, decode_value, expect
from distcore.checkpoint.store.folder import Folder
from distcore.checkpoint.store.header import DTYPES, checked_shape
from distcore.checkpoint.store.problems import Invalid, brief, error_context
from distcore.checkpoint.store.slices import Grid
from distcore.errors import CheckpointError

FORMAT = "distcore-checkpoint"
VERSION = 1
MAX_RANKS = MAX_SLICES = 1 << 20

_HEX = re.compile(r"[0-9a-f]{16}")
_HEAD_BYTES = 256
_HEAD = re.compile(
    rb'\s*\{\s*"format":\s*"%s"(?:,\s*"version":\s*1,\s*"id":\s*"(\w{16})")?' % FORMAT.encode()
)


class StoredTensor(NamedTuple):
    """Where the slices of a tensor are."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    grid: Grid
    writers: Sequence[int]
    """The rank that wrote each slice."""
    meaning: Any
    checksum: int


class StoredFile(NamedTuple):
    """One safetensors file of a writer."""

    name: str
    writer: int
    first_tensor: int
    """The position in the manifest from which the writer's slices are in this file, up to its next file."""
    size: int
    checksum: str
    """Of the table of checksums that ends the file."""


@attrs.frozen
class Manifest:
    """A manifest that has been checked."""

    id: str
    world_size: int
    tensors: Sequence[StoredTensor]
    files: Mapping[int, Sequence[StoredFile]]
    """By writer."""
    aliases: dict[str, str]
    values: dict[str, Any]
    per_rank: Sequence[str]
    meaning: Any
    nonfinite: frozenset[str] | None
    """The keys of the arrays that hold a NaN or an infinity. Manifests may lack this and the next."""
    saved_at: float | None


def encode(save_id: str, body: Mapping[str, Any]) -> bytes:
    """Return the text of a manifest, given every member but those that identify it."""
    text = documents.dumps({"format": FORMAT, "version": VERSION, "id": save_id, **body})
    return b'%s,"checksum":"%s"}\n' % (text[:-1], xxhash.xxh3_64_hexdigest(text).encode())


def committed_id(folder: Folder) -> str | None:
    """Return which save the folder's manifest belongs to, from its first bytes.

    That is None without a manifest, and "" for one that does not say.
    """
    head = folder.read(names.MANIFEST, _HEAD_BYTES)
    if head is None:
        return None
    match = _HEAD.match(head)
    return match[1].decode() if match and match[1] else ""


def is_foreign(folder: Folder) -> bool:
    """Whether another program's file has the manifest's name."""
    head = folder.read(names.MANIFEST, _HEAD_BYTES)
    return not (head is None or _HEAD.match(head) or any(map(names.save_id_of, folder.names())))


def read(folder: Folder) -> Manifest | None:
    """Return the folder's manifest, if it has one."""
    text = folder.read(names.MANIFEST, documents.MAX_DOCUMENT_BYTES + 1)
    if text is None:
        return None
    where = folder.locate(names.MANIFEST)
    with error_context(where, "is not a valid manifest"):
        document = documents.parse(text)
        if document.get("format") != FORMAT:
            raise Invalid(f"its format is {brief(document.get('format'))}, not {FORMAT!r}")
        if count(document.get("version"), "its version", 1) > VERSION:
            raise CheckpointError(
                f"{where} has format version {document['version']}, and this distcore reads up to version "
                f"{VERSION}. Upgrade distcore."
            )
        manifest = _decode(document)
        _check_unaltered(document)
    return manifest


def _check_unaltered(document: dict[str, Any]) -> None:
    recorded = document.pop("checksum", None)
    try:
        if recorded == xxhash.xxh3_64_hexdigest(documents.dumps(document)):
            return
    except ValueError:
        raise Invalid("it holds a number that is out of range") from None
    raise Invalid("it does not match its checksum, so it was altered after it was written")


def _decode(document: dict[str, Any]) -> Manifest:
    def member(name: str, kind: type) -> Any:
        return expect(document.get(name), kind, f"{name!r}")

    save_id = _hex(document.get("id"), "its id")
    world_size = count(document.get("world_size"), "'world_size'", 1, MAX_RANKS)
    files = _files(member("files", list), save_id, world_size)
    writers = [_writers(ranks, files) for ranks in member("writers", list)]
    meanings = decode_value(member("meanings", list))
    tensors = [_tensor(fields, writers, meanings) for fields in member("tensors", list)]
    needed = sum(math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize for tensor in tensors)
    if needed > (held := sum(file.size for own in files.values() for file in own)):
        raise Invalid(f"its tensors have a size of {needed} bytes, and its files hold only {held}")

    aliases, values = member("aliases", dict), member("values", dict)
    per_rank = [expect(key, str, "a per-rank key") for key in member("per_rank", list)]
    if per_rank and len(files) != world_size:
        raise Invalid(f"it has per-rank state, but files of only {len(files)} of {world_size} ranks")
    stored = {tensor.key for tensor in tensors}
    for alias, key in aliases.items():
        if type(key) is not str or key not in stored:
            raise Invalid(f"{brief(alias)} is an alias of {brief(key)}, which is not a stored tensor")
    keys = [*(tensor.key for tensor in tensors), *aliases, *values, *per_rank]
    if (twice := documents.repeated(keys)) is not None:
        raise Invalid(f"the key {brief(twice)} is used twice")
    values = {key: decode_value(value) for key, value in values.items()}
    meaning = decode_value(document.get("meaning"))
    nonfinite = saved_at = None
    if "nonfinite" in document:
        nonfinite = frozenset(expect(key, str, "a non-finite key") for key in member("nonfinite", list))
    if "saved_at" in document:
        saved_at = count(document["saved_at"], "'saved_at'") / 1e6
    return Manifest(
        save_id, world_size, tensors, files, aliases, values, per_rank, meaning, nonfinite, saved_at
    )


def _hex(value: Any, what: str) -> str:
    if type(value) is not str or not _HEX.fullmatch(value):
        raise Invalid(f"{what} is {brief(value)}, not 16 hexadecimal digits")
    return value


def _files(listed: list[Any], save_id: str, world_size: int) -> dict[int, list[StoredFile]]:
    files: dict[int, list[StoredFile]] = {}
    for fields in listed:
        name = expect(expect(fields, dict, "a file").get("name"), str, "the name of a file")
        writer = count(fields.get("writer"), f"the writer of {brief(name)}", 0, world_size - 1)
        own = files.setdefault(writer, [])
        # The name follows from the rest, so a manifest cannot lead a reader to any other path.
        if name != (expected := names.data_name(save_id, writer, world_size, len(own))):
            raise Invalid(f"the path {brief(name)} is outside the checkpoint; the file must be {expected!r}")
        limits = (own[-1].first_tensor + 1, documents.MAX_COUNT) if own else (0, 0)
        first = count(fields.get("first_tensor"), f"the first tensor of {name}", *limits)
        size = count(fields.get("size"), f"the size of {name}", 16)
        own.append(
            StoredFile(name, writer, first, size, _hex(fields.get("checksum"), f"the checksum of {name}"))
        )
    return files


def _writers(ranks: Any, files: Mapping[int, Any]) -> list[int]:
    count(len(expect(ranks, list, "a list of writers")), "the number of slices of a tensor", 0, MAX_SLICES)
    for rank in ranks:
        if type(rank) is not int or rank not in files:
            raise Invalid(f"slices are missing: their writer, {brief(rank)}, has no file")
    return ranks


def _tensor(fields: Any, writers: list[list[int]], meanings: list[Any]) -> StoredTensor:
    key = expect(expect(fields, dict, "a tensor").get("key"), str, "the key of a tensor")
    shape = checked_shape(fields.get("shape"), key)
    try:
        dtype = fields.get("dtype")
        if type(dtype) is not str or dtype not in DTYPES:
            raise Invalid(f"the dtype is {brief(dtype)}, not one of {', '.join(DTYPES)}")
        grid, cells = _grid(fields.get("slices"), shape)
        ranks = writers[count(fields.get("writers"), "'writers'", 0, len(writers) - 1)]
        if len(ranks) != cells:
            state = "are missing" if len(ranks) < cells else "overlap"
            raise Invalid(f"slices {state}: it is cut into {cells}, and {len(ranks)} are stored")
        meaning = meanings[count(fields.get("meaning"), "'meaning'", 0, len(meanings) - 1)]
        checksum = int(_hex(fields.get("checksum"), "the checksum"), 16)
    except Invalid as problem:
        raise Invalid(f"in tensor {brief(key)}, {problem}") from None
    return StoredTensor(key, dtype, shape, grid, ranks, meaning, checksum)


def _grid(listed: Any, shape: tuple[int, ...]) -> tuple[Grid, int]:
    if type(listed) is not list or len(listed) != len(shape):
        raise Invalid(f"the slices are {brief(listed)}, not a list for each of {len(shape)} dimensions")
    grid, cells = [], 1
    for dim, (runs, size) in enumerate(zip(listed, shape, strict=True)):
        covered = along = 0
        for run in expect(runs, list, "a dimension's slices"):
            if type(run) is not list or len(run) != 2:
                raise Invalid(f"a run of slices is {brief(run)}, not a length and a count")
            covered += count(run[0], "the length of a slice", 1) * count(run[1], "a count of slices", 1)
            along += run[1]
        if covered != size:
            state = "are missing" if covered < size else "overlap"
            raise Invalid(f"slices {state}: they cover {covered} of the {size} elements of dimension {dim}")
        grid.append(tuple(map(tuple, runs)))
        cells *= along
    return tuple(grid), cells
