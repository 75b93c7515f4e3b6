"""Reading the command line and choosing a command."""

import argparse
import functools
import importlib
import signal
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from distcore.errors import ArgumentError, DistcoreError

COMMANDS = ("run", "plan", "checkpoint", "doctor", "bench", "simulate")
"""Modules with `add_parser(subparsers)`, which sets `handler`: a function from arguments to an exit code."""


def make_parser(commands: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    """Import some commands and return their parser."""
    exact: Any = functools.partial(argparse.ArgumentParser, allow_abbrev=False)
    parser = exact(prog="distcore", description="One distribution layer for PyTorch, JAX and TensorFlow.")
    parser.add_argument("--version", action="version", version=f"distcore {_version()}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, parser_class=exact)
    for command in commands:
        importlib.import_module(f"distcore.cli.{command}").add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `distcore` command and return its exit code, which is 2 for bad arguments."""
    words = sys.argv[1:] if argv is None else argv
    # The other commands would bring NumPy and the runtime, which take longer to import than a job to launch.
    commands = words[:1] if words and words[0] in COMMANDS else COMMANDS
    try:
        arguments = make_parser(commands).parse_args(words)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        return arguments.handler(arguments)
    except DistcoreError as error:
        print(f"distcore: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ArgumentError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _version() -> str:
    try:
        return metadata.version("distcore")
    except metadata.PackageNotFoundError:
        return "(not installed)"
