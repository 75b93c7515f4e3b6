"""Narrowing a socket that a framework has opened on every address."""

import contextlib
import logging
import os
import socket
from pathlib import Path

from distcore.cluster import interfaces
from distcore.cluster.address import Address

logger = logging.getLogger("distcore")

_LISTENING = "0A"


def confine(address: Address) -> None:
    """Make this process's listeners on a port answer only on the interface of the address, which is numeric.

    A socket cannot be bound again, but Linux 5.7 and later let anyone tie it to an interface.
    """
    try:
        name = interfaces.name_of(address.host)
        # Packets for a routed address that is kept on the loopback interface arrive on some other.
        if name is None or (name == "lo" and not interfaces.is_loopback(address.host)):
            raise OSError(f"no single interface receives for {address.host}")
        descriptors = _listeners(address.port)
        if not descriptors:
            raise OSError("its socket was not found")
        for descriptor in descriptors:
            with socket.socket(fileno=os.dup(descriptor)) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(name))
    except OSError as error:
        logger.warning(
            "The framework listens on port %d of every interface, without authentication, and distcore "
            "could not narrow that (%s). Keep other hosts away with a firewall.",
            address.port,
            error,
        )


def _listeners(port: int) -> list[int]:
    targets = set()
    for table in Path("/proc/self/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == _LISTENING and row[1].endswith(f":{port:04X}"):
                targets.add(f"socket:[{row[9]}]")
    found = []
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(entry) in targets:
                found.append(int(entry.name))
    return found
