"""Sizes in bytes, as people write and read them."""

import re

from distcore.errors import ArgumentError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_SIZE = re.compile(r"\s*(\d{1,12}(?:\.\d{1,12})?)\s*([kmg]i?|)b?\s*", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """Read a size such as ``4096``, ``100MB`` or ``97.5MiB``."""
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ArgumentError(f"{text[:40]!r} is not a size. Write one such as 4096, 64KiB, 100MB or 1.5GiB.")
    return round(float(match[1]) * _UNITS[match[2].lower()])


def format_size(size: int) -> str:
    """Write a size in the largest binary unit that it fills."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.4g} {unit}"
    return f"{size} B"
