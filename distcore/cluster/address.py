"""Network addresses."""

import contextlib
import numbers
import re
import secrets
import socket

import attrs

from distcore.errors import ClusterError

LOOPBACK = "127.0.0.1"
_QUIET_PORTS, _PORT_ATTEMPTS = range(12000, 20000), 16


def family_of(host: str) -> socket.AddressFamily:
    """Return the socket family of a numeric address."""
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@attrs.frozen
class Address:
    """A host and a port. An IPv6 host is stored without the brackets that `str` puts around it."""

    host: str
    port: int

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.host, str) or not isinstance(self.port, numbers.Integral):
            raise ClusterError(f"{self!r:.200} is not an address. Give a string and a whole number.")
        if not self.host or not 0 < self.port < 65536:
            raise ClusterError(f"{str(self)!r} is not an address. Give a host and a port from 1 to 65535.")

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read ``host:port`` or ``[ipv6]:port``."""
        host, _, port = str(text).rpartition(":")
        bracketed = host.startswith("[") and host.endswith("]")
        if not (port.isascii() and port.isdigit() and len(port) <= 5) or (":" in host and not bracketed):
            raise ClusterError(f"{text!r} is not an address. Write HOST:PORT, or [HOST]:PORT for IPv6.")
        return cls(host[1:-1] if bracketed else host, int(port))

    @classmethod
    def free(cls, host: str = LOOPBACK) -> "Address":
        """Return an address on this machine whose port is unused at the moment."""
        return several_free(1, host)[0]

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def several_free(count: int, host: str = LOOPBACK) -> list[Address]:
    """Return addresses on this machine whose ports differ, and are unused at the moment."""
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket(family_of(host))) for _ in range(count)]
        for probe in probes:
            _bind_somewhere(probe, host)
        return [Address(host, probe.getsockname()[1]) for probe in probes]


def _bind_somewhere(probe: socket.socket, host: str) -> None:
    """Prefer a port that the system never hands out by itself, as it might before the real listener comes."""
    for _ in range(_PORT_ATTEMPTS):
        with contextlib.suppress(OSError):
            return probe.bind((host, secrets.choice(_QUIET_PORTS)))
    probe.bind((host, 0))


def numeric_hosts(host: str) -> list[str]:
    """Return the numeric addresses of a host, or raise `socket.gaierror`."""
    # Callers retry after `gaierror`, so a name that can never resolve raises `ClusterError` instead.
    if re.fullmatch(r"[\w.:%-]+", host):
        with contextlib.suppress(UnicodeError):
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            return list(dict.fromkeys(str(entry[4][0]) for entry in found))
    raise ClusterError(f"{host[:80]!r} is not a host name. Check its spelling.")


def listen_at(address: Address) -> socket.socket:
    """Return a socket that listens there and nowhere else. The host is numeric."""
    place = address.host, address.port
    return socket.create_server(place, family=family_of(address.host), backlog=socket.SOMAXCONN)
