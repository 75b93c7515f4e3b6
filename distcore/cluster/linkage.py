"""Replacing a C function for the native libraries of one package, on 64-bit Linux.

A library calls another's functions through a table of addresses, the global offset table of the ELF format.
"""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from distcore.errors import BackendError

_DT_PLTRELSZ, _DT_STRTAB, _DT_SYMTAB, _DT_JMPREL = 2, 5, 6, 23
_RELOCATION = np.dtype([("offset", "u8"), ("kind", "u4"), ("symbol", "u4"), ("addend", "i8")])
_SYMBOL = np.dtype([("name", "u4"), ("kind", "u2"), ("section", "u2"), ("value", "u8"), ("size", "u8")])


class _Library(ctypes.Structure):
    """The start of the C library's ``link_map``, to which the handle of a library points."""

    _fields_ = [
        ("base", ctypes.c_size_t),
        ("path", ctypes.c_char_p),
        ("tags", ctypes.POINTER(ctypes.c_size_t)),
    ]


@contextlib.contextmanager
def replacing(name: str, callback: Any, package: ModuleType) -> Iterator[None]:
    """Return a scope in which a package's loaded libraries call a ctypes function in place of another."""
    folder = Path(str(package.__file__)).resolve().parent
    paths = {path for _, _, path in _mappings() if ".so" in path.name and path.is_relative_to(folder)}
    slots = [slot for path in paths for slot in _slots(path, name.encode())]
    if not slots:
        raise BackendError(
            f"distcore cannot find where this build of {package.__name__} calls {name}(). Install a release "
            "that the manual lists as tested, from PyPI."
        )
    with contextlib.ExitStack() as undo:
        for slot in slots:
            undo.callback(_write, slot, slot.value)
            _write(slot, ctypes.cast(callback, ctypes.c_void_p).value)
        yield


def _mappings() -> Iterator[tuple[range, str, Path]]:
    """Yield the addresses, the permissions and the file of each part of this process's memory."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, *rest = os.fsdecode(line).split(maxsplit=5)
        yield range(*(int(end, 16) for end in span.split("-"))), permissions, Path(rest[-1])


def _slots(path: Path, name: bytes) -> list[ctypes.c_void_p]:
    """Return the entries for a function in the table of a library."""
    try:
        library = _Library.from_address(ctypes.CDLL(str(path), os.RTLD_NOLOAD)._handle)
    except OSError:  # The file is only mapped.
        return []
    tags, position = dict[int, int](), 0
    while tag := library.tags[position]:
        tags[tag], position = library.tags[position + 1], position + 2
    if _DT_JMPREL not in tags:
        return []
    # Some loaders have already added the base to these.
    relocations, symbols, names = (
        tags[tag] + library.base * (tags[tag] < library.base) for tag in (_DT_JMPREL, _DT_SYMTAB, _DT_STRTAB)
    )
    calls = _table(relocations, _RELOCATION, tags[_DT_PLTRELSZ] // _RELOCATION.itemsize)
    called = _table(symbols, _SYMBOL, int(calls["symbol"].max()) + 1)[calls["symbol"]]
    is_imported = called["section"] == 0
    pairs = zip(calls["offset"][is_imported].tolist(), called["name"][is_imported].tolist(), strict=True)
    return [
        ctypes.c_void_p.from_address(library.base + offset)
        for offset, start in pairs
        if ctypes.string_at(names + start) == name
    ]


def _table(address: int, row: np.dtype[Any], rows: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_char * (rows * row.itemsize)).from_address(address)), row)


def _write(slot: ctypes.c_void_p, value: int | None) -> None:
    """Change an entry. The loader may have made its page read-only."""
    address = ctypes.addressof(slot)
    if any(address in span and "w" in permissions for span, permissions, _ in _mappings()):
        slot.value = value
        return
    protect, page = ctypes.CDLL(None, use_errno=True).mprotect, ctypes.c_void_p(address & -mmap.PAGESIZE)
    if protect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE):
        raise BackendError(f"This system forbids changing a library: {os.strerror(ctypes.get_errno())}.")
    slot.value = value
    protect(page, mmap.PAGESIZE, mmap.PROT_READ)
