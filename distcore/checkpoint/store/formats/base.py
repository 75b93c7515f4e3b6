"""What the readers of other libraries' formats share."""

import importlib
from types import ModuleType
from typing import Any

from distcore.checkpoint.store.contents import TensorInfo
from distcore.checkpoint.store.folder import Folder
from distcore.checkpoint.store.header import DTYPES
from distcore.checkpoint.store.problems import Invalid, Unsupported, brief
from distcore.checkpoint.store.progress import Progress, counter, silent
from distcore.checkpoint.store.reader import Reader
from distcore.checkpoint.store.slices import chunk_indices
from distcore.errors import CheckpointError

MAX_NAME_LENGTH = 4096

_VERIFIED_BYTES = 16 << 20


class ForeignReader(Reader):
    """Tensors and plain values under dotted names."""

    tensors: dict[str, TensorInfo]
    aliases: dict[str, str]
    values: dict[str, Any]
    skipped: dict[str, str]

    def __init__(self, folder: Folder, path: str) -> None:
        super().__init__(folder, path)
        self.tensors, self.aliases, self.values, self.skipped = {}, {}, {}, {}

    def verify(self, progress: Progress = silent) -> list[str]:
        own = {key: info for key, info in self.tensors.items() if key not in self.aliases}
        advance = counter(progress, sum(info.nbytes for info in own.values()))
        problems: dict[str, None] = {}
        for key, info in own.items():
            try:
                for index in chunk_indices(info.shape, _VERIFIED_BYTES // DTYPES[info.dtype].itemsize):
                    advance(self.read(key, index).nbytes)
            except CheckpointError as error:
                problems[str(error)] = None
        return list(problems)

    def _claim(self, key: str) -> str:
        """Return a new key, once it is known to be usable."""
        if key in self.tensors or key in self.values:
            raise Unsupported(f"two of its parts are both named {brief(key)}. Save them under other names")
        if len(key) > MAX_NAME_LENGTH or key.encode(errors="replace").decode() != key:
            raise Invalid(f"the name {brief(key)} is not text of up to {MAX_NAME_LENGTH} characters")
        return key


def library(name: str) -> ModuleType:
    """Import the library that decodes a format."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unsupported(f"that needs {name} ({error}). Install it with `pip install {name}`") from None


def checked_dtype(name: str, key: str) -> str:
    """Return a tensor's dtype, if a checkpoint can hold it."""
    if name == "float4_e2m1fn_x2":  # PyTorch's pairs of 4-bit floats
        return "uint8"
    if name not in DTYPES:
        raise Unsupported(f"{brief(key)} has the dtype {brief(name)}. Save it as one of: {', '.join(DTYPES)}")
    return name
