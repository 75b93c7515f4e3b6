"""The names of a checkpoint's files. Nothing whose name is not made here is ever removed."""

import re
import secrets

from distcore.checkpoint.store.folder import STAGED

MANIFEST = "manifest.json"
PREFIX = "ckpt"

_OWN = re.compile(
    rf"{PREFIX}_dev-[0-9]+-of-[0-9]+\.([0-9a-f]{{16}})\.(?:[0-9]+\.safetensors|writing|receipt|manifest)"
    rf"(?:{re.escape(STAGED)})?"
)


def new_save_id() -> str:
    """Return the name that sets the files of one save apart from those of any other."""
    return secrets.token_hex(8)


def writer_prefix(prefix: str, rank: int, world_size: int) -> str:
    """Return what the names of one writer's files start with."""
    return f"{prefix}_dev-{rank:0{len(str(world_size))}d}-of-{world_size}"


def file_name(save_id: str, rank: int, world_size: int, ending: str) -> str:
    """Return the name of one of a writer's files."""
    return f"{writer_prefix(PREFIX, rank, world_size)}.{save_id}.{ending}"


def data_name(save_id: str, rank: int, world_size: int, number: int) -> str:
    """Return the name of one of a writer's safetensors files."""
    return file_name(save_id, rank, world_size, f"{number}.safetensors")


def save_id_of(name: str) -> str | None:
    """Return the save that a file belongs to, or None for the manifest and for foreign files."""
    match = _OWN.fullmatch(name)
    return match[1] if match else None


def is_data(name: str) -> bool:
    """Whether one of a save's files is a finished data file."""
    return name.endswith(".safetensors")


def slice_name(key: str, box: tuple[slice, ...]) -> str:
    """Return the name of a slice inside a safetensors file."""
    return f"{key}[{','.join([f'{extent.start}:{extent.stop}' for extent in box])}]"


def per_rank_name(key: str) -> str:
    """Return the name of a rank's own array or value inside a safetensors file."""
    return f"{key}@rank"
