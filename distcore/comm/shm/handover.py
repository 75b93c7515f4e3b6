"""Making an anonymous file in shared memory, and handing it to the other processes of the host.

The sockets are in Linux's abstract namespace, so they leave nothing behind either. That namespace has
no permissions, hence both ends check who the other is.
"""

import contextlib
import os
import secrets
import socket
import struct
import tempfile
from collections.abc import Sequence

from distcore.control.connection import same_user

DIRECTORY = "/dev/shm"


def create_file(size: int) -> int:
    """Return the descriptor of a private file whose pages all exist, so that touching one cannot fail."""
    with tempfile.TemporaryFile(dir=DIRECTORY, buffering=0) as file:
        os.posix_fallocate(file.fileno(), 0, size)
        return os.dup(file.fileno())


def listen(listener: socket.socket, backlog: int) -> str:
    """Listen under a new random name, and return it."""
    name = f"distcore-{secrets.token_hex(16)}"
    listener.bind(f"\0{name}")
    listener.listen(backlog)
    listener.setblocking(False)
    return name


def reach_first(names: Sequence[str | None]) -> tuple[int, socket.socket] | None:
    """Connect to the first of the listeners that this user runs on this host. Return its index too."""
    for index, name in enumerate(names):
        if name is None:
            continue
        with contextlib.ExitStack() as cleanup, contextlib.suppress(ConnectionRefusedError):
            link = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            link.setblocking(False)
            link.connect(f"\0{name}")
            if same_user(link):
                cleanup.pop_all()
                return index, link
    return None


def send_file(listener: socket.socket, descriptor: int) -> None:
    """Send the descriptor to each of this user's processes that has already connected."""
    while True:
        try:
            link, _ = listener.accept()
        except BlockingIOError:
            return
        with link, contextlib.suppress(ConnectionError):
            if same_user(link):
                link.sendmsg(
                    [b"\0"],
                    [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))],
                    socket.MSG_NOSIGNAL,
                )


def receive_file(link: socket.socket, timeout: float) -> int:
    link.settimeout(min(timeout, 1e6))  # sockets refuse an infinite timeout
    descriptors = socket.recv_fds(link, 1, 1)[1]
    if not descriptors:
        raise ConnectionError("no file descriptor arrived")
    os.set_inheritable(descriptors[0], False)
    return descriptors[0]
