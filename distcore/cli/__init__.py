"""The `distcore` command."""

from distcore.cli.main import main

__all__ = ["main"]
