"""The checkpoint format, in terms of NumPy arrays. docs/checkpoint-format.md specifies it.

To save, every rank describes the same `Contents` and calls `write` or `write_async`::

    slices = Slices.of(spec, shape, job.devices_per_process)
    tensor = TensorToSave(shape, "float32", slices, fetch=lambda box: local_shard_at(box))
    write(CheckpointGroup.of(job), path, Contents({"w": tensor}, values={"step": 7}))

To load, each rank reads the boxes that it needs, without communication::

    with open_checkpoint(path) as reader:
        rows = reader.read("w", (slice(0, 4), slice(None)))

Wrap local work that may fail in `CheckpointGroup.together`, so that it fails on every rank.
"""

from distcore.checkpoint.store.group import CheckpointGroup
from distcore.checkpoint.store.header import DTYPES
from distcore.checkpoint.store.opening import open_checkpoint
from distcore.checkpoint.store.outline import Contents, TensorToSave
from distcore.checkpoint.store.planning import sharded_prefixes
from distcore.checkpoint.store.reader import Reader, TensorInfo
from distcore.checkpoint.store.saving import write, write_async
from distcore.checkpoint.store.slices import Box, Slices

__all__ = [
    "DTYPES",
    "Box",
    "CheckpointGroup",
    "Contents",
    "Reader",
    "Slices",
    "TensorInfo",
    "TensorToSave",
    "open_checkpoint",
    "sharded_prefixes",
    "write",
    "write_async",
]
