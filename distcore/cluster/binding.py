"""Making a framework listen on one address, although its native code asks for every address."""

import contextlib
import ctypes
import logging
import os
import socket
import sys
from collections.abc import Iterator
from types import ModuleType

from distcore.cluster import linkage
from distcore.cluster.address import Address, family_of
from distcore.errors import BackendError

logger = logging.getLogger("distcore")

_Listen = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int)
_INHERITED_OPTIONS = (socket.SOL_SOCKET, socket.SO_REUSEADDR), (socket.IPPROTO_TCP, socket.TCP_NODELAY)
_kept: list[object] = []


@contextlib.contextmanager
def listening_only_at(address: Address, package: ModuleType) -> Iterator[None]:
    """Return a scope in which a package's native code opens a port, and gets only this numeric address.

    Its socket is exchanged just before it listens, so no caller can reach it elsewhere even for a moment.
    """
    if sys.platform != "linux":
        logger.warning(
            "Outside Linux, %s listens on port %d of every interface, without authentication. Keep other "
            "hosts away with a firewall.",
            package.__name__,
            address.port,
        )
        yield
        return
    original, outcomes = ctypes.CDLL(None).listen, list[BaseException | None]()

    def listen(descriptor: int, backlog: int) -> int:
        try:
            if _rebind(descriptor, address):
                outcomes.append(None)
        except BaseException as error:  # No exception can leave a callback.
            outcomes.append(error)
            return -1
        return int(original(descriptor, backlog))

    _kept.append(callback := _Listen(listen))  # Another thread may be inside when the scope ends.
    with linkage.replacing("listen", callback, package):
        try:
            yield
        finally:
            if outcomes and None not in outcomes:
                raise BackendError(f"{package.__name__} could not listen on {address}: {outcomes[0]!r}")
    if not outcomes:
        raise BackendError(
            f"distcore could not keep {package.__name__} from listening on port {address.port} of every "
            "interface. End this process, and install a release that the manual lists as tested."
        )


def _rebind(descriptor: int, address: Address) -> bool:
    """Give a descriptor a socket that is bound to the address, if its own is bound to that port."""
    is_blocking = os.get_blocking(descriptor)
    with socket.socket(fileno=os.dup(descriptor)) as theirs:
        os.set_blocking(descriptor, is_blocking)  # Python's default timeout may have changed that.
        if theirs.family == socket.AF_UNIX or theirs.getsockname()[1] != address.port:
            return False
        options = [(*option, theirs.getsockopt(*option)) for option in _INHERITED_OPTIONS]
    with socket.socket(family_of(address.host)) as ours:
        ours.setblocking(is_blocking)
        for option in options:
            ours.setsockopt(*option)
        os.dup2(ours.fileno(), descriptor, inheritable=False)  # This closes theirs, which frees the port.
        ours.bind((address.host, address.port))
    return True
