"""Sizes in bytes and bandwidths, as people write and read them."""

import re

from distcore.errors import ArgumentError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_AMOUNT = r"\s*(\d{1,12}(?:\.\d{1,12})?)\s*((?i:[kmg]i?|))"
_SIZE = re.compile(_AMOUNT + r"[bB]?\s*", re.ASCII)
_BANDWIDTH = re.compile(_AMOUNT + r"(B|bit|b)(?:/s|ps)\s*", re.ASCII)


def parse_size(text: str) -> int:
    """Read a size such as ``4096``, ``100MB`` or ``97.5MiB``."""
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ArgumentError(f"{text[:40]!r} is not a size. Write one such as 4096, 64KiB, 100MB or 1.5GiB.")
    return round(float(match[1]) * _UNITS[match[2].lower()])


def parse_bandwidth(text: str) -> float:
    """Read a rate such as ``25GB/s``, ``400Gbit/s`` or ``100Gbps``, and return it in bytes a second."""
    match = _BANDWIDTH.fullmatch(text)
    if match is None:
        raise ArgumentError(f"{text[:40]!r} is not a bandwidth. Write one such as 25GB/s or 400Gbit/s.")
    return float(match[1]) * _UNITS[match[2].lower()] / (1 if match[3] == "B" else 8)


def format_size(size: int) -> str:
    """Write a size in the largest binary unit that it fills."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.4g} {unit}"
    return f"{size} B"
