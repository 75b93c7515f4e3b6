"""Delay between two hosts, by `delay.c`, since many kernels lack netem."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

NETWORK = 1
MICROSECONDS = 1000
"""Each way."""

_REWIRING = f"""
ip link add far up type bridge
ip link set tap0 up master lan{NETWORK}
ip link set tap1 up master far
ip link set port1x{NETWORK} master far
"""


@contextlib.contextmanager
def delayed(hosts):
    """Put the slow cable between two hosts, on their network `NETWORK`."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "delay")
        subprocess.run(["cc", "-O2", "-o", program, Path(__file__).with_suffix(".c")], check=True)
        command = hosts.inside(hosts.SWITCH, program, MICROSECONDS)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cable:
            if not cable.stdout.readline():
                raise RuntimeError("The rows with delay need /dev/net/tun.")
            hosts.shell(hosts.SWITCH, _REWIRING)
            yield
