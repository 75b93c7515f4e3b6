"""Showing text from files on a terminal, which that text must not control."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Self

from distcore.cli.sizes import format_size
from distcore.errors import DistcoreError
from distcore.launch.lines import harmless

_WIDEST_COLUMN = 80
_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 5.0


def print_lines(lines: Sequence[str]) -> None:
    """Print lines as harmless text, whatever the output's encoding."""
    encoding = sys.stdout.encoding or "ascii"
    print("\n".join(map(harmless, lines)).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return rows as lines with aligned columns."""
    cells = [[harmless(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def guarded(command: Callable[[], int]) -> int:
    """Run a command whose errors quote files, and whose reader, such as `head`, may leave early."""
    try:
        return command()
    except DistcoreError as error:
        error.args = (harmless(str(error)),)
        raise
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


class ProgressLine:
    """Progress on standard error: one line that is redrawn on a terminal, a line now and then in a log."""

    def __init__(self, label: str, *, quiet: bool = False) -> None:
        self._label, self._quiet = label, quiet
        self._terminal = sys.stderr.isatty()
        self._start = self._shown = time.monotonic()
        self._done = self._total = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._done:
            self._show("\n")

    def __call__(self, done: int, total: int) -> None:
        self._done, self._total = done, total
        if time.monotonic() - self._shown >= (_REDRAW_SECONDS if self._terminal else _LOG_SECONDS):
            self._show("" if self._terminal else "\n")

    def _show(self, end: str) -> None:
        self._shown = time.monotonic()
        rate = format_size(int(self._done / max(self._shown - self._start, 1e-6)))
        share = 100 * self._done // max(self._total, 1)
        line = f"{self._label}: {share}% of {format_size(self._total)}, {rate}/s"
        if not self._quiet:
            print(f"\r{line}\x1b[K" if self._terminal else line, end=end, file=sys.stderr, flush=True)
