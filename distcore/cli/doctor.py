"""`distcore doctor`: what is installed, and whether it works."""

import argparse
import os
import platform
import subprocess
import sys

from distcore.backend import BackendInfo, discovery
from distcore.cluster import Cluster, detection, gpus
from distcore.cluster import environment as env
from distcore.comm import shm
from distcore.errors import DistcoreError
from distcore.launch import cores
from distcore.runtime import init

_START_SECONDS = 180
_MARK = "distcore-doctor: "
_MAX_VALUE_CHARACTERS = 200


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="show the detected job, backends, versions, devices and shared memory",
        description="Show which job the environment describes and why, then start each installed backend and "
        "show what it finds. Exits with 1 if the job's variables or a backend are broken.",
    )
    parser.add_argument("--job", action="store_true", help="show only the job, and start no backend")
    parser.set_defaults(handler=doctor)


def doctor(arguments: argparse.Namespace) -> int:
    if arguments.job:
        return 0 if _show_job() else 1
    registry = discovery.discover()
    _row("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _row("machine", f"{len(cores.available())} cores, {gpus.count(os.environ)} NVIDIA GPUs")
    reason = shm.probe()
    _row("shared memory", f"not in use: {reason}" if reason else "in use between CPU processes on one host")
    healthy = _show_job() and not registry.failures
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


def _show_job() -> bool:
    """Print what was detected and why, and return whether the variables make sense."""
    try:
        found = detection.detect()
    except DistcoreError as error:
        _row("job", f"broken: {error}")
        return False
    cluster = found.cluster
    _row("job", f"rank {cluster.rank} of {cluster.world_size}")
    _row("  launcher", found.launcher or "none, so this process runs alone")
    if cluster.world_size > 1:
        _row("  on this host", f"local rank {cluster.local_rank} of {cluster.local_world_size}")
    if found.launcher:
        outside = "" if cluster.is_worker else ", outside the collectives"
        _row(
            "  role", f"{cluster.job} {cluster.task} of {cluster.num_replicas}, {cluster.mode} mode{outside}"
        )
    if cluster.coordinator:
        _row("  coordinator", str(cluster.coordinator))
    if found.place != cluster.coordinator:
        local = "the local socket " if isinstance(found.place, str) else ""
        _row("  meets at", f"{local}{found.place}")
    for name, value in found.variables:
        cut = "..." if len(value) > _MAX_VALUE_CHARACTERS else ""
        _row("  read", f"{name}={value[:_MAX_VALUE_CHARACTERS]}{cut}")
    for launcher, reason in found.passed_over:
        _row("  passed over", f"{launcher}: {reason}")
    return True


def _row(label: str, text: str) -> None:
    # One write, so that the lines of ranks that share a terminal stay whole.
    print("".join(c if c.isprintable() else " " for c in f"{label:<15} {text}") + "\n", end="", flush=True)


def _state(info: BackendInfo) -> tuple[bool, str]:
    if not discovery.is_installed(info):
        return True, f"not installed: {discovery.install_command(info)}"
    # In a process of its own, so that a framework that crashes on import does not end the report.
    code = f"import sys, {__name__} as doctor; doctor.describe(sys.argv[1])"
    environ = {name: value for name, value in os.environ.items() if not name.startswith(env.PREFIX)}
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", code, info.name],
            env=environ | Cluster().to_environ(),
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
