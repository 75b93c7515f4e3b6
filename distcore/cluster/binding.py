"""Restricting a socket that a framework has opened on every address to one interface."""

import logging
import os
import socket

from distcore.cluster import interfaces
from distcore.cluster.address import Address

logger = logging.getLogger("distcore")


def bind_to_interface(address: Address) -> None:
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
    import psutil  # type: ignore[import-untyped]

    # In a container that shares the host's /proc, this differs from os.getpid().
    sockets = psutil.Process(int(os.readlink("/proc/self"))).net_connections("tcp")
    return [each.fd for each in sockets if each.status == psutil.CONN_LISTEN and each.laddr.port == port]
