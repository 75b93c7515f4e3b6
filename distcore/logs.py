"""Showing distcore's log records in a program that has not set up logging itself."""

import logging

from distcore.errors import ArgumentError, offer

LEVELS = ("debug", "info", "warning", "error")

logger = logging.getLogger("distcore")


class _Handler(logging.StreamHandler):
    def filter(self, record: logging.LogRecord) -> bool:
        """Give way to the program's handlers, which it may add at any time."""
        return not logging.root.handlers and logger.handlers == [self]


def configure(level: str | None) -> None:
    """Show records from a level up. Without a level, logging stays as the program has it."""
    if not level:
        return
    if level.lower() not in LEVELS:
        raise ArgumentError(f"There is no log level {level[:40]!r}. {offer(level.lower(), LEVELS)}")
    logger.setLevel(level.upper())
    if not logger.handlers:
        handler = _Handler()
        handler.setFormatter(logging.Formatter("%(asctime)s distcore %(levelname)s: %(message)s"))
        logger.addHandler(handler)
