"""Showing text from files on a terminal, which that text must not control."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tqdm import tqdm

from distcore.errors import DistcoreError
from distcore.launch.lines import escape_controls
from distcore.tables import aligned


def print_lines(lines: Sequence[str]) -> None:
    """Print lines with control characters escaped, whatever the output's encoding."""
    encoding = sys.stdout.encoding or "ascii"
    print(
        "\n".join(map(escape_controls, lines)).encode(encoding, "backslashreplace").decode(encoding),
        flush=True,
    )


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return rows as lines with aligned columns."""
    return aligned([[escape_controls(cell) for cell in row] for row in rows])


def guarded(command: Callable[[], int]) -> int:
    """Run a command whose errors quote files, and whose reader, such as `head`, may leave early."""
    try:
        return command()
    except DistcoreError as error:
        error.args = (escape_controls(str(error)),)
        raise
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


class _LoggedBar(tqdm):
    """A progress bar for a file or a pipe: it writes a line for each update, with no carriage returns."""

    @staticmethod
    def status_printer(file: Any) -> Callable[[str], None]:
        return functools.partial(print, file=file, flush=True)


@contextlib.contextmanager
def progress_bar(label: str, *, quiet: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Return a function that shows the bytes done, and the bytes in all, on standard error."""
    kind, seconds = (tqdm, 0.1) if sys.stderr.isatty() else (_LoggedBar, 5.0)
    units = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
    with contextlib.ExitStack() as stack:
        bar = functools.cache(
            lambda total: stack.enter_context(
                kind(desc=label, total=total, disable=quiet, mininterval=seconds, **units)
            )
        )
        yield lambda done, total: bar(total).update(done - bar(total).n)
