"""`distcore run`: start a job, or this machine's part of one."""

import argparse
import importlib.machinery
import importlib.util
import os
import sys

from distcore import logs
from distcore.cluster import Cluster
from distcore.cluster import environment as env
from distcore.errors import ArgumentError
from distcore.launch import LocalJob, Node, launch
from distcore.launch.job import MAX_PROCESSES


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a program as several processes",
        description="Run a Python program as one job of several processes, on this machine or on several.",
        usage="distcore run (-n N | --cluster FILE) [options] (SCRIPT | -m MODULE) [ARGS ...]",
    )
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("-n", "--processes", type=int, metavar="N", help=f"how many on this machine, 1 to {MAX_PROCESSES}")
    add("--cluster", metavar="FILE", help="run one process for each task of a cluster file")
    add = parser.add_argument
    add("--backend", metavar="B", help="the backend that dc.init() uses when the program names none")
    add("--devices-per-process", type=int, metavar="K", help="how many devices each process has (default: 1)")
    add("--cpu", action="store_true", help="hide the GPUs from the job")
    add("--no-pin", dest="pin", action="store_false", help="let every process run on any core")
    add("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS", help="ARGS go to the script untouched")
    add = parser.add_argument_group("recovery").add_argument
    add("--grace", type=float, default=30, metavar="SECONDS", help="time to save after SIGTERM (default: 30)")
    add("--max-restarts", type=int, default=0, metavar="K", help="start a failed job again up to K times")
    add("--min-processes", type=int, metavar="M", help="let those restarts have as few as M processes in all")
    add = parser.add_argument_group("observing").add_argument
    add("--trace", metavar="FILE", help="write a timeline of all ranks for Perfetto, and end with a summary")
    add(
        "--log",
        type=str.lower,
        choices=logs.LEVELS,
        metavar="LEVEL",
        help=f"show distcore's log from this level up: {', '.join(logs.LEVELS)} (default: ${env.LOG})",
    )
    add = parser.add_argument_group(
        "several hosts", f"Run the command on each. Beyond loopback, all need the same secret in {env.TOKEN}."
    ).add_argument
    add("--nodes", type=int, default=1, metavar="N", help="how many machines take part (default: 1)")
    add("--node-rank", type=int, metavar="I", help="which of them this is, from 0")
    add("--coordinator", metavar="HOST:PORT", help=f"a free port on node 0 (default: ${env.COORDINATOR})")
    add(
        "--interface",
        metavar="NAME",
        help="the network interface to serve on, by name or address (default: the one that leads to node 0)",
    )
    add(
        "--join-timeout",
        type=float,
        default=Node().join_timeout,
        metavar="SECONDS",
        help="how long to wait for the other nodes (default: %(default)g)",
    )
    parser.set_defaults(handler=run)


def run(arguments: argparse.Namespace) -> int:
    logs.configure(arguments.log or os.environ.get(env.LOG))
    has_no_framework = bool(arguments.backend) and _framework_of(arguments.backend) is None
    cluster = None if arguments.cluster is None else Cluster.from_file(arguments.cluster)
    job = LocalJob(
        command=_command(arguments.program, arguments.module),
        processes=arguments.processes,
        backend=arguments.backend,
        devices_per_process=arguments.devices_per_process,
        environ={env.LOG: arguments.log} if arguments.log else {},
        pin=arguments.pin,
        cpu=arguments.cpu or has_no_framework,
        cluster=cluster,
        node=_node(arguments, cluster),
        grace=arguments.grace,
        max_restarts=arguments.max_restarts,
        min_processes=arguments.min_processes,
        trace=arguments.trace,
    )
    return launch(job)


def _framework_of(backend: str) -> str | None:
    """For a missing backend, raise one clear error here instead of the same traceback from every rank."""
    from distcore.backend.discovery import discover  # Slow to import, and only needed here.

    return discover().find(backend).requires


def _node(arguments: argparse.Namespace, cluster: Cluster | None) -> Node:
    if arguments.nodes > 1 and arguments.node_rank is None:
        raise ArgumentError(
            f"--nodes is {arguments.nodes}, so say which this is: --node-rank 0 to {arguments.nodes - 1}."
        )
    inherited = os.environ.get(env.COORDINATOR) if arguments.nodes > 1 else None
    return Node(
        rank=arguments.node_rank or 0,
        count=arguments.nodes,
        coordinator=arguments.coordinator or inherited or (cluster.coordinator if cluster else None),
        interface=arguments.interface,
        join_timeout=arguments.join_timeout,
    )


def _command(words: list[str], is_module: bool) -> list[str]:
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise ArgumentError("There is nothing to run. Name a script or a module: distcore run -n 2 train.py")
    target = words[0]
    if is_module:
        if not _package_exists(target.partition(".")[0]):
            raise ArgumentError(
                f"There is no module {target!r}. Check the name, or install it for {sys.executable}."
            )
        return [sys.executable, "-m", *words]
    if not os.path.exists(target):
        is_interpreter = os.path.basename(target).startswith("python") and len(words) > 1
        remedy = "Leave out the interpreter." if is_interpreter else "Check the path, or use -m for a module."
        raise ArgumentError(f"There is no script {target!r}. {remedy}")
    if os.path.isdir(target) and not os.path.exists(os.path.join(target, "__main__.py")):
        raise ArgumentError(f"{target!r} is a directory with no __main__.py. Name a script in it.")
    return [sys.executable, *(["--"] if target.startswith("-") else []), *words]


def _package_exists(name: str) -> bool:
    """Look where `python -m` does, without importing anything."""
    if not name:
        return False
    in_working_directory = importlib.machinery.PathFinder.find_spec(name, [os.getcwd()])
    return bool(in_working_directory or name in sys.modules or importlib.util.find_spec(name))
