"""`distcore doctor`: what is installed, and whether it works."""

import argparse
import os
import platform
import subprocess
import sys

from distcore.allreduce import shm
from distcore.backend import BackendInfo, discovery
from distcore.cluster import Cluster
from distcore.cluster.environment import PREFIX
from distcore.errors import DistcoreError
from distcore.launch import cores, gpus
from distcore.runtime import init

_START_SECONDS = 180
_MARK = "distcore-doctor: "


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="show backends, versions, devices and shared memory",
        description="Start each installed backend and show what it finds. Exits with 1 if one is broken.",
    )
    parser.set_defaults(handler=doctor)


def doctor(arguments: argparse.Namespace) -> int:
    registry = discovery.discover()
    _row("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _row("machine", f"{len(cores.available())} cores, {gpus.count(os.environ)} NVIDIA GPUs")
    reason = shm.probe()
    _row("shared memory", f"not in use: {reason}" if reason else "in use between CPU processes on one host")
    healthy = not registry.failures
    try:
        cluster = Cluster.detect()
        _row("job", f"rank {cluster.rank} of {cluster.world_size}")
    except DistcoreError as error:
        healthy = False
        _row("job", f"broken: {error}")
    print("backends")
    for info in registry.backends.values():
        works, state = _state(info)
        healthy = healthy and works
        _row(f"  {info.name}", state)
    for name, failure in registry.failures.items():
        _row(f"  {name}", f"broken plugin: {failure}")
    return 0 if healthy else 1


def describe(backend: str) -> None:
    """Start a backend as a one-process job and print what it has."""
    with init(backend) as rt:
        rt.all_reduce(1)
        print(f"{_MARK}{rt.backend.version}, devices: {rt.backend.device_type}", flush=True)


def _row(label: str, text: str) -> None:
    print("".join(c if c.isprintable() else " " for c in f"{label:<15} {text}"), flush=True)


def _state(info: BackendInfo) -> tuple[bool, str]:
    if not discovery.is_installed(info):
        return True, f"not installed: {discovery.install_command(info)}"
    # In a process of its own, so that a framework that crashes on import does not end the report.
    code = f"import sys, {__name__} as doctor; doctor.describe(sys.argv[1])"
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", code, info.name],
            env={name: value for name, value in os.environ.items() if not name.startswith(PREFIX)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_START_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return False, f"broken: it did not start within {_START_SECONDS} s"
    if child.returncode == 0 and _MARK in child.stdout:
        return True, child.stdout.partition(_MARK)[2].splitlines()[0]
    return False, f"broken: {(child.stderr.strip().splitlines() or [f'exit code {child.returncode}'])[-1]}"
