"""Network addresses."""

import socket

import attrs

from distcore.errors import ClusterError

LOOPBACK = "127.0.0.1"


@attrs.frozen
class Address:
    """A host and a port. An IPv6 host has brackets only in the joined form."""

    host: str
    port: int

    def __attrs_post_init__(self) -> None:
        if not self.host or not 0 < self.port < 65536:
            raise ClusterError(f"{str(self)!r} is not an address. Give a host and a port from 1 to 65535.")

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read ``host:port`` or ``[ipv6]:port``."""
        host, _, port = text.rpartition(":")
        bracketed = host.startswith("[") and host.endswith("]")
        if not (port.isascii() and port.isdigit() and len(port) <= 5) or (":" in host and not bracketed):
            raise ClusterError(f"{text!r} is not an address. Write HOST:PORT, or [HOST]:PORT for IPv6.")
        return cls(host[1:-1] if bracketed else host, int(port))

    @classmethod
    def free(cls, host: str = LOOPBACK) -> "Address":
        """Return an address on this machine whose port is unused at the moment."""
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
            return cls(host, probe.getsockname()[1])

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
