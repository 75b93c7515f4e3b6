"""Hosts made of anonymous network namespaces, each with a 64 MB /dev/shm of its own.

They share a host name and the other files, reach each other over two networks, and reach nothing else. Each
lasts only as long as a process that reads this one's pipe, so none can be left behind.

    with network_hosts(2) as hosts:
        hosts.run_checks("torch", "checks.py", processes=2).require("my_check")
"""

import contextlib
import os
import secrets
import shlex
import shutil
import subprocess
import time
from unittest import mock

import launching
import pytest

from distcore.cluster import Address
from distcore.errors import CommunicationTimeoutError
from distcore.testing import runner

PORT = 29500
_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
_ENVIRON = {"PATH": _PATH}


def address_of(host, network=0, version=4):
    """Return a host's address on the interface ``net0`` or ``net1``."""
    return f"10.{network}.0.{host + 1}" if version == 4 else f"fd00:{network + 1}::{host + 1}"


class Hosts:
    SWITCH = -1
    """In place of a host's number, the namespace that holds the bridges between them."""

    def __init__(self, entrances, switch):
        self.count = len(entrances)
        self.token = secrets.token_hex(16)
        self._entrances = [*entrances, switch]
        self._listeners = set()

    @property
    def listeners(self):
        """The addresses, as `ss` prints them, on which a port of the latest `run` was ever seen open."""
        return {each.strip("[]").removeprefix("::ffff:") for each in self._listeners}

    def inside(self, host, *command, cwd="."):
        """Return the command that runs another on a host."""
        return [*self._entrances[host], "env", "-C", os.path.abspath(cwd), *map(str, command)]

    def shell(self, host, script):
        """Run a shell script on a host, as its administrator, and return the output."""
        return _output(self.inside(host, "sh", "-ec", script))

    def run(self, commands, *, environ=None, cwd=".", timeout=600):
        """Run one command on each host, the last host's first, and return their endings in order."""
        environ = {"DISTCORE_TOKEN": self.token, **(environ or {})}
        deadline, started, self._listeners = time.monotonic() + timeout, [], set()
        with contextlib.ExitStack() as stack:
            for host, command in reversed(list(enumerate(commands))):
                process = launching.Process(*self.inside(host, *command, cwd=cwd), environ=environ)
                started.insert(0, stack.enter_context(process))
            while any(process.code is None for process in started):
                if time.monotonic() > deadline:
                    told = "\n".join(str(process.ending()) for process in started)
                    raise CommunicationTimeoutError(f"The hosts took over {timeout} s:\n{told}")
                self._note_listeners()
                time.sleep(0.25)
            return [process.ending() for process in started]

    def distcore_run(self, *arguments, processes=None, version=4, coordinator=None, **options):
        """Run `distcore run` on every host. `processes` is each host's number of them, or a list."""
        counts = processes if isinstance(processes, list) else [processes] * self.count
        coordinator = coordinator or Address(address_of(0, version=version), PORT)
        start = launching.distcore_run(f"--coordinator={coordinator}")
        commands = [
            [
                *start,
                f"--nodes={self.count}",
                f"--node-rank={host}",
                *[f"-n{count}"] * bool(count),
                *arguments,
            ]
            for host, count in enumerate(counts)
        ]
        return self.run(commands, **options)

    def run_checks(self, backend, files, *, processes, version=4, **options):
        """Do what `distcore.testing.run_checks` does, with `processes` on each host: a number or a list."""
        counts = processes if isinstance(processes, list) else [processes] * self.count

        def launch(job, *, timeout, stdout, stderr):
            endings = self.distcore_run(
                f"--backend={job.backend}",
                f"--devices-per-process={job.devices_per_process}",
                *job.command[1:],
                processes=counts,
                version=version,
                environ=job.environ,
                timeout=timeout,
            )
            for ending in endings:
                stdout.write(ending.stdout.encode())
                stderr.write(ending.stderr.encode())
            return max(ending.code for ending in endings)

        with mock.patch.object(runner, "launch", launch):
            return runner.run_checks(backend, files, processes=sum(counts), **options)

    def _note_listeners(self):
        for host in range(self.count):
            rows = _output(self.inside(host, "ss", "-Hltn")).splitlines()
            self._listeners |= {row.split()[3].rpartition(":")[0] for row in rows}


@contextlib.contextmanager
def network_hosts(count=2):
    """Make the hosts, or skip the test if this machine does not let this user."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "ss") if not shutil.which(tool, path=_PATH)]:
        pytest.skip(f"hosts made of namespaces need {', '.join(missing)}, from util-linux and iproute2")
    own_user = _needs_user_namespace()
    with contextlib.ExitStack() as resources:

        def hold(through, flags, script):
            command = [*through, "unshare", *flags, "sh", "-ec", f"{script}; echo ready; exec cat"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = resources.enter_context(subprocess.Popen(command, env=_ENVIRON, **pipes))
            assert holder.stdout.readline() == b"ready\n", f"{shlex.join(command)} failed"
            user = ["--user", "--preserve-credentials"] * bool(own_user)
            return holder.pid, ["nsenter", f"--target={holder.pid}", *user, "--net", "--mount"]

        bridges = "; ".join(f"ip link add lan{network} up type bridge" for network in (0, 1))
        _, switch = hold([], [*own_user, "--net", "--mount"], bridges)
        entrances = []
        for host in range(count):
            basics = "ip link set lo up; mount -t tmpfs -o size=64m shm /dev/shm"
            pid, entrance = hold(switch, ["--net", "--mount"], basics)
            for network in (0, 1):
                port, name = f"port{host}x{network}", f"net{network}"
                cable = f"ip link add {port} up master lan{network} type veth peer name {name} netns {pid}"
                _output([*switch, *cable.split()])
                script = (
                    f"ip link set {name} up; ip address add {address_of(host, network)}/24 dev {name}; "
                    f"ip address add {address_of(host, network, 6)}/64 dev {name} nodad"
                )
                _output([*entrance, "sh", "-ec", script])
            entrances.append(entrance)
        yield Hosts(entrances, switch)


def _needs_user_namespace():
    """Return the flags with which `unshare` works here."""
    for flags in ([], ["--user", "--map-root-user"]):
        script = "mount -t tmpfs shm /dev/shm; ip link add type veth; ip link add type bridge"
        command = ["unshare", *flags, "--net", "--mount", "sh", "-ec", script]
        done = subprocess.run(command, env=_ENVIRON, capture_output=True, text=True, timeout=60)
        if done.returncode == 0:
            return flags
    return pytest.skip(f"this user has no privilege to make network namespaces: {done.stderr.strip()}")


def _output(command):
    return subprocess.check_output(command, env=_ENVIRON, text=True, timeout=60)
